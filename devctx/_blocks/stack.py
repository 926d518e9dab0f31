"""Each thread's stack of open blocks.

An interrupt can come between any two lines. So a frame stays on the stack, and an undo in its
frame, until it is done with, and whoever catches the interrupt finishes the rest.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from operator import length_hint
from typing import Any

from .._catalog.registry import registry
from .._errors import DevctxError, warn
from ..plugin import Resume, Undo
from .plan import Plan

#: Opens the frames of `set_device`, which end with the block around them.
SET_DEVICE = object()

eager = registry.eager(
    "devctx devices apply to eager code: open the block around the compiled function, not in it"
)


class Frame(list[Undo | None]):
    """An open block, as the list of the undos of its plan's steps.

    While the block is suspended, the list holds what is to be resumed with it.
    """

    __slots__ = ("opener", "plan", "task")
    #: The guard, or whatever else opened the block.
    opener: object
    plan: Plan
    #: The asyncio task that holds it, if any does.
    task: object


def revert(undos: list[Undo | None], resumes: list[Undo | None] | None = None) -> None:
    """Undo in reverse. What an undo wants resumed is added to ``resumes``, or else is at once."""
    rest = reversed(undos)
    try:
        for undo in rest:
            if undo and type(result := undo()) is Resume:
                result.again() if resumes is None else resumes.append(result.again)
        undos.clear()
    except BaseException as error:  # One that failed is given up, and one that was interrupted not.
        del undos[length_hint(rest) + (not isinstance(error, Exception)) :]
        raise


def finish(undos: list[Undo | None]) -> None:
    """Go on undoing to the end, while an earlier exception is on its way to the caller."""
    while undos:
        with suppress(Exception):
            revert(undos)


def _find_loop() -> object:
    """Importing asyncio is slow. Once the program has, its own function takes over."""
    if loops := sys.modules.get("_asyncio"):
        local.stack.running_loop = loops._get_running_loop
    return loops and loops._get_running_loop()


class Stack:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        #: Whether another thread has imported a library that these blocks are yet to guard.
        self.behind = False
        #: The frame of the last block to end, which saves the next block making one.
        self.spare: Frame | None = None
        self.running_loop: Callable[[], object] = _find_loop

    def push(self, opener: object, plan: Plan, task: object = None) -> Any:
        """Take every step of a plan, or none. Returns its device."""
        if self.behind:
            self.catch_up()
        frame = Frame()
        frame.opener, frame.plan, frame.task = opener, plan, task
        try:
            for step in plan.steps:
                frame.append(step())
            self.frames.append(frame)
            return plan.device
        except BaseException:
            self.abort(frame)
            raise

    def abort(self, frame: Frame) -> None:
        """Take back a block whose entry has failed."""
        finish(frame)
        if self.frames and self.frames[-1] is frame:
            self.frames.pop()

    def find(self, opener: object) -> Frame | None:
        """The innermost frame that this opener has open, in the running task if there is one."""
        own = [frame for frame in self.frames if frame.opener is opener]
        task = running_task()
        return next(reversed([frame for frame in own if frame.task is task] or own), None)

    def leave(self, opener: object) -> None:
        """End an opener's block, which may belong to a generator that a suspended body left."""
        if self.frames and self.frames[-1].opener is opener and self.frames[-1].task is None:
            revert(self.frames[-1])
            del self.frames[-1]
            return None
        if (frame := self.find(opener)) is not None:
            return self.close(frame)
        for held in list(suspended.values()):
            for depth in reversed(range(len(held))):
                if held[depth].opener is opener:
                    del held[depth]
                    return None
        raise DevctxError(
            f"this thread is not in a block of {opener}. A block ends in the thread that began "
            "it; for a generator that moves between threads, use the device as a decorator."
        )

    def close(self, frame: Frame | None) -> None:
        """End a block that may not be the innermost, and keep the others as they are."""
        if depths := [depth for depth, each in enumerate(self.frames) if each is frame]:
            left = self.unwind(depths[0])
            revert(left.pop(0))
            while left and left[0].opener is SET_DEVICE:
                revert(left.pop(0))
            self.rewind(left)

    @eager
    def unwind(self, depth: int) -> list[Frame]:
        """Suspend the blocks above ``depth``, and return them for `rewind`."""
        left: list[Frame] = []
        try:
            while len(self.frames) > depth:
                frame, paused = self.frames[-1], Frame()
                paused.opener, paused.plan, paused.task = frame.opener, frame.plan, frame.task
                revert(frame, paused)
                left.insert(0, paused)
                self.frames.pop()
            return left
        except BaseException:
            self.abandon(depth)
            raise

    def abandon(self, depth: int) -> None:
        """End the blocks above ``depth``, while an exception is on its way to the caller."""
        while len(self.frames) > depth:
            finish(self.frames[-1])
            self.frames.pop()

    @eager
    def rewind(self, left: list[Frame]) -> None:
        """Enter suspended blocks again, all or none."""
        depth = len(self.frames)
        try:
            for paused in left:
                self.push(paused.opener, paused.plan.refreshed(), paused.task)
                revert(paused)
        except BaseException:
            self.abandon(depth)
            raise

    def set_device(self, plan: Plan) -> None:
        """Add a frame, in place of one for the same kind that this block has set before."""
        self.push(SET_DEVICE, plan)
        for depth in reversed(range(len(self.frames) - 1)):
            earlier = self.frames[depth]
            if earlier.opener is not SET_DEVICE:
                break
            if earlier.plan.request.where.kind == plan.request.where.kind:
                self._lift(earlier.plan.names, depth)
                del self.frames[depth]
                self._retake(earlier.plan.names, depth)

    def catch_up(self) -> None:
        """Give each block the steps for the libraries that were imported since it began."""
        self.behind = False
        plans = [frame.plan.refreshed() for frame in self.frames]
        if any(plan.generation != registry.generation for plan in plans):
            return self.catch_up()  # Refreshing them found yet another library.
        first: dict[str, int] = {}
        for depth, (frame, plan) in enumerate(zip(self.frames, plans, strict=True)):
            for name in set(plan.names) ^ set(frame.plan.names):
                first.setdefault(name, depth)
        for name, depth in first.items():
            self._lift([name], depth)
        for frame, plan in zip(self.frames, plans, strict=True):
            undos = dict(zip(frame.plan.names, frame, strict=False))
            frame.plan, frame[:] = plan, map(undos.get, plan.names)
        for name, depth in first.items():
            self._retake([name], depth)
        return registry.gpu.catch_up()

    def _lift(self, names: Collection[str], depth: int) -> None:
        """Undo only these steps, in the frames from ``depth`` up, to make room beneath them."""
        for frame in reversed(self.frames[depth:]):
            for position in reversed(range(len(frame))):
                if frame.plan.names[position] in names:
                    revert([frame[position]])
                    frame[position] = None

    def _retake(self, names: Collection[str], depth: int) -> None:
        for frame in self.frames[depth:]:
            for position in range(len(frame)):
                if frame.plan.names[position] in names:
                    frame[position] = frame.plan.steps[position]()

    def check_tasks(self, plan: Plan) -> object:
        """The running task. Warn if it would change the device under one that is suspended."""
        task, top = running_task(), self.frames[-1] if self.frames else None
        if (
            task
            and top is not None
            and top.task not in (None, task)
            and top.plan.device is not plan.device
        ):
            warn(
                f"one task enters {plan.device} while another holds {top.plan.device} across an "
                "await, so they can see each other's device. Use the device as a decorator on the "
                f"coroutine: @devctx.device('{plan.device}')."
            )
        return task


class _Local(threading.local):
    def __init__(self) -> None:
        self.stack = stacks[id(self.__dict__)] = Stack()


#: The stack of every thread that is alive.
stacks: weakref.WeakValueDictionary[int, Stack] = weakref.WeakValueDictionary()
local = _Local()
#: The frames of decorated bodies that hold blocks open while they are not running.
suspended: weakref.WeakKeyDictionary[object, list[Frame]] = weakref.WeakKeyDictionary()


def running_task() -> object:
    """The asyncio task that is running in this thread, if any is."""
    return sys.modules["asyncio"].current_task() if local.stack.running_loop() else None
