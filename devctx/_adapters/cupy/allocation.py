"""Catching CuPy's allocations, which are made deep inside compiled code.

While a thread wants a GPU, a *gate* stands in front of its own allocator. A view allocates nothing,
and so costs nothing. The gate steps aside for anything that reads or sets the allocator, and goes
at the first allocation that it has nothing to do for.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
from cupy.cuda import memory

from ... import cuda
from ..._base.patches import unhooked
from ..._base.private import confirm
from ..._cuda.switch import local
from . import memos

Function = Callable[..., Any]

_get_own = unhooked(memory._get_thread_local_allocator)
_set_own = unhooked(memory._set_thread_local_allocator)
_ACCESSORS = "get_allocator set_allocator _get_thread_local_allocator _set_thread_local_allocator"


def hook() -> cuda.Hook:
    """Return the hook on the allocator's accessors, after a trial of the private ones."""
    with cupy.cuda.using_allocator(print):
        confirm(_get_own() is print, "a thread's own allocator is kept elsewhere")
    return cuda.Hook(memory, _ACCESSORS, _without_the_gate)


def _allocate(own: Function | None, size: int) -> Any:
    """Make the wanted GPU current, and then allocate as the thread would have."""
    if local.switch.wanted is not None:
        if not size and (index := cuda.pending_gpu()) is not None:  # No memory needs no context.
            return memory.MemoryPointer(memory.UnownedMemory(0, 0, None, index), 0)
        cuda.settle()
    found = _get_own()
    try:
        _set_own(own)
        return memory.alloc(size)
    finally:
        if local.switch.level:
            _set_own(found)


class _Gate(partial[Any]):
    """`_allocate`, with the thread's own allocator."""


_PLAIN_GATE = _Gate(_allocate, None)


def gate(is_on_another: bool | None) -> None:
    """Put the gate in place, or with None take it away."""
    found = _get_own()
    if type(found) is _Gate:
        if is_on_another is None:
            _set_own(found.args[0])
    elif is_on_another is not None:
        _set_own(_PLAIN_GATE if found is None else _Gate(_allocate, found))
    if is_on_another:
        memos.mark()


def _without_the_gate(original: Function) -> Function:
    """Wrap an accessor of the allocator, so that the user never sees or saves a gate."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        gate(None)
        try:
            return original(*args, **kwargs)
        finally:
            if local.switch.level:
                gate(False)

    return hook
