"""Paddle's places, and its current place, of which there is one for the whole process."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import paddle
from paddle.base import core

from ..._errors import DeviceUnavailableError, warn
from ..._interfaces import Step, Undo
from ..._undo import undoing
from .. import private

_get = private("paddle.framework:_current_expected_place_")
_set = private("paddle.framework:_set_expected_place") or paddle.device.set_device
_eager = paddle.in_dynamic_mode


def make(name: str, index: int) -> Any:
    if name in ("cpu", "ipu"):
        return paddle.CPUPlace() if name == "cpu" else paddle.IPUPlace()
    if name in ("gpu", "xpu"):
        return paddle.CUDAPlace(index) if name == "gpu" else paddle.XPUPlace(index)
    return paddle.CustomPlace(name, index)


def read(place: Any) -> tuple[str, int] | None:
    """Paddle's name for a place's kind, and its index."""
    if not isinstance(place, core.Place):
        return None
    if place.is_gpu_place():
        return "gpu", place.gpu_device_id()
    if place.is_xpu_place():
        return "xpu", place.xpu_device_id()
    if place.is_custom_place():
        return place.custom_device_type(), place.custom_device_id()
    return ("ipu" if place.is_ipu_place() else "cpu"), 0  # pinned places are host memory too


def current() -> Any:
    if _get:
        return _get()
    name, _, index = paddle.device.get_device().partition(":")
    return make(name, int(index or 0))


def visiting(place: Any) -> AbstractContextManager[None]:
    """For one of devctx's own operations, which must not disturb another thread either."""
    return undoing(_enter(place))


def check_mode() -> None:
    if not _eager():
        warn("Paddle is in static graph mode, where blocks do not apply; it is left alone.")


_lock = threading.RLock()
#: The places that each thread's open blocks ask for, innermost last.
_held: dict[threading.Thread, list[Any]] = {}


def _others(me: threading.Thread) -> dict[threading.Thread, Any]:
    for thread in [thread for thread in _held if not thread.is_alive()]:
        del _held[thread]
    return {thread: places[-1] for thread, places in _held.items() if thread is not me}


def _conflict(wanted: Any, others: dict[threading.Thread, Any]) -> str | None:
    for thread, place in others.items():
        if read(place) != read(wanted):
            return (
                f"Paddle has one device for the whole process: this thread needs {wanted} while "
                f"{thread.name} holds {place}. Use a process for each, or leave Paddle out with "
                "device_guard(..., frameworks=[...])."
            )
    return None


def step(place: Any) -> Step:
    return partial(_enter, place)


def _enter(place: Any) -> Undo | None:
    global _before
    if not _eager():
        return check_mode()  # type: ignore[func-returns-value]
    me = threading.current_thread()
    with _lock:
        earlier = current()
        if not _held:
            _before = earlier
        elif conflict := _conflict(place, _others(me)):
            raise DeviceUnavailableError(conflict)
        _set(place)
        _held.setdefault(me, []).append(place)
    return partial(_leave, me, earlier)


def _leave(me: threading.Thread, earlier: Any) -> None:
    with _lock:
        _held[me].pop()
        if not _held[me]:
            del _held[me]
        others = _others(me) if _held else {}
        if not others:
            _set(earlier if me in _held else _before)
        conflict = me in _held and _conflict(_held[me][-1], others)
    if conflict:
        warn(conflict)


_before: Any = None  # the place before the first of the open blocks, in whichever thread
