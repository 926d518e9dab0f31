"""Conformance suites for plug-ins, and `assert_no_new_contexts` for any test.

They raise `AssertionError`, and need no particular test runner. The suites initialise the
devices that they check, so run them in a fresh process to have deferral checked too. A check that
cannot be made is named on stderr, and is not among those that passed.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._base import availability
from .._base.library import Library
from .._base.locations import DeviceLike
from .._base.registry import registry
from .._blocks.device import device, devices
from .._cuda import driver
from .._exchange.locating import device_of
from .assertions import NotTried, assert_no_new_contexts, expect
from .frameworks import FrameworkSuite
from .gpus import LibrarySuite, StreamOrderSuite
from .runtimes import RuntimeSuite

__all__ = ["assert_no_new_contexts", "check_cuda_library", "check_framework", "check_runtime"]


class Passed(list[str]):
    """The names of the checks that passed. ``skipped`` has the others, each with its reason."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}


def _run(name: str, *suites: object) -> Passed:
    """Run every ``check_`` method of the suites, in the order in which they are written."""
    passed, failures = Passed(), []
    for suite in suites:
        for check in [each for each in vars(type(suite)) if each.startswith("check_")]:
            try:
                getattr(suite, check)()
                passed.append(check)
            except NotTried as reason:
                passed.skipped[check] = str(reason)
                print(f"devctx: skipped {check} for {name}: {reason}.", file=sys.stderr)
            except Exception as error:
                failures.append(f"{check}: {type(error).__name__}: {error}")
    expect(not failures, "\n  ".join([f"{name} does not conform:", *failures]))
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
    return _run(f"the runtime {kind!r}", RuntimeSuite(availability.runtime_of(device(kind).kind)))


def check_framework(framework: str | ModuleType, make: Callable[[], Any] | None = None) -> Passed:
    """Check a registered framework against NumPy. It creates a context on each of its devices.

    On NVIDIA's GPUs, stream order is checked too, and with ``make`` all of `check_cuda_library`.

    Args:
        framework: Its name or module.
        make: Returns a new array on the framework's default device, to check placement with.

    Returns:
        The names of the checks that passed, as a list whose ``skipped`` has the others.

    Example:
        >>> import numpy
        >>> len(devctx.testing.check_framework("numpy", lambda: numpy.zeros(2)))
        9
    """
    adapter = registry.framework(framework)
    suites: list[object] = [FrameworkSuite(adapter, make)]
    if availability.can_use(adapter, "cuda") and devices("cuda") and driver.api():
        suites.append(StreamOrderSuite(adapter))
        if make and "cuda" in adapter.follows:
            suites.insert(0, LibrarySuite(adapter, lambda: device_of(make())))
    return _run(f"the framework {adapter.name!r}", *suites)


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
    adapter = _adapter_of(library)
    return _run(f"the library {adapter.name!r}", LibrarySuite(adapter, use))


def _adapter_of(library: str | ModuleType) -> Library:
    name = registry.name_of(library, has_arrays=False)
    importlib.import_module(registry.listings[name].module)
    (adapter,) = [each for each in registry.watch() if each.name == name]
    return adapter
