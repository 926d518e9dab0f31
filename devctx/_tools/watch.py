"""`watch`: finding the line that created each context.

The driver does not announce a new context, and does not say which thread made it. So every thread
asks after its steps, and each that notices a new one makes a *claim* for the line that it has just
run. A thread in which that context is current wins at once. Otherwise the claims are collected for
a moment, and the strongest wins.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from .._base import availability
from .._base.availability import locate
from .._base.errors import DevctxError
from .._base.locations import GPU, DeviceLike, Location
from .._base.registry import registry
from .._blocks.device import Device, device_at
from .tracing import Tracer, package_of, tracing

#: The seconds that a thread waits for others to say that a new context is theirs.
_LONGEST_WAIT = 0.05
_MACHINERY = ("devctx", "contextlib")


class _Claim(NamedTuple):
    """One thread's case that its line has created a context."""

    #: Whether the context is current in the thread, whether its line could have made one, whether
    #: its step was a native call, and how much work that was.
    strength: tuple[float, ...]
    stack: traceback.StackSummary
    line: traceback.FrameSummary


class Watch:
    """What `watch` gives. Looking at it creates no context.

    ``contexts`` maps each `Device` that got one to the `traceback.StackSummary` that created it.

    Example:
        >>> with devctx.watch() as seen:
        ...     pass
        >>> print(seen)
        No context was created.
    """

    def __init__(self, only: Any = None, report: Callable[[str], object] | None = None) -> None:
        self.contexts: dict[Device, traceback.StackSummary] = {}
        #: For each of those, the user's own line in its stack.
        self._lines: dict[Device, traceback.FrameSummary] = {}
        self._allowed = _devices(only)
        self._report = report
        self._unraised: list[DevctxError] = []
        #: The devices that are being watched.
        self._without_context: tuple[Location, ...] = ()
        #: For a new context, when the hearing of threads ends, and the claims that they have made.
        self._claims: dict[Location, tuple[float, list[_Claim]]] = {}
        #: Each thread's processor time at its last look.
        self._work = threading.local()
        self._lock = threading.RLock()
        self._is_open = False

    def __enter__(self) -> Watch:
        frame = sys._getframe(1)
        while frame.f_back and package_of(frame) in _MACHINERY:
            frame = frame.f_back
        return self._start(package_of(frame))

    def _start(self, package: str) -> Watch:
        """Begin to watch. That package's code counts as the user's, wherever it is installed."""
        if self._is_open:
            raise DevctxError("this watch is open already; call devctx.watch() for another.")
        registry.entry_points.load_all()
        self._is_open = True
        bound = self._bound()
        places = [each for each in availability.locations() if each != bound]
        self._without_context = tuple(each for each in places if not _is_alive(each))
        if self._without_context:
            tracing.start(self._look, package)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        tracer = tracing.local.tracer
        tracing.stop(self._look)
        self._is_open = False
        frame = sys._getframe(1)
        # No thread that is followed has seen these.
        for where in filter(_is_alive, self._without_context):
            self._record(where, self._claim(frame, frame.f_lineno, ()), found=False)
        self._without_context = ()
        if tracer and tracer.error in self._unraised:
            tracer.error = None
        errors = [each for each in self._unraised if not each.__traceback__]
        self._unraised = []
        if errors and kind is None:
            raise errors[0]

    @staticmethod
    def _bound() -> Location | None:
        """The GPU whose context is current in this thread, if any."""
        index = registry.gpu.bound()
        if index is None:
            return None
        return Location(GPU, index)

    def _look(self, tracer: Tracer, frame: FrameType, line: int) -> None:
        """After a step of some thread: if a device has gained a context, claim it for this line."""
        if not self._without_context:
            return
        now, bound = time.thread_time(), self._bound()
        for where in self._without_context:
            # A context that is not a GPU's primary one shows only by being current.
            if where != bound and not _is_alive(where):
                continue
            is_likely = not (tracer.hot or tracer.waited)
            work = now - getattr(self._work, "time", now)
            claim = self._claim(frame, line, (where == bound, is_likely, tracer.native_call, work))
            if self._wins(where, claim) and (error := self._record(where, claim)):
                tracer.error = tracer.error or error
        self._work.time = time.thread_time()

    def _claim(self, frame: FrameType, line: int, strength: tuple[float, ...]) -> _Claim:
        """A thread's claim, with its stack and the innermost line of the user's in that."""
        steps = [(frame, line), *list(traceback.walk_stack(frame))[1:]]
        users = next((n for n, (each, _) in enumerate(steps) if tracing.is_users(each)), 0)
        stack = traceback.StackSummary.extract(iter(steps))
        own = stack[users]
        stack.reverse()
        return _Claim(strength, stack, own)

    def _wins(self, where: Location, claim: _Claim) -> bool:
        """Any thread may be the first to notice, so in a doubtful case the others are heard."""
        is_plain = bool(claim.strength[0]) or threading.active_count() == 1
        with self._lock:
            deadline, claims = self._claims.setdefault(
                where, (time.monotonic() + _LONGEST_WAIT, [])
            )
            claims.append(claim)
        while not is_plain and where in self._without_context and time.monotonic() < deadline:
            time.sleep(0.001)
        with self._lock:
            best = max(claims, key=lambda each: each.strength)
            won = where in self._without_context and (is_plain or best is claim)
            if won:
                self._without_context = tuple(
                    each for each in self._without_context if each != where
                )
            return won

    def _record(self, where: Location, claim: _Claim, found: bool = True) -> DevctxError | None:
        """Note who created a context, and return the error if the device was not allowed one."""
        device = device_at(where)
        self.contexts[device] = claim.stack
        if found:
            self._lines[device] = claim.line
        if self._report:
            self._report(self._describe(device))
        if self._allowed is None or device in self._allowed:
            return None
        allowed = ", ".join(sorted(self._allowed)) or "no device"
        self._unraised.append(
            DevctxError(f"only {allowed} may get a context, but {self._describe(device)}")
        )
        return self._unraised[-1]

    def _strays(self) -> list[Device]:
        """Return the devices that have got a context, though they were not allowed one."""
        if self._allowed is None:
            return []
        return [device for device in self.contexts if device not in self._allowed]

    def _describe(self, device: Device) -> str:
        """Return the sentence on one context, with the user's line beneath it."""
        if (line := self._lines.get(device)) is None:
            return f"{device} got a context, from code that runs outside Python's threads"
        source = ""
        if line.line:
            source = f"\n    {line.line}"
        path = line.filename.removeprefix(os.getcwd() + os.sep)
        return f"{device} got a context at {path}:{line.lineno}, in {line.name}{source}"

    def __repr__(self) -> str:
        return "\n".join(map(self._describe, self.contexts)) or "No context was created."


def _devices(only: Any) -> set[Device] | None:
    """Return the devices that ``only`` allows, or None if all are allowed."""
    if only is None:
        return None
    if isinstance(only, (str, bytes)) or not isinstance(only, Iterable):
        only = [only]
    return {device_at(locate(name)) for name in only}


def _is_alive(where: Location) -> bool:
    return registry.runtimes[where.kind].is_initialized(where.index)


def watch(only: DeviceLike | Iterable[DeviceLike] | None = None) -> Watch:
    """A block that finds the line which created each context, in any thread. It creates none.

    Args:
        only: The device or devices that may get one. Any other raises `DevctxError` from its line.

    Example:
        >>> import torch
        >>> with devctx.watch() as seen:
        ...     x = torch.empty(1, device="cuda:0")
        >>> list(seen.contexts)
        [devctx.device('cuda:0')]
    """
    return Watch(only)
