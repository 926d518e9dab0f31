"""Blocks that belong to their greenlet, as in gevent. Those of the main one are the thread's."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from typing import Any

from .late_imports import catch_up
from .stack import Block, Stack
from .suspension import resume, suspend

#: By the stack of each thread that is followed, how many of its blocks are beneath the greenlet's.
_depths: weakref.WeakKeyDictionary[Stack, int] = weakref.WeakKeyDictionary()
_suspended: weakref.WeakKeyDictionary[Any, list[Block]] = weakref.WeakKeyDictionary()


def follow(stack: Stack) -> None:
    """From now on, suspend a greenlet's blocks whenever this thread switches away from it."""
    if stack not in _depths:
        greenlet = sys.modules["greenlet"]
        _depths[stack] = len(stack.blocks)
        greenlet.settrace(partial(_on_switch, stack, greenlet.gettrace()))


def _on_switch(stack: Stack, earlier: Any, event: str, greenlets: tuple[Any, Any]) -> None:
    origin, target = greenlets
    if origin.parent is not None:
        _suspended[origin] = suspend(stack, _depths[stack])
    _depths[stack] = len(stack.blocks)
    catch_up(stack)  # Under gevent, CuPy keeps for each greenlet what it would for a thread.
    resumed = _suspended.pop(target, [])
    resume(stack, resumed)
    if any(block.owner for block in resumed + _suspended.get(origin, [])):
        stack.publish()
    if earlier:
        earlier(event, greenlets)
