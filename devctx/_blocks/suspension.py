"""Taking blocks off their thread for a while.

To *suspend* a block is to end it after reading its values, so that it can be *resumed* with them.
That serves tasks, greenlets and decorated generators, and blocks that end out of order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from .._base.leaving import has_a_guard_open
from .._base.registry import registry
from .._base.settings import Values
from .late_imports import catch_up, refresh
from .stack import INNER, Block, Stack


def suspend(stack: Stack, depth: int) -> list[Block]:
    """Take the blocks above ``depth`` off the thread, and return them for `resume`."""
    blocks = stack.blocks
    left = blocks[depth:]
    try:
        while len(blocks) > depth:
            block = blocks[-1]
            own: Values = []
            for setting, _ in block.saved:
                own.insert(0, (setting, setting.get()))
            block.own = own
            stack.pop()
        return left
    except BaseException:
        _abandon(stack, depth)
        raise


def resume(stack: Stack, left: Iterable[Block]) -> None:
    """Bring suspended blocks into force, all or none."""
    if stack.behind:
        catch_up(stack)
    depth = len(stack.blocks)
    try:
        for block in left:
            # A guard's exit will go back to the block's stream, so the block has to outlast it.
            if not (block.origin or block).is_void or has_a_guard_open(block.own):
                block.saved = []
                stack.blocks.append(block)  # From here on, another thread's import sees it.
                if block.plan.generation != registry.generation:
                    refresh(block)
                block.apply(block.own or block.plan.values)
    except BaseException:
        _abandon(stack, depth)
        raise


def _abandon(stack: Stack, depth: int) -> None:
    """Take the blocks above ``depth`` off, while an exception is on its way to the caller."""
    while len(stack.blocks) > depth:
        with contextlib.suppress(Exception):
            stack.pop()


def take_out(stack: Stack, block: Block) -> None:
    """End a block that is not the innermost, together with those that end with it."""
    above = suspend(stack, stack.blocks.index(block) + 1)
    stack.pop()
    while above and above[0].opener is INNER and block.opener is not INNER:
        del above[0]
    resume(stack, above)
