"""The conformance suite for a runtime."""

from __future__ import annotations

import pickle
from concurrent.futures import ThreadPoolExecutor

from .._blocks.device import device, device_at, device_guard
from .._errors import DeviceUnavailableError
from ..plugin import CPU, Location, Runtime
from ..plugin.runtime import selects
from .assertions import expect


class RuntimeSuite:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.before = runtime, self.states(runtime)
        self.devices = [
            device_at(Location(runtime.kind, index)) for index in range(len(self.before))
        ]
        self.selects = selects(runtime)

    @staticmethod
    def states(runtime: Runtime) -> list[bool]:
        return [runtime.is_initialized(index) for index in range(runtime.count() or 0)]

    def check_names(self) -> None:
        for each in self.devices:
            for name in (each.kind, *self.runtime.aliases):
                expect(device(f" {name.upper()}:{each.index} ") is each, f"{name} is not {each}")
            expect(pickle.loads(pickle.dumps(each)) is each, f"{each} does not survive a pickle")

    def check_asking_initializes_nothing(self) -> None:
        for index in range(len(self.devices)):
            expect(self.runtime.has(index), f"has({index}) contradicts count()")
            self.runtime.describe(index)
        expect(self.states(self.runtime) == self.before, "a question initialised a device")

    def check_a_missing_device_is_refused(self) -> None:
        index = len(self.devices)
        if self.runtime.kind != CPU.kind:
            try:
                with device_at(Location(self.runtime.kind, index)):
                    raise AssertionError(f"index {index} was entered, and count() is {index}")
            except DeviceUnavailableError:
                pass

    def check_blocks_nest_and_initialize_nothing(self) -> None:
        first = self.runtime.current()
        for outer in self.devices:
            with outer:
                for inner in self.devices:
                    with inner:
                        self.expect_current(inner.index)
                    self.expect_current(outer.index)
            self.expect_current(first)
        expect(self.states(self.runtime) == self.before, "an empty block initialised a device")

    def check_blocks_belong_to_their_thread(self) -> None:
        def elsewhere() -> int:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.runtime.current).result()

        first = elsewhere()
        for each in self.devices:
            with each:
                expect(elsewhere() == first, f"another thread saw {each}")

    def check_activation_initializes_one_device(self) -> None:
        for index, each in enumerate(self.devices):
            expected = self.states(self.runtime)
            expected[index] = True
            with device_guard(each, lazy=False):
                expect(self.states(self.runtime) == expected, f"activating {each} did otherwise")
            self.runtime.synchronize(index)

    def expect_current(self, index: int | None) -> None:
        found = self.runtime.current()
        expect(not self.selects or found == index, f"current() is {found}, and not {index}")
