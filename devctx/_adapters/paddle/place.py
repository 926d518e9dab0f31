"""Paddle's places, and its current place, of which there is one for the whole process.

A block cannot be private to its thread, then. Each open block makes a *claim* on the place. Threads
that claim the same one get along, and one that needs another is refused, since it would move the
others' work too.
"""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ..._base.errors import DeviceUnavailableError, warn
from ..._base.loading import brief_lock
from ..._base.undo import Step, Undo, undoing

_set = paddle.device.set_device
_eager = paddle.in_dynamic_mode


def make(name: str, index: int) -> Any:
    """Paddle's place, from its name for the kind."""
    if name == "cpu":
        return paddle.CPUPlace()
    if name == "ipu":
        return paddle.IPUPlace()
    if name == "gpu":
        return paddle.CUDAPlace(index)
    if name == "xpu":
        return paddle.XPUPlace(index)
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
    if place.is_ipu_place():
        return "ipu", 0
    return "cpu", 0  # Pinned places are host memory too.


def current() -> Any:
    """Return the current place, which Paddle gives only as text."""
    name, _, index = paddle.device.get_device().partition(":")
    if name == "ipus":  # Paddle gives the range of them all.
        return make("ipu", 0)
    return make(name, int(index or 0))


def visiting(place: Any) -> AbstractContextManager[None]:
    """A block for a kernel that devctx runs on a tensor of this place.

    On the host, an operation follows its inputs. Elsewhere the place has to be current, and to
    change it would move the new tensors of every other thread.
    """
    if read(place) in (("cpu", 0), read(current())):
        return undoing(None)
    for thread in threading.enumerate():
        if not (thread.daemon or thread is threading.current_thread()):
            raise DeviceUnavailableError(
                f"Paddle has one device for the whole process: this needs {place} to be current, "
                f"which would move the work of {thread.name} too. Do it in a block of that device."
            )
    return undoing(_claims.enter(place))


def check_mode() -> None:
    """Warn if Paddle is in static mode, in which a block has no effect on it."""
    if not _eager():
        warn("Paddle is in static graph mode, where blocks do not apply; it is left alone.")


class _Claim(NamedTuple):
    """What one open block asks for, and what was there before it."""

    thread: threading.Thread
    place: Any
    earlier: Any


class _Claims:
    """The open blocks of every thread, the latest last."""

    def __init__(self) -> None:
        self.lock = brief_lock()
        self.open: list[_Claim] = []
        #: The place before the first of them.
        self.before: Any = None

    def enter(self, place: Any) -> Undo | None:
        """Set the place, unless another thread's block holds a different one."""
        if not _eager():
            check_mode()
            return None
        claim = _Claim(threading.current_thread(), place, current())
        try:
            with self.lock:
                if not self.open:
                    self.before = current()
                if conflict := self.conflict(claim):
                    raise DeviceUnavailableError(conflict)
                self.open.append(claim)
                _set(place)
            return partial(self.leave, claim)
        except BaseException:
            if any(each is claim for each in self.open):
                self.leave(claim)
            raise

    def leave(self, claim: _Claim) -> None:
        """Put the earlier place back, unless another thread is still in a block."""
        with self.lock:
            self.open = [x for x in self.open if x is not claim and x.thread.is_alive()]
            mine = [each for each in self.open if each.thread is claim.thread]
            if len(mine) == len(self.open):
                _set(claim.earlier if mine else self.before)
            conflict = None
            if mine:  # This thread is back in an outer block, whose place another may not share.
                conflict = self.conflict(mine[-1])
        if conflict:
            warn(conflict)

    def conflict(self, claim: _Claim) -> str | None:
        """The message for a claim that clashes with another thread's innermost one, if it does."""
        innermost = {each.thread: each.place for each in self.open if each.thread.is_alive()}
        for thread, place in innermost.items():
            if thread is not claim.thread and read(place) != read(claim.place):
                return (
                    f"Paddle has one device for the whole process: this thread needs {claim.place} "
                    f"while {thread.name} holds {place}. Use a process for each, or leave Paddle "
                    "out with device_guard(..., frameworks=[...])."
                )
        return None


_claims = _Claims()


def step(place: Any) -> Step:
    """Return the step of a block on this place."""
    return lambda: _claims.enter(place)
