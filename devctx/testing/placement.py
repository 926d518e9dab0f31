"""The checks that a framework or a CUDA library follows blocks, and starts no other device.

``use`` does some work with the library, and returns the device that it was done on.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

from .._base.availability import locate
from .._base.library import Library
from .._base.locations import GPU, DeviceLike, Location
from .._base.spelling import spell
from .._blocks.device import Device, device_guard
from .._cuda import driver
from .._cuda.libraries import cuda_libraries
from .assertions import NotTried, assert_no_new_contexts, expect

Use = Callable[[], DeviceLike]
#: It gives the device that work goes to, or None if that cannot be said.
Find = Callable[[], Location | None]


def _without_hooks(devices: list[Device]) -> list[str]:
    """Return the libraries for whose sake blocks on these devices defer nothing."""
    if all(each.kind != GPU for each in devices):
        return []
    cuda_libraries.update(start=False)
    return [*cuda_libraries.unhooked, *cuda_libraries.broken]


def _expect_on(found: Location | None, named: Device, when: str) -> None:
    if found and found != locate(named):
        raise AssertionError(f"{when} it was on {spell(found)}, and not on {named}")


def _expect_blocks_to_nest(devices: list[Device], find: Find) -> None:
    """Open a block of each device inside each other."""
    # Without hooks, a use after the outermost block is beyond devctx.
    first, may_stay = find(), _without_hooks(devices)
    for outer, inner in product(devices, repeat=2):
        # Once the process has used a GPU, only a lazy block leaves another alone.
        with device_guard(outer, lazy=True):
            with device_guard(inner, lazy=True):
                _expect_on(find(), inner, "in a block")
            _expect_on(find(), outer, "after an inner block")
        expect(may_stay or first in (None, find()), f"it did not go back after {outer}")


def expect_empty_blocks_to_start_nothing(devices: list[Device], current: Find) -> None:
    if names := _without_hooks(devices):
        raise NotTried(f"blocks defer nothing, since {names[0]} has no hooks")
    had_started = driver.started()
    with assert_no_new_contexts():
        _expect_blocks_to_nest(devices, current)
    expect(driver.started() == had_started, "an empty block started the driver")
    require_an_unused(devices)


def require_an_unused(devices: list[Device]) -> None:
    if all(each.initialized for each in devices):
        raise NotTried("no device was left that could have been started")


def check_an_empty_block_creates_no_context(
    library: Library, devices: list[Device], _: Use
) -> None:
    """Empty blocks have to nest, and to start nothing."""
    expect_empty_blocks_to_start_nothing(devices, getattr(library, "current", lambda: None))


def check_its_first_use_is_on_the_blocks_device(
    library: Library, devices: list[Device], use: Use
) -> None:
    """A first use has to start the block's device alone, unless it has ``leaves_context``."""
    *others, last = devices  # The first is where a missed use would land anyway.
    unused = [each for each in others if not each.initialized]
    with device_guard(last, lazy=True):
        _expect_on(locate(use()), last, "at its first use")
    if not unused or cuda_libraries.broken:
        raise NotTried("its work was right, but no other device had to stay unused")
    started = ", ".join(each for each in unused if each.initialized)
    may_start_all = getattr(library, "leaves_context", False)
    expect(may_start_all or not started, f"{started} got a context, and no block had named it")


def check_it_comes_back_from_a_block(_: Library, devices: list[Device], use: Use) -> None:
    """Its work has to follow each block there and back."""
    _expect_blocks_to_nest(devices, lambda: locate(use()))
    if len(devices) == 1:
        raise NotTried("its work was right, but there is no wrong device to land on")
