"""The CUDA driver: primary contexts, and ordering between streams.

Every framework has a CUDA runtime of its own. What they share is this driver, and its one
current context for each thread. Only `count`, `bind` and what calls `bind` start it.
"""

from __future__ import annotations

import functools
import os
from contextlib import nullcontext
from typing import Any

from ..._errors import DeviceUnavailableError
from ..._interfaces import Stream

_PER_THREAD_STREAM = 2
_DISABLE_TIMING = 2

#: GPUs known to have a context. One that is missing here may have got one since.
live: set[int] = set()
#: Whether this is a child forked after the driver started, which cannot use CUDA.
forked = False
_contexts: dict[int, Any] = {}
_started_at_fork = False


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver

        driver.cuDriverGetVersion()
    except (ImportError, RuntimeError, OSError):  # no bindings for this system, or no libcuda
        return None
    return driver


def _call(name: str, *args: object) -> Any:
    if (api := _api()) is None:
        raise DeviceUnavailableError("CUDA is unavailable: no NVIDIA driver is installed.")
    results = getattr(api, name)(*args)
    if results[0]:
        raise DeviceUnavailableError(f"the CUDA driver refused {name}: {results[0].name}")
    return results[-1]


def present() -> bool:
    return _api() is not None


@functools.cache
def version() -> int | None:
    """The newest major version of CUDA that the driver can run."""
    return _call("cuDriverGetVersion") // 1000 if present() else None


def started() -> bool:
    return present() and not forked and not _api().cuDeviceGetCount()[0]


def count() -> int:
    return 0 if _api().cuInit(0)[0] else int(_call("cuDeviceGetCount"))


def has_context(index: int) -> bool:
    if present() and not forked and _api().cuDevicePrimaryCtxGetState(index)[2]:
        live.add(index)
        return True
    return False


def current() -> int | None:
    """The GPU of this thread's context, or None if it has none."""
    if not present() or forked:
        return None
    status, device = _api().cuCtxGetDevice()
    return None if status else int(device)


def _context(index: int) -> Any:
    if index not in _contexts:
        _call("cuInit", 0)
        _contexts[index] = _call("cuDevicePrimaryCtxRetain", index)
        live.add(index)
    return _contexts[index]


def bind(index: int) -> None:
    """Make the GPU's context current in this thread, creating it if need be."""
    _call("cuCtxSetCurrent", _context(index))


class _On:
    """A context that is current for a moment, in a way that is safe even from a finaliser."""

    def __init__(self, context: Any) -> None:
        self.context = context

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent", self.context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent")


def synchronize(index: int) -> None:
    with _On(_context(index)):
        _call("cuCtxSynchronize")


def gpu_of_stream(handle: int, default: int) -> int:
    """The GPU that a stream was made on. The default streams are on any."""
    if handle <= _PER_THREAD_STREAM:
        return default
    with _On(_call("cuStreamGetCtx", handle)):
        return int(_call("cuCtxGetDevice"))


def order(first: Stream, then: Stream) -> None:
    """Make ``then`` wait for what is queued on ``first``. The host does not wait."""
    if forked or first[:2] == then[:2]:
        return
    # This may run in any thread. The legacy stream is ordered with every per-thread stream.
    source, waiter = [s.handle if s.handle != _PER_THREAD_STREAM else 0 for s in (first, then)]
    with _On(_context(first.gpu)):
        event = _call("cuEventCreate", _DISABLE_TIMING)
        try:
            _call("cuEventRecord", event, source)
            with _On(_context(then.gpu)) if then.gpu != first.gpu else nullcontext():
                _call("cuStreamWaitEvent", waiter, event, 0)
        finally:
            _call("cuEventDestroy", event)


def copy_between(target: int, to: Stream, source: int, from_: Stream, size: int) -> None:
    """Copy within a GPU or to another, in order with both streams, touching no third GPU."""
    if size:
        order(from_, to)
        ends = (target, _context(to.gpu), source, _context(from_.gpu))
        with _On(_context(to.gpu)):
            _call("cuMemcpyPeerAsync", *ends, size, to.handle)
        order(to, from_)


def _before_fork() -> None:
    global _started_at_fork
    _started_at_fork = forked or bool(_api.cache_info().currsize and started())


def _in_child() -> None:
    global forked
    forked = _started_at_fork
    live.clear()
    _contexts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
