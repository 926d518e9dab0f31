"""Each thread's stack of open blocks.

An interrupt can come between any two lines. So a frame stays on the stack, and an undo in its
frame, until it is done with, and whoever catches the interrupt finishes the rest.

Blocks need not end in order, since generators and tasks can hold them. The frameworks' guards do
have to. So to end a block in the middle, the stack *unwinds* those above it, ends it, and *rewinds*
them. A decorated generator and an asyncio task are suspended and resumed by the same two moves.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from .._base.errors import DevctxError
from .._base.locations import GPU
from .._base.registry import registry
from .._base.undo import Resume, Undo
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

    __slots__ = ("entry", "opener", "plan", "task")
    #: The guard, or whatever else opened the block.
    opener: object
    plan: Plan
    #: The asyncio task that it belongs to, if it is not the thread's own.
    task: Any
    #: If a generator or a coroutine has opened it, that one's frame by its id, and its code.
    entry: Any

    def suspended_copy(self) -> Frame:
        """The same block, with nothing to undo."""
        copy = Frame()
        copy.opener, copy.plan = self.opener, self.plan
        copy.task, copy.entry = self.task, self.entry
        return copy

    def innermost_copy(self) -> Frame:
        """The same, which resumes on any device that a library's own setter has chosen in it."""
        copy = self.suspended_copy()
        if (index := self.plan.moved_to()) is not None:
            copy.append(partial(self.plan.runtime.select, index))
        return copy


def revert(undos: list[Undo | None], resumes: list[Undo | None] | None = None) -> None:
    """Undo in reverse. What an undo wants resumed is added to ``resumes``, or else is at once.

    An undo that fails is given up. One that is interrupted stays, to be called again.
    """
    while undos:
        undo = undos[-1]
        try:
            result = None
            if undo is not None:
                result = undo()
        except Exception:
            undos.pop()
            raise
        undos.pop()
        if type(result) is Resume:
            if resumes is None:
                revert([*result.lasting])
            else:
                resumes += [*result.lasting, *result.in_the_block]


def finish(undos: list[Undo | None]) -> None:
    """Go on undoing to the end, while an earlier exception is on its way to the caller."""
    while undos:
        with suppress(Exception):
            revert(undos)


class Stack:
    """One thread's blocks that are in force, the outermost first."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        #: Whether another thread has imported a library that these blocks are yet to guard.
        self.behind = False
        #: The running asyncio task, if devctx will hear of it when the task is suspended.
        self.followed: object = None
        #: The device of the block that was entered last, which tells `benchmark` where work ran.
        self.last_entered: Any = None

    def push(self, opener: object, plan: Plan, task: object = None, entry: object = None) -> Any:
        """Take every step of a plan, or none. Returns its device."""
        if self.behind:
            self.catch_up()
        frame = Frame()
        frame.opener, frame.plan, frame.task, frame.entry = opener, plan, task, entry
        try:
            for step in plan.steps:
                frame.append(step())
            self.frames.append(frame)
            self.last_entered = plan.device
            return plan.device
        except BaseException:
            self.abort(frame)
            raise

    def abort(self, frame: Frame) -> None:
        """Take back a block whose entry or exit has failed."""
        finish(frame)
        if self.frames and self.frames[-1] is frame:
            self.frames.pop()

    def find(self, opener: object, entry: object = None, exactly: bool = False) -> Frame | None:
        """The innermost block that this entry opened, or else any of this opener's.

        It may be suspended, as is that of a generator which another task or body has stepped.
        """
        if self.frames:
            top = self.frames[-1]
            if top.opener is opener and top.entry == entry:
                return top
        live = [frame for frame in reversed(self.frames) if frame.opener is opener]
        paused = [frame for _, frame in _suspended_frames() if frame.opener is opener]
        candidates = live + paused
        searched = candidates
        if entry is None:  # It is a plain function's block, which cannot have been suspended.
            searched = live
        for frame in searched:
            if frame.entry == entry:
                return frame
        if candidates and not exactly:
            return candidates[0]
        return None

    def end(self, frame: Frame) -> None:
        """End a block, wherever it is, and keep the others as they are."""
        if self.frames and self.frames[-1] is frame:
            revert(frame)
            self.frames.pop()
            return
        for depth, each in enumerate(self.frames):
            if each is frame:
                left = self.unwind(depth + 1)
                revert(frame)
                self.frames.pop()
                while left and left[0].opener is SET_DEVICE:
                    del left[0]
                self.rewind(left)
                return
        for frames, each in _suspended_frames():
            if each is frame:
                frames[:] = [other for other in frames if other is not frame]

    def leave(self, opener: object) -> None:
        """End the opener's innermost block."""
        if (frame := self.find(opener)) is None:
            raise not_in_a_block(opener)
        self.end(frame)

    def end_anyway(self, frame: Frame | None) -> None:
        """End a block while an exception is on its way to the caller."""
        if self.frames and self.frames[-1] is frame:
            self.abort(frame)
        elif frame is not None:
            self.end(frame)

    @eager
    def unwind(self, depth: int) -> list[Frame]:
        """Suspend the blocks above ``depth``, and return them for `rewind`."""
        left: list[Frame] = []
        try:
            while len(self.frames) > depth:
                frame = self.frames[-1]
                paused = frame.innermost_copy()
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
    def rewind(self, left: list[Frame], task: object = ...) -> None:
        """Enter suspended blocks again, all or none. Given a task, or None, they pass to it."""
        depth = len(self.frames)
        try:
            for paused in left:
                owner = paused.task if task is ... else task
                self.push(paused.opener, paused.plan.refreshed(), owner, paused.entry)
                revert(paused)
        except BaseException:
            self.abandon(depth)
            raise

    def set_device(self, plan: Plan) -> None:
        """Add a frame, in place of one for the same kind that this block has set before.

        The frames of `set_device` would otherwise pile up in a loop. The new one is pushed before
        the old one is taken out, so that a failure leaves the thread as it was.
        """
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
        """Give each block the steps for the libraries that were imported since it began.

        The steps of one framework have to nest as its blocks do. So a new step cannot simply be
        added to an outer block: that framework's steps in the blocks above are undone first, and
        taken again afterwards.
        """
        self.behind = False
        plans = [frame.plan.refreshed() for frame in self.frames]
        if any(plan.generation != registry.generation for plan in plans):
            self.catch_up()  # Refreshing them found yet another library.
            return
        # By each step that is new or gone, the outermost block that it concerns.
        first: dict[str, int] = {}
        for depth, (frame, plan) in enumerate(zip(self.frames, plans, strict=True)):
            for name in set(plan.names) ^ set(frame.plan.names):
                first.setdefault(name, depth)
        for name, depth in first.items():
            self._lift([name], depth)
        for frame, plan in zip(self.frames, plans, strict=True):
            undos = dict(zip(frame.plan.names, frame, strict=False))
            frame.plan = plan
            frame[:] = map(undos.get, plan.names)
        for name, depth in first.items():
            self._retake([name], depth)
        if GPU in registry.runtimes:
            registry.gpu.catch_up()

    def _lift(self, names: Collection[str], depth: int) -> None:
        """Undo only these steps, in the frames from ``depth`` up, to make room beneath them."""
        for frame in reversed(self.frames[depth:]):
            for position in reversed(range(len(frame))):
                if frame.plan.names[position] in names:
                    revert([frame[position]])
                    frame[position] = None

    def _retake(self, names: Collection[str], depth: int) -> None:
        """Take again the steps that `_lift` has undone."""
        for frame in self.frames[depth:]:
            for position in range(len(frame)):
                if frame.plan.names[position] in names:
                    frame[position] = frame.plan.steps[position]()


class _Local(threading.local):
    def __init__(self) -> None:
        self.stack = stacks[id(self.__dict__)] = Stack()


#: The stack of every thread that is alive.
stacks: weakref.WeakValueDictionary[int, Stack] = weakref.WeakValueDictionary()
local = _Local()
#: The blocks that are not in force now, by the decorated body or the task that holds them.
suspended: weakref.WeakKeyDictionary[object, list[Frame]] = weakref.WeakKeyDictionary()


def _suspended_frames() -> Iterator[tuple[list[Frame], Frame]]:
    """Yield each suspended block, innermost first, with the list that it is in."""
    for reference in suspended.keyrefs():
        holder = reference()
        if holder is None:
            continue
        frames = suspended.get(holder, [])
        for frame in frames[::-1]:
            yield frames, frame


def not_in_a_block(opener: object) -> DevctxError:
    """Return the error for the end of a block that this thread has not begun."""
    return DevctxError(
        f"this thread is not in a block of {opener}. A block ends in the thread that began "
        "it; for a generator that moves between threads, use the device as a decorator."
    )
