"""The checks of a runtime. Those that initialise nothing come first."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .._base.locations import CPU, Location
from .._base.runtime import Runtime
from .._blocks.device import Device, device_guard
from .assertions import NotTried, assert_no_new_contexts, expect
from .placement import expect_empty_blocks_to_start_nothing, require_an_unused


def _current(runtime: Runtime) -> Location | None:
    cls = type(runtime)
    if cls.select is Runtime.select and cls.current is Runtime.current:
        return None
    return Location(runtime.kind, runtime.current())


def check_names(runtime: Runtime, devices: list[Device]) -> None:
    """``has`` has to agree with ``count``. Neither it nor ``describe`` may start a device."""
    with assert_no_new_contexts():
        for index, each in enumerate(devices):
            expect(runtime.has(index), f"it lacks {each}")
            runtime.describe(index)
    # Any index is a CPU.
    expect(runtime.kind == CPU.kind or not runtime.has(len(devices)), "it has one device more")


def check_blocks_nest_and_initialize_nothing(runtime: Runtime, devices: list[Device]) -> None:
    """``select`` has to be undone by what it returns, and may not start the device."""
    expect_empty_blocks_to_start_nothing(devices, partial(_current, runtime))


def check_blocks_belong_to_their_thread(runtime: Runtime, devices: list[Device]) -> None:
    """``select`` may not change another thread's device."""
    if _current(runtime) is None:
        raise NotTried("it has no current device")
    with ThreadPoolExecutor(1) as other_thread:
        first = other_thread.submit(runtime.current).result()
        for each in devices:
            with device_guard(each, lazy=True):
                expect(other_thread.submit(runtime.current).result() == first, f"it saw {each}")


def check_activation_initializes_one_device(runtime: Runtime, devices: list[Device]) -> None:
    """``activate`` has to start its device, and no other."""
    require_an_unused(devices)
    for index, each in enumerate(devices):
        with assert_no_new_contexts(each), device_guard(each, lazy=False):
            expect(each.initialized, f"{each} was not initialised")
        runtime.synchronize(index)
