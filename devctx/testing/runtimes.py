"""The conformance suite for a runtime."""

from __future__ import annotations

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from .._base.errors import DeviceUnavailableError
from .._base.locations import CPU, Location
from .._base.runtime import Runtime
from .._blocks.device import device, device_at, device_guard
from .assertions import NotTried, assert_no_new_contexts, expect, expect_blocks_to_nest


class RuntimeSuite:
    """The checks that initialise nothing come first."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.devices = [device_at(Location(runtime.kind, i)) for i in range(runtime.count() or 0)]
        self.had_unused = not all(map(runtime.is_initialized, range(len(self.devices))))

    def current(self) -> Location | None:
        cls = type(self.runtime)
        if cls.select is Runtime.select and cls.current is Runtime.current:
            return None
        return Location(self.runtime.kind, self.runtime.current())

    def require_an_unused_device(self) -> None:
        if not self.had_unused:
            raise NotTried("every device was initialised already")

    def check_names(self) -> None:
        for each in self.devices:
            for name in (each.kind, *self.runtime.aliases):
                expect(device(f" {name.upper()}:{each.index} ") is each, f"{name} is not {each}")
            expect(pickle.loads(pickle.dumps(each)) is each, f"{each} does not survive a pickle")

    def check_asking_initializes_nothing(self) -> None:
        with assert_no_new_contexts():
            for index in range(len(self.devices)):
                expect(self.runtime.has(index), f"has({index}) contradicts count()")
                self.runtime.describe(index)
        self.require_an_unused_device()

    def check_a_missing_device_is_refused(self) -> None:
        if self.runtime.kind == CPU.kind:
            raise NotTried("any index is a CPU")
        index = len(self.devices)
        with suppress(DeviceUnavailableError), device_at(Location(self.runtime.kind, index)):
            raise AssertionError(f"index {index} was entered, and count() is {index}")

    def check_blocks_nest_and_initialize_nothing(self) -> None:
        expect_blocks_to_nest(self.devices, self.current)
        self.require_an_unused_device()

    def check_blocks_belong_to_their_thread(self) -> None:
        with ThreadPoolExecutor(1) as other_thread:
            first = other_thread.submit(self.current).result()
            if first is None:
                raise NotTried("it has no current device")
            for each in self.devices:
                with device_guard(each, lazy=True):
                    seen = other_thread.submit(self.current).result()
                expect(seen == first, f"another thread saw {each}")

    def check_activation_initializes_one_device(self) -> None:
        for index, each in enumerate(self.devices):
            with assert_no_new_contexts(each), device_guard(each, lazy=False):
                expect(each.initialized, f"{each} was not initialised")
            self.runtime.synchronize(index)
        self.require_an_unused_device()
