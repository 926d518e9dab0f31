"""Running a function in every other thread, by way of a profiler that is called once."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

_wanted: list[Callable[[FrameType], None]] = []


def in_every_thread(function: Callable[[FrameType], None]) -> Callable[[], None]:
    """Have each thread call a function with its frame, at its next call or return.

    New threads do so too, until the function that this returns is called.
    """
    for_new_threads, own = threading.getprofile(), sys.getprofile()
    _wanted[:] = [function]
    if own is None and for_new_threads is None:  # A profiler that is at work is not disturbed.
        _in_running_threads()
        sys.setprofile(None)

    def in_a_new_thread(frame: FrameType, *_: object) -> None:
        _once(frame)
        sys.setprofile(for_new_threads)

    def stop() -> None:
        _wanted.clear()
        if threading.getprofile() is in_a_new_thread:
            threading.setprofile(for_new_threads)

    threading.setprofile(in_a_new_thread)
    return stop


def _once(frame: FrameType, *_: object) -> None:
    """Be a thread's profiler for one event, and take the place of none afterwards."""
    sys.setprofile(None)
    for function in _wanted:
        function(frame)


def _in_running_threads() -> None:
    """Give every thread the profiler. Before Python 3.12, only the C interface can."""
    if sys.version_info >= (3, 12):
        threading.setprofile_all_threads(_once)
    elif threading.active_count() > 1:
        interval = sys.getswitchinterval()
        try:
            sys.setswitchinterval(60)  # No thread may end while its state is being looked at.
            state = _c("PyInterpreterState_ThreadHead", 1)(_c("PyInterpreterState_Get", 0)())
            while state:
                _c("_PyEval_SetProfile", 3)(state, _callback(), None)
                state = _c("PyThreadState_Next", 1)(state)
        finally:
            sys.setswitchinterval(interval)


@cache
def _c(name: str, arguments: int) -> Any:
    """Return one of CPython's functions of pointers, to be called with the GIL held."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * arguments)
    return prototype((name, ctypes.pythonapi))


@cache
def _callback() -> Any:
    """Return `_once` as a C function. The cache keeps it alive for as long as a thread has it."""

    def profile(_: object, frame: FrameType, event: int, argument: object) -> int:
        _once(frame)
        return 0

    pointer, number = ctypes.c_void_p, ctypes.c_int
    return ctypes.PYFUNCTYPE(number, pointer, ctypes.py_object, number, pointer)(profile)
