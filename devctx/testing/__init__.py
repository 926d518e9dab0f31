"""Conformance suites for plug-ins, and `assert_no_new_contexts` for any test.

They raise `AssertionError`, and need no particular test runner. The suites initialise the
devices that they check, so run them in a fresh process to have deferral checked too. A check that
cannot be made is named on stderr, and is not among those that passed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._base import availability
from .._base.loading import loading
from .._base.locations import DeviceLike
from .._base.registry import registry
from .._blocks.device import device, devices
from .._cuda import driver
from .._exchange.locating import device_of
from . import libraries, placement, runtimes
from .assertions import NotTried, assert_no_new_contexts, expect

__all__ = ["assert_no_new_contexts", "check_cuda_library", "check_framework", "check_runtime"]


class Passed(list[str]):
    """The names of the checks that passed. ``skipped`` has the others, each with its reason."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}


def _run(name: str, suites: dict[ModuleType, tuple[Any, ...]]) -> Passed:
    """Call each module's ``check_`` functions in their order, with that module's arguments.

    A failure quotes its check's docstring, which says what was expected.
    """
    passed, failures = Passed(), ""
    for suite, arguments in suites.items():
        for title, check in vars(suite).items():
            if not title.startswith("check_"):
                continue
            try:
                check(*arguments)
                passed.append(title)
            except NotTried as reason:
                passed.skipped[title] = str(reason)
                print(f"devctx: skipped {title} for {name}: {reason}.", file=sys.stderr)
            except Exception as error:
                failures += f"\n  {title}: {type(error).__name__}: {error} ({check.__doc__})"
    expect(not failures, f"{name} does not conform:{failures}")
    return passed


def check_runtime(kind: str) -> Passed:
    """Check a registered runtime. It creates a context on each of its devices.

    Args:
        kind: The runtime's kind of device.

    Returns:
        The names of the checks that passed, as a list whose ``skipped`` has the others.

    Example:
        >>> "check_names" in devctx.testing.check_runtime("cpu")
        True
    """
    runtime = availability.runtime_of(device(kind).kind)
    return _run(f"the runtime {kind!r}", {runtimes: (runtime, devices(runtime.kind))})


def check_framework(framework: str | ModuleType, make: Callable[[], Any] | None = None) -> Passed:
    """Check a registered framework against NumPy. It creates a context on each of its devices.

    On NVIDIA's GPUs, stream order is checked too, and all that `check_cuda_library` checks.

    Args:
        framework: Its name or module.
        make: Returns a new array on the framework's default device, to check placement with.

    Returns:
        The names of the checks that passed, as a list whose ``skipped`` has the others.

    Example:
        >>> import numpy
        >>> passed = devctx.testing.check_framework("numpy", lambda: numpy.zeros(2))
        >>> "check_copies_are_separate" in passed
        True
    """
    with loading:
        from . import arrays, stream_order  # These import NumPy.

    def use() -> DeviceLike:
        if make is None:
            raise NotTried("make was not given")
        return device_of(make())

    adapter = registry.framework(framework)
    name = adapter.name
    # MLX's arrays are in unified memory, and count as the host's on any of its devices.
    able = [each for each in devices("cpu" if name == "mlx" else None) if each.supports(name)]
    expect(able, f"{name} has no available device to be checked on")
    suites: dict[ModuleType, Any] = {placement: (adapter, able, use), arrays: (adapter, able)}
    if device(0) in able and driver.api():
        if "cuda" in adapter.follows:
            suites[libraries] = (adapter,)
        suites[stream_order] = (adapter,)
    return _run(f"the framework {name!r}", suites)


def check_cuda_library(library: str | ModuleType, use: Callable[[], DeviceLike]) -> Passed:
    """Check that a registered library follows GPU blocks. It creates a context on each GPU.

    Args:
        library: Its name or module.
        use: Does some work with the library, and returns the GPU that it was done on.

    Returns:
        The names of the checks that passed, as a list whose ``skipped`` has the others.

    Example:
        >>> from cuda.core import Device
        >>> passed = devctx.testing.check_cuda_library("cuda_core", lambda: Device().device_id)
        >>> "check_its_hooks_fit" in passed, passed.skipped["check_it_joins_a_shared_stream"]
        (True, 'it has no use_stream')
    """
    adapter, gpus = registry._load(registry.name_of(library, has_arrays=False)), devices("cuda")
    expect(gpus, "there is no GPU to check it on")
    suites = {placement: (adapter, gpus, use), libraries: (adapter,)}
    return _run(f"the library {adapter.name!r}", suites)
