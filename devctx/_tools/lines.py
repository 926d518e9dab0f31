"""Two ways to hear of each line that runs, beside any debugger or coverage tool.

Each takes a test for the frames to follow, and a function that gets their events as a trace
function would. Each returns what ends it, which says whether the thread was followed to the end.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

from .._base.registry import registry

Test = Callable[[FrameType], bool]
Stop = Callable[[], bool]

_monitoring: Any = getattr(sys, "monitoring", None)
eager = registry.eager("devctx.watch follows eager code")


def monitor(follows: Test, step: Any) -> Stop | None:
    """Follow every thread. It gives None before Python 3.12, or if no tool's number is free."""
    # The other numbers are reserved for debuggers, coverage, profilers and optimisers.
    free = [number for number in (3, 4) if _monitoring and not _monitoring.get_tool(number)]
    if not free:
        return None
    tool, events = free[0], _monitoring.events
    names = {events.LINE: "line", events.PY_RESUME: "call", events.PY_UNWIND: "unwind"}
    names |= {events.PY_RETURN: "return", events.PY_YIELD: "return"}

    def stop() -> bool:
        _monitoring.set_events(tool, 0)
        _monitoring.free_tool_id(tool)
        return True

    _monitoring.use_tool_id(tool, "devctx")
    for event, name in names.items():
        _monitoring.register_callback(tool, event, partial(_on_event, follows, step, name))
    _monitoring.set_events(tool, sum(names))
    _monitoring.restart_events()  # An earlier watch may have turned off code that this one follows.
    return stop


@eager
def _on_event(follows: Test, step: Any, event: str, *_: object) -> object:
    frame = sys._getframe(1)
    if follows(frame):
        step(frame, event)
    elif event != "unwind":  # That one cannot be turned off for one function.
        return _monitoring.DISABLE
    return None


def trace(follows: Test, step: Any) -> Stop:
    """Follow this thread and those that start later, and pass each event on to an earlier tracer.

    Python takes a tracer out when it raises, and a debugger that starts later takes its place.
    """
    is_on = True

    def for_frame(earlier: Any) -> Any:
        return partial(_both, earlier, step) if earlier else step

    def for_thread(earlier: Any) -> Any:
        def on_call(frame: FrameType, *event: Any) -> Any:
            nonlocal earlier
            # coverage's tracers install themselves or each other when they are called.
            sys.settrace(earlier)
            inner = earlier and earlier(frame, *event)
            earlier = sys.gettrace()
            if is_on:
                sys.settrace(on_call)
                if follows(frame):
                    step(frame, *event)
                    return for_frame(inner)
            return inner

        return on_call

    def stop() -> bool:
        nonlocal is_on
        is_on, last = False, sys.gettrace()
        threading.settrace(in_new_threads)
        if last in (own, None):
            sys.settrace(in_this_thread)
            for frame, earlier in running.items():
                frame.f_trace = earlier
        return last is own

    in_this_thread, in_new_threads = sys.gettrace(), threading.gettrace()
    running = {frame: frame.f_trace for frame, _ in walk_stack(sys._getframe()) if follows(frame)}
    for frame, earlier in running.items():
        frame.f_trace = for_frame(earlier)
    own = for_thread(in_this_thread)
    threading.settrace(lambda *event: for_thread(in_new_threads)(*event))
    sys.settrace(own)
    return stop


@eager
def _both(earlier: Any, step: Any, *event: Any) -> None:
    earlier(*event)
    step(*event)
