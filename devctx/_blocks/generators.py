"""The blocks of a generator that passes from one task to another.

Before Python 3.12, ``wait_for(anext(generator))`` runs each step in a new task. That task ends
while the generator still holds its block. The block is then *parked*, and goes to whichever task of
the same loop resumes the generator. `tasks` hears of that, and calls `adopt`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from .stack import Frame, Stack, suspended

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def park(frames: list[Frame], loop: Any, stack: Stack) -> list[CodeType]:
    """Put an ended task's blocks aside, and return the code of the generators that hold them."""
    left = [frame for frame in frames if frame.entry is not None]
    suspended.setdefault(stack, []).extend(left)  # Any task may yet end them.
    entries = {frame.entry for frame in left if frame.entry[1].co_flags & _GENERATOR}
    # A generator that outlives its loop is never closed, and another may then get its frame's id.
    if entries and hasattr(loop, "__dict__"):
        vars(loop).setdefault("_devctx_parked", set()).update(entries)
    return [code for _, code in entries]


def adopt(generator: FrameType, task: Any, stack: Stack) -> None:
    """Give the running task any parked blocks of a generator that it is resuming."""
    entry, parked = (id(generator), generator.f_code), _parked(task)
    if entry not in parked:
        return
    parked.remove(entry)
    left = suspended.get(stack, [])
    own = [frame for frame in left if frame.entry == entry]
    left[:] = [frame for frame in left if frame.entry != entry]
    stack.rewind(own, task)


def listen(task: Any, stack: Stack) -> Callable[[], None] | None:
    """Have a profiler call `adopt` during one step, and return the function that ends that.

    Before Python 3.12, nothing else hears of a resumption. A profiler slows every call, so there
    is one only while a block is parked. It gives way to one of the user's.
    """
    if not (parked := _parked(task)) or sys.getprofile():
        return None
    parked &= {frame.entry for frame in suspended.get(stack, ())}  # The others have ended.
    frame_ids = {key for key, _ in parked}

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if not frame_ids:  # The step is over, though the program may have put this back since.
            sys.setprofile(None)
        elif event == "call" and id(frame) in frame_ids:
            adopt(frame, task, stack)

    sys.setprofile(on_event)
    return frame_ids.clear


def _parked(task: Any) -> set[tuple[int, CodeType]]:
    """Return the entries of the blocks that are parked in a task's loop."""
    return getattr(task.get_loop(), "_devctx_parked", None) or set()
