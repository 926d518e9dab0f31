"""Catching CuPy's allocations, which are made deep inside compiled code.

While a switch is pending, an allocator stands in front of the thread's own for one allocation. It
is armed only as an array is being made, since a view allocates nothing and must not switch. It
steps aside for anything that reads or sets the allocator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import memory

from ... import cuda
from ..._base.private import confirm
from ..._cuda import services

Function = Callable[..., Any]

_get_local, _set_local = memory._get_thread_local_allocator, memory._set_thread_local_allocator
_allocate = memory.alloc


def hooks() -> list[cuda.Hook]:
    """Return the hooks, after a trial of the private accessors of a thread's own allocator."""
    with cupy.cuda.using_allocator(_allocate):
        confirm(_get_local() is _allocate, "a thread's own allocator is kept elsewhere")
    accessors = (
        "get_allocator set_allocator _get_thread_local_allocator _set_thread_local_allocator"
    )
    return [
        cuda.Hook(cupy.ndarray, "__new__", _arm_first, reached_by=lambda: cupy.empty(0)),
        cuda.Hook(memory, "alloc", lambda original: lambda size: _on_the_right_gpu(size)),
        cuda.Hook(memory, accessors, _disarm_first),
    ]


def _on_the_right_gpu(size: int) -> Any:
    """Carry out the pending switch, and then allocate with the thread's own allocator."""
    _disarm()
    if not size and (index := cuda.pending_gpu()) is not None:  # No memory needs no context.
        return memory.MemoryPointer(memory.UnownedMemory(0, 0, None, index), 0)
    cuda.settle()
    return _allocate(size)


class _Armed:
    """The allocator that stands in front of the thread's own, and remembers that one."""

    def __init__(self) -> None:
        self.earlier = _get_local()

    __call__ = staticmethod(_on_the_right_gpu)


def _disarm() -> None:
    """Put the thread's own allocator back."""
    if isinstance(armed := _get_local(), _Armed):
        _set_local(armed.earlier)


def _arm_first(original: Function) -> Function:
    """For ``ndarray.__new__``: have the allocation that follows carry out the switch."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        if services.is_watched() and type(_get_local()) is not _Armed:
            services.when_settled(_disarm)
            _set_local(_Armed())
        return original(*args, **kwargs)

    return hook


def _disarm_first(original: Function) -> Function:
    """Wrap an accessor of the allocator, so that the user never sees or saves `_Armed`."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        _disarm()
        return original(*args, **kwargs)

    return hook
