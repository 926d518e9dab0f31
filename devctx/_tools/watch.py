"""`watch`: finding the line that created each context.

The driver does not announce a new context, but making one is slow. So the driver is asked after
each line of the user's that is new or slow. A context belongs to that line if it is current in the
line's thread, or if no other thread was at work. Otherwise no line is named.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from math import inf
from opcode import opmap
from threading import get_ident
from time import perf_counter
from traceback import StackSummary, walk_stack
from types import FrameType
from typing import Any

from .._base import availability
from .._base.errors import DevctxError
from .._base.locations import GPU, DeviceLike, Location
from .._base.registry import registry
from .._blocks.device import Device, device, device_at
from . import lines

#: No real driver makes a context in fewer seconds than this.
_SLOW = 5e-6
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
#: A thread that is in one of these modules is waiting, unless it is in a method called ``run``.
_WAITING = ("threading", "queue", "selectors", "concurrent.futures.thread")


class Watch:
    """What `watch` gives. Looking at it creates no context.

    ``contexts`` maps each `Device` that got one to the `traceback.StackSummary` that created it.
    That is empty if devctx cannot tell.

    Example:
        >>> with devctx.watch() as seen:
        ...     pass
        >>> print(seen)
        No context was created.
    """

    def __init__(
        self, only: Any = None, report: Callable[[str], object] = str, packages: Iterable[str] = ()
    ) -> None:
        self.contexts: dict[Device, StackSummary] = {}
        self._allowed = None
        if only is not None:
            self._allowed = {device(each).resolve() for each in availability.as_list(only)}
        self._report = report
        #: The packages that count as the user's, wherever they are installed.
        self._packages = set(packages)
        #: For each file, whether it is the user's.
        self._files: dict[str, bool] = {}
        #: For each watched device, the time before which the line that made its context began.
        self._made_by: dict[Location, float] = {}
        #: By thread, the frame and the line that it is running, and when that began.
        self._steps: dict[int, tuple[Any, int, float]] = {}
        #: The files and lines that have run.
        self._seen: set[tuple[str, int]] = set()
        self._strays: set[Device] = set()
        #: By the thread that made it, or else by 0, a stray context whose error is yet to come.
        self._unraised: dict[int, Device] = {}
        self._stop: lines.Stop | None = None

    def __enter__(self) -> Watch:
        if self._stop:
            raise DevctxError("this watch is open already; call devctx.watch() for another.")
        here = sys._getframe()
        callers = map(_package, _outwards(here))
        self._packages.add(next(each for each in callers if each not in ("devctx", "contextlib")))
        registry.entry_points.load_all()
        self._made_by = {where: inf for where in availability.locations() if not _is_used(where)}
        self._step(here, "return")
        self._stop, self._misses_threads = bool, False
        if self._made_by:
            monitored = lines.monitor(self._follows, self._step)
            self._misses_threads = not monitored and bool(self._other_threads())
            self._stop = monitored or lines.trace(self._follows, self._step)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._stop and self._stop():
            self._step(sys._getframe(), "return")
        self._look(None, 0, 0)
        self._stop, self._made_by, self._steps = None, {}, {}
        if kind is None:
            for stray in self._unraised.values():
                raise self._error(stray)

    def _is_users(self, frame: FrameType) -> bool:
        """Whether a frame's code is the user's own, and not an installed library's."""
        path = frame.f_code.co_filename
        if path not in self._files:
            package = _package(frame)
            installed = path.startswith(_STANDARD_LIBRARY) or f"-packages{os.sep}" in path
            is_library = installed or package in ("devctx", *registry.listings)
            self._files[path] = package in self._packages or not is_library
        return self._files[path]

    def _follows(self, frame: FrameType) -> bool:
        """A thread that runs only libraries is heard of when it passes through ``threading``."""
        return self._is_users(frame) or frame.f_globals is vars(threading)

    @lines.eager
    def _step(self, frame: Any, event: str, _: object = None) -> None:
        """End this thread's step, and begin the next."""
        thread = get_ident()
        last, line, began = self._steps.get(thread, (None, 0, 0))
        place = last and (last.f_code.co_filename, line)
        if perf_counter() - began > _SLOW or place not in self._seen:
            self._seen.add(place)
            self._look(last, line, began)
        if event in ("return", "unwind"):  # The rest of the caller's line runs next.
            frame = next(filter(self._follows, _outwards(frame.f_back)), None)
        self._steps[thread] = frame, frame and frame.f_lineno, perf_counter()
        if thread in self._unraised and event == "line" and frame is last:
            if self._is_users(frame) and _is_safe_to_raise(frame, line):
                raise self._error(self._unraised.pop(thread))

    def _look(self, frame: FrameType | None, line: int, began: float) -> None:
        """Note any context that this thread's last step may have made."""
        made_by = self._made_by
        for where, latest in made_by.items():
            if began < latest and _is_used(where):
                found, is_current, is_alone = device_at(where), _is_current(where), self._is_alone()
                # While the driver was asked, another thread may have made it, and owned up.
                if began >= (latest := made_by[where]):
                    continue
                is_own = is_current or (is_alone and latest == inf)
                if is_own and frame and self._is_users(frame):
                    made_by[where] = 0
                    _, *callers = walk_stack(frame)
                    stack = StackSummary.extract(reversed([(frame, line), *callers]))
                    self._record(found, stack, get_ident())
                elif found not in self.contexts:  # A step that is under way may yet own up to it.
                    made_by[where] = perf_counter()
                    self._record(found, StackSummary(), 0)

    def _other_threads(self) -> list[FrameType]:
        """Return the other threads' frames, less those of daemons that mind their own business."""
        frames = sys._current_frames()
        del frames[get_ident()]
        known = {each.ident for each in threading.enumerate() if not each.daemon}.union(self._steps)
        return [
            frame
            for thread, frame in frames.items()
            if thread in known or any(map(self._is_users, _outwards(frame)))
        ]

    def _is_alone(self) -> bool:
        return not self._misses_threads and all(
            frame.f_globals.get("__name__") in _WAITING and frame.f_code.co_name != "run"
            for frame in self._other_threads()
        )

    def _record(self, found: Device, stack: StackSummary, thread: int) -> None:
        self.contexts[found] = stack
        self._report(self._describe(found))
        if self._allowed is not None and found not in self._allowed:
            self._strays.add(found)
            self._unraised.setdefault(thread, found)

    def _error(self, stray: Device) -> DevctxError:
        allowed = ", ".join(sorted(self._allowed or ["no device"]))
        return DevctxError(f"only {allowed} may get a context, but {self._describe(stray)}")

    def _describe(self, found: Device) -> str:
        """Return the sentence on one context, with the user's line beneath it."""
        if not self.contexts[found]:
            return f"{found} got a context, and devctx cannot tell from which line or thread"
        path, number, function, source = self.contexts[found][-1]
        path = path.removeprefix(os.getcwd() + os.sep)
        return f"{found} got a context at {path}:{number}, in {function}\n    {source}".rstrip()

    def __repr__(self) -> str:
        return "\n".join(map(self._describe, self.contexts)) or "No context was created."


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    """Return the top-level package of a frame's module, which may be running as ``__main__``."""
    names = frame.f_globals
    return str(names.get("__package__") or names.get("__name__")).partition(".")[0]


def _is_safe_to_raise(frame: FrameType, earlier_line: int) -> bool:
    """Whether an error at the start of this line would run the exit of each open ``with``.

    A step back may be that exit, and no handler covers the empty instruction of ``try:``.
    """
    return frame.f_lineno > earlier_line and frame.f_code.co_code[frame.f_lasti] != opmap["NOP"]


def _is_current(where: Location) -> bool:
    return where == (GPU, registry.gpu.bound())


def _is_used(where: Location) -> bool:
    """A context that is not a GPU's primary one shows only by being current."""
    return registry.runtimes[where.kind].is_initialized(where.index) or _is_current(where)


def watch(only: DeviceLike | Iterable[DeviceLike] | None = None) -> Watch:
    """A block that finds the line which created each context, in any thread. It creates none.

    Args:
        only: The device or devices that may get one. Any other raises `DevctxError`, which names
            the line. It comes before that thread's next line, or else at the end of the block.

    Example:
        >>> import torch
        >>> with devctx.watch() as seen:
        ...     x = torch.empty(1, device="cuda:0")
        >>> list(seen.contexts)
        [devctx.device('cuda:0')]
    """
    return Watch(only)
