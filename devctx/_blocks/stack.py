"""Each thread's stack of open blocks.

A block saves some settings of its thread, and writes its own values. Writing can be repeated, so
whoever catches an interrupt simply writes the saved values again.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from operator import attrgetter
from sys import modules
from types import FrameType
from typing import Any

from .._base.loading import part
from .._base.registry import registry
from .._base.settings import ThreadLocal, Values
from .plan import Plan

eager = registry.eager(
    "devctx's blocks apply to eager code: open the block around the compiled function, not in it"
)
#: Opens the blocks that end with the one around them, such as those of `set_device`.
INNER = object()
_owner_of = attrgetter("owner")


class Block:
    """One entry of a guard."""

    __slots__ = ("entry", "holders", "is_void", "opener", "origin", "own", "owner", "plan", "saved")

    def __init__(self, opener: object, plan: Plan) -> None:
        self.opener = opener
        self.plan = plan
        #: The frame that has opened it, if that is a generator's or a coroutine's.
        self.entry: FrameType | None = None
        #: The frames under which `held` has it.
        self.holders: tuple[FrameType, ...] = ()
        #: A weak reference to the task that it belongs to, or None for the thread.
        self.owner: Any = None
        #: While it is in force, the values that it has replaced, the last first.
        self.saved: Values = []
        #: Its own values, if they are no longer the plan's.
        self.own: Values | None = None
        #: If a task has inherited it, the block that it is a copy of.
        self.origin: Block | None = None
        #: Whether it has ended for every task that has it.
        self.is_void = False

    def hold(self, frame: FrameType) -> None:
        """Take note that a frame may be suspended while this block is open."""
        self.holders += (frame,)
        held.setdefault(frame, []).append(self)

    def apply(self, values: Values) -> None:
        """Save each setting, and then write it."""
        saved = self.saved
        for setting, value in values:
            saved.insert(0, (setting, setting.get()))
            setting.set(value)


#: The blocks of the task that the context is from. It is None until that has had one.
in_context: ContextVar[tuple[Block, ...] | None] = ContextVar("devctx_blocks", default=None)
#: The open blocks of generators and coroutines, by their frames. They may be suspended.
held: dict[FrameType, list[Block]] = {}
#: Each gives the plan of a block that the calling thread works for, as torch's threads do.
employers: list[Callable[[], Plan | None]] = []


class Stack:
    """One thread's blocks that are in force, the outermost first."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        #: Whether another thread has imported a library that these blocks are yet to guard.
        self.behind = False
        #: The event loop's callback that is running, if devctx will hear of its end.
        self.callback: object = None
        #: The plan of the block that was entered last, which tells `benchmark` where work ran.
        self.last_entered: Any = None

    @eager  # The `__enter__` of a program's first block may have begun before it was marked.
    def open(self, block: Block) -> None:
        """Bring a new block into force. If this raises, the caller has to `end` it."""
        if self.behind:
            part("_blocks.late_imports").catch_up(self)
        if block.entry:
            block.hold(block.entry)
        if block.opener is INNER:
            block.owner = self.blocks[-1].owner if self.blocks else None
        elif (
            block.entry
            or "greenlet" in modules
            or ("_asyncio" in modules and modules["_asyncio"]._get_running_loop())
        ):
            block.owner = self.running(block)
        self.blocks.append(block)
        self.last_entered = plan = block.plan
        if not (plan.enter_directly and plan.enter_directly(block.saved)):
            block.apply(plan.values)
            if plan.is_on_a_side_stream() and block.opener is not INNER:  # CuPy is to join it.
                self.open(Block(INNER, part("_blocks.sharing").follow_torch(plan.index)))
        elif plan.rest:
            block.apply(plan.rest)
        if plan.generation != registry.generation:  # Another thread's import has not seen it.
            part("_blocks.late_imports").catch_up(self)
        if block.owner:
            self.publish()

    def running(self, block: Block | None = None) -> Any:
        """Return the owner of a block that is opened now, and see to it that it is followed."""
        if "greenlet" in modules:
            part("_blocks.greenlets").follow(self)
        if "_asyncio" in modules and (loop := modules["_asyncio"]._get_running_loop()):
            return part("_blocks.tasks").follow(loop, self, block)
        return None

    def publish(self) -> None:
        """Put the running task's blocks in its context, for its next step and its children."""
        in_context.set(tuple(filter(_owner_of, self.blocks)))

    def pop(self) -> None:
        """Put back what the innermost block has replaced, all of it even if a part fails."""
        saved = self.blocks[-1].saved
        try:
            for setting, value in saved:
                setting.set(value)
            self.blocks.pop()
        except BaseException:
            for setting, value in saved:
                with contextlib.suppress(Exception):
                    setting.set(value)
            self.blocks[:] = [block for block in self.blocks if block.saved is not saved]
            raise

    def end(self, block: Block) -> bool:
        """End a block, and keep the others as they are. Returns whether it was in force."""
        blocks, is_in_force = self.blocks, True
        if blocks and blocks[-1] is block:
            self.pop()
        elif block in blocks:
            part("_blocks.suspension").take_out(self, block)
        else:
            is_in_force = False
        if block.owner or block.entry or block.plan.release:
            self._forget(block, is_in_force)
        return is_in_force

    def _forget(self, block: Block, was_in_force: bool) -> None:
        """A task keeps a device that it has inherited, unless it ends that block itself."""
        first = block.origin or block
        if block.plan.release and not first.is_void:
            block.plan.release()
        if first is not block or block.plan.device is None or (first.holders and not was_in_force):
            first.is_void = True
        for frame in first.holders:
            blocks = held.get(frame, ())
            first.is_void |= first not in blocks  # Other tasks have stepped the generator.
            held[frame] = [x for x in blocks if (x.origin or x) is not first]
            if not held[frame]:
                del held[frame]
        first.entry, first.holders = None, ()  # A context may keep the block, but not their locals.
        if block.owner:
            self.publish()

    def innermost(self) -> Plan | None:
        """Return the plan of the innermost block that names a device."""
        for block in reversed(self.blocks):
            if block.plan.device:
                return block.plan
        for employer in employers:
            if plan := employer():
                return plan
        return None


class _Local(ThreadLocal):
    def __init__(self) -> None:
        self.stack = Stack()
        stacks[id(self.stack)] = self.stack


#: The stack of every thread that is alive.
stacks: weakref.WeakValueDictionary[int, Stack] = weakref.WeakValueDictionary()
local = _Local()
