"""Each thread's stack of open blocks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

from . import _plan, _registry
from ._errors import DevctxError, warn
from ._interfaces import Resume, Step, Undo
from ._plan import Plan

#: Who opened the block, its plan, the asyncio task that holds it if any, and how to undo it.
Frame = tuple[object, Plan, object, list[Undo]]

#: Opens the frames of `set_device`, which end with the block around them.
UNSCOPED = object()

eager = _registry.eager(
    "devctx devices apply to eager code: open the block around the compiled function, not in it"
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        stacks[threading.current_thread()] = self.frames


#: Every thread's frames, for when one thread imports a framework that the others must follow.
stacks: weakref.WeakKeyDictionary[threading.Thread, list[Frame]] = weakref.WeakKeyDictionary()
thread = _Thread()
#: The frames of decorated bodies that hold blocks open while they are not running.
suspended: weakref.WeakKeyDictionary[object, list[Frame]] = weakref.WeakKeyDictionary()


def _first_task() -> object:
    """Imports asyncio, which is slow, when the first block needs it; then `running_loop` is C."""
    global running_loop, current_task
    import asyncio

    current_task, running_loop = asyncio.current_task, asyncio._get_running_loop
    return running_loop()


running_loop: Callable[[], object] = _first_task
current_task: Callable[[], object]


def apply(steps: tuple[Step, ...]) -> list[Undo]:
    """Take every step, or none."""
    undos = []
    try:
        for step in steps:
            if (undo := step()) is not None:
                undos.append(undo)
    except BaseException:
        revert(undos)
        raise
    return undos


def revert(undos: list[Undo]) -> None:
    """Undo in reverse, to the end even if one fails."""
    try:
        while undos:
            if type(result := undos.pop()()) is Resume:
                result.again()
    except BaseException:
        revert(undos)
        raise


@eager
def unwind(depth: int) -> list[Frame]:
    """Leave the blocks above ``depth``, and return them, with their `Resume`s, for `rewind`."""
    frames = thread.frames
    left: list[Frame] = []
    while len(frames) > depth:
        opener, plan, task, undos = frames.pop()
        left.insert(0, (opener, plan, task, []))
        try:
            while undos:
                if type(result := undos.pop()()) is Resume:
                    left[0][3].append(result.again)
        except BaseException:
            revert(undos)
            unwind(depth)
            raise
    return left


@eager
def rewind(left: list[Frame]) -> None:
    """Enter blocks again, all or none."""
    frames, depth = thread.frames, len(thread.frames)
    try:
        for opener, plan, task, resumes in left:
            plan = refreshed(plan)
            frames.append((opener, plan, task, apply(plan.steps)))
            revert(resumes)
    except BaseException:
        unwind(depth)
        raise


def refreshed(plan: Plan) -> Plan:
    if plan.generation == _plan.generation:
        return plan
    return Plan(plan.request, plan.device, entering=False)


def check_tasks(plan: Plan, task: object) -> None:
    """Warn if this task is about to change the device under another that is suspended."""
    _, held, holder, _ = thread.frames[-1]
    if holder is not None and holder is not task and held.device is not plan.device:
        warn(
            f"one task enters {plan.device} while another holds {held.device} across an await, so "
            "they can see each other's device. Use the device as a decorator on the coroutine: "
            f"@devctx.device('{plan.device}')."
        )


def leave(opener: object) -> None:
    """Leave a block that may not be the innermost, and keep the others as they are."""
    frames, task = thread.frames, running_loop() and current_task()
    own = [depth for depth, frame in enumerate(frames) if frame[0] is opener]
    if not own:
        for held in list(suspended.values()):  # a generator that such a body has abandoned
            for depth in reversed(range(len(held))):
                if held[depth][0] is opener:
                    del held[depth]
                    return
        raise DevctxError(
            f"this thread is not in a block of {opener}. A block ends in the thread that began "
            "it; for a generator that moves between threads, use the device as a decorator."
        )
    depth = ([each for each in own if frames[each][2] is task] or own)[-1]
    left = unwind(depth)
    revert(left.pop(0)[3])
    while left and left[0][0] is UNSCOPED:
        revert(left.pop(0)[3])
    rewind(left)


def set_unscoped(plan: Plan) -> None:
    """Put a frame in place of the earlier `set_device` frames that it wholly overrides."""
    frames, names = thread.frames, set(plan.names)
    depth = len(frames)
    while depth and frames[depth - 1][0] is UNSCOPED and names >= set(frames[depth - 1][1].names):
        depth -= 1
    replaced = unwind(depth)
    try:
        rewind([(UNSCOPED, plan, None, [])])
    except BaseException:
        rewind(replaced)
        raise
    for frame in replaced:
        revert(frame[3])
