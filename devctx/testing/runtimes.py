"""The conformance suite for a runtime."""

from __future__ import annotations

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from .._base.errors import DeviceUnavailableError
from .._base.locations import CPU, Location
from .._base.runtime import Runtime
from .._blocks.device import device, device_at, device_guard
from .assertions import NotTried, expect


class RuntimeSuite:
    """The checks that initialise nothing come first."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.before = runtime, self.states(runtime)
        self.devices = [
            device_at(Location(runtime.kind, index)) for index in range(len(self.before))
        ]
        self.selects = type(runtime).select is not Runtime.select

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
        self.expect_no_new_context("a question")

    def check_a_missing_device_is_refused(self) -> None:
        if self.runtime.kind == CPU.kind:
            raise NotTried("any index is a CPU")
        index = len(self.devices)
        with suppress(DeviceUnavailableError), device_at(Location(self.runtime.kind, index)):
            raise AssertionError(f"index {index} was entered, and count() is {index}")

    def check_blocks_nest_and_initialize_nothing(self) -> None:
        first = self.runtime.current()
        for outer in self.devices:
            # Once the process has used a GPU, only a lazy block leaves another alone.
            with device_guard(outer, lazy=True):
                for inner in self.devices:
                    with device_guard(inner, lazy=True):
                        self.expect_current(inner.index)
                    self.expect_current(outer.index)
            self.expect_current(first)
        self.expect_no_new_context("an empty block")

    def check_blocks_belong_to_their_thread(self) -> None:
        def elsewhere() -> int:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.runtime.current).result()

        if not self.selects:
            raise NotTried("it has no current device")
        first = elsewhere()
        for each in self.devices:
            with device_guard(each, lazy=True):
                expect(elsewhere() == first, f"another thread saw {each}")

    def check_activation_initializes_one_device(self) -> None:
        for index, each in enumerate(self.devices):
            expected = self.states(self.runtime)
            expected[index] = True
            with device_guard(each, lazy=False):
                expect(self.states(self.runtime) == expected, f"activating {each} did otherwise")
            self.runtime.synchronize(index)
        if all(self.before):
            raise NotTried("every device was initialised already")

    def expect_no_new_context(self, cause: str) -> None:
        if all(self.before):
            raise NotTried("every device was initialised already")
        expect(self.states(self.runtime) == self.before, f"{cause} initialised a device")

    def expect_current(self, index: int | None) -> None:
        found = self.runtime.current()
        expect(not self.selects or found == index, f"current() is {found}, and not {index}")
