"""Following every thread through the user's code, beside any debugger or coverage tool.

A line is followed instruction by instruction the first few times that it runs. After that, and
inside libraries, the observer is called only after a slow step, since making a context is slow.
"""

from __future__ import annotations

import opcode
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from time import perf_counter
from types import CodeType, FrameType
from typing import Any

from .._base.hooks import NONE, Hook, Hooks
from .._base.patches import unhooked
from .._base.registry import registry
from .threads import in_every_thread

#: How often a line runs before it counts as hot, and the seconds that make a step slow.
_COLD_RUNS, _SLOW = 16, 10e-6
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_WAITING = ("threading", "queue", "selectors", "concurrent.futures._base")
_CALLS = frozenset(code for name, code in opcode.opmap.items() if name.startswith("CALL"))
_get_trace, _set_trace = unhooked(sys.gettrace), unhooked(sys.settrace)
_eager = registry.eager("devctx.watch follows eager code")


class Tracer:
    """One thread's. While it is installed, ``sys.settrace`` sets the one that it passes on to."""

    def __init__(self) -> None:
        self.earlier: Any = _get_trace()
        self.own = self.on_call
        #: When the last step ended.
        self.stepped = perf_counter()
        #: Whether the user's line is a hot one, and whether it has waited for another thread.
        self.hot = self.waited = False
        #: Whether the step is a call that has run no Python code, as one through ctypes is.
        self.native_call = False
        #: What is to be raised at the next step of the user's code.
        self.error: BaseException | None = None
        self.earlier_changed = False

    def install(self, frame: FrameType | None) -> None:
        """Start to trace this thread, and the user's frames that are running already."""
        joined = []
        while frame:
            if not isinstance(getattr(frame.f_trace, "__self__", None), _Frame):
                if (runs := tracing.runs_of(frame)) is not None:
                    frame.f_trace = _Frame(self, frame, runs, frame.f_trace).on_event
                    # Python 3.12 gives opcode events only if they are asked for before tracing
                    # starts: https://github.com/python/cpython/issues/103615
                    frame.f_trace_opcodes = True
                    joined.append(frame)
            frame = frame.f_back
        _set_trace(self.own)
        # From Python 3.13, starting to trace a frame again loses its opcode events, though the
        # flag stays set. Only a change of the flag brings them back.
        for each in joined:
            each.f_trace_opcodes = False
            each.f_trace_opcodes = True

    def remove(self, frame: FrameType | None) -> None:
        """Give this thread, and its running frames, back to the earlier trace function."""
        _set_trace(self.earlier)
        tracing.local.tracer = None
        while frame:
            if isinstance(own := getattr(frame.f_trace, "__self__", None), _Frame):
                frame.f_trace, frame.f_trace_opcodes = own.earlier, own.wants_opcodes
            frame = frame.f_back

    def look(self, frame: FrameType, line: int) -> None:
        """Have the observers look at what the last step has done."""
        self.waited = self.waited or frame.f_globals.get("__name__") in _WAITING
        for observer in tracing.observers:
            observer(self, frame, line)
        self.stepped, self.waited = perf_counter(), False

    @_eager
    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """The thread's trace function. Only the user's frames get one of their own."""
        if not tracing.observers:
            self.remove(frame)
            return self.earlier and self.earlier(frame, event, argument)
        earlier, self.native_call = None, False
        if self.earlier:
            earlier = self.earlier(frame, event, argument)
            _set_trace(self.own)  # coverage's tracer installs itself whenever it is called.
        start, self.stepped = self.stepped, perf_counter()
        if self.stepped - start > _SLOW and (caller := frame.f_back):
            self.look(caller, caller.f_lineno)
        if (runs := tracing.runs_of(frame)) is None:
            self.waited = self.waited or frame.f_globals.get("__name__") in _WAITING
            return earlier
        return _Frame(self, frame, runs, earlier).on_event


class _Frame:
    """One running frame of the user's."""

    __slots__ = ("cold", "earlier", "line", "runs", "tracer", "wants_opcodes")

    def __init__(
        self, tracer: Tracer, frame: FrameType, runs: dict[int, int], earlier: Any
    ) -> None:
        self.tracer, self.runs, self.earlier = tracer, runs, earlier
        self.line, self.cold = frame.f_lineno, True
        self.wants_opcodes = bool(earlier) and frame.f_trace_opcodes

    @_eager
    def on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        """The frame's trace function. It also passes each event on to the earlier one."""
        tracer = self.tracer
        if not tracing.observers:
            tracer.remove(frame)
            return self.earlier and self.earlier(frame, event, argument)
        start, tracer.stepped = tracer.stepped, perf_counter()
        if self.cold or tracer.stepped - start > _SLOW:
            tracer.look(frame, self.line)
            tracer.native_call = frame.f_code.co_code[frame.f_lasti] in _CALLS
        if event == "line":
            self.line = line = frame.f_lineno
            if (count := self.runs.get(line, 0)) < _COLD_RUNS:
                self.runs[line] = count + 1
                self.cold = frame.f_trace_opcodes = True
            elif self.cold:
                self.cold, frame.f_trace_opcodes = False, self.wants_opcodes
            tracer.hot = not self.cold
        if self.earlier and (event != "opcode" or self.wants_opcodes):
            self.earlier = self.earlier(frame, event, argument) or self.earlier
            if tracer.earlier_changed:  # A debugger has taken itself out of every frame.
                tracer.earlier_changed, self.earlier = False, tracer.earlier and self.earlier
                frame.f_trace = self.on_event
                tracer.install(frame)
        if tracer.error and event != "exception":
            self._raise(frame)
        return frame.f_trace

    def _raise(self, owner: FrameType) -> None:
        """Python turns tracing off when a tracer raises, so it is turned on at the next call."""
        tracer = self.tracer
        error, tracer.error = tracer.error, None

        def resume(frame: FrameType, *_: object) -> None:
            if _get_trace() is None:
                sys.setprofile(None)
                tracer.install(frame)
                if own := getattr(owner.f_trace, "__self__", None):
                    own.earlier = self.earlier

        if sys.getprofile() is None:
            sys.setprofile(resume)
        assert error
        raise error


class _Local(threading.local):
    tracer: Tracer | None = None


class Tracing:
    """The state that all threads share. It is on while there is any observer."""

    def __init__(self) -> None:
        #: Each is called with the tracer, and the frame and line that have just done something.
        self.observers: tuple[Callable[[Tracer, FrameType, int], None], ...] = ()
        self.local, self._lock = _Local(), threading.Lock()
        #: The packages that count as the user's, wherever they are installed.
        self.packages: set[str] = set()
        self._runs: dict[CodeType, dict[int, int] | None] = {}
        self._hooks = Hooks()
        self._hooks.add([Hook(sys, "settrace", self._setter), Hook(sys, "gettrace", self._getter)])
        self._stop_joining: Callable[[], None] = lambda: None

    def start(self, observer: Callable[[Tracer, FrameType, int], None], package: str) -> None:
        """Add an observer. The first one starts the tracing in every thread."""
        with self._lock:
            self.packages.add(package)
            self._runs = {}
            self.observers += (observer,)
            if len(self.observers) == 1:
                self._hooks.install()
                self._stop_joining = in_every_thread(self.join)
        self.join(sys._getframe(1))

    def stop(self, observer: Callable[[Tracer, FrameType, int], None]) -> None:
        """Any other thread takes its tracer out at its next step."""
        with self._lock:
            self.observers = tuple(each for each in self.observers if each != observer)
            if not self.observers:
                self._stop_joining()
                self._hooks.reduce(lambda: NONE)
                self.packages, self._runs = set(), {}
                if self.local.tracer:
                    self.local.tracer.remove(sys._getframe(1))

    def join(self, frame: FrameType) -> None:
        """Start to trace the calling thread, from this frame outwards."""
        if self.observers:
            self.local.tracer = self.local.tracer or Tracer()
            self.local.tracer.install(frame)

    def runs_of(self, frame: FrameType) -> dict[int, int] | None:
        """For the user's code, how often each of its lines has run. For a library's, None."""
        try:
            return self._runs[frame.f_code]
        except KeyError:
            return self._runs.setdefault(frame.f_code, {} if self.is_users(frame) else None)

    def is_users(self, frame: FrameType) -> bool:
        """Whether a frame's code is the user's own, and not an installed library's."""
        path, package = frame.f_code.co_filename, package_of(frame)
        if package in self.packages or package == "__main__":
            return True
        known = {each.module.partition(".")[0] for each in registry.listings.values()}
        installed = path.startswith(_LIBRARY_FOLDERS) or f"-packages{os.sep}" in path
        return not (installed or package == "devctx" or package in known)

    def _setter(self, original: Callable[[Any], None]) -> Callable[[Any], None]:
        """The hook on ``sys.settrace``, which puts a debugger's function behind this one."""

        def settrace(function: Any) -> None:
            if tracer := self.local.tracer:
                tracer.earlier, tracer.earlier_changed = function, True
                tracer.install(sys._getframe(1))
            else:
                original(function)

        return settrace

    def _getter(self, original: Callable[[], Any]) -> Callable[[], Any]:
        """The hook on ``sys.gettrace``, which shows a debugger its own function."""

        def gettrace() -> Any:
            if tracer := self.local.tracer:
                return tracer.earlier
            return original()

        return gettrace


def package_of(frame: FrameType) -> str:
    """Return the top-level package of the module that a frame's code is in."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


tracing = Tracing()
