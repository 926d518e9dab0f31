"""A CuPy allocator over torch's caching allocator."""

from __future__ import annotations

import threading
from typing import Any

import cupy
import torch

from ..._errors import DevctxError
from ..._interfaces import Undo
from ..._undo import entered
from ...runtimes.cuda import deferral


def _malloc(size: int, gpu: int) -> int:
    stream = cupy.cuda.get_current_stream(gpu).ptr
    for last_try in (False, True):
        try:
            return int(torch.cuda.caching_allocator_alloc(size, gpu, stream))
        except RuntimeError as error:
            # torch asks the driver and NVML for the details of its error, and that can fail too.
            full = (
                isinstance(error, torch.OutOfMemoryError) or torch.cuda.mem_get_info(gpu)[0] < size
            )
            if not full:
                raise
            if not last_try:  # arrays from before the block may have been freed since
                cupy.get_default_memory_pool().free_all_blocks()
    raise cupy.cuda.memory.OutOfMemoryError(size, torch.cuda.memory_reserved(gpu))


def _free(pointer: int, gpu: int, delete: Any = torch.cuda.caching_allocator_delete) -> None:
    delete(pointer)


_pool = cupy.cuda.PythonFunctionAllocator(_malloc, _free)


def allocate(size: int) -> Any:
    deferral.settle()
    return _pool.malloc(size)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Undo] = []


_thread = _Thread()
_before_enable: list[Any] = []


def enter() -> None:
    _thread.blocks.append(entered(cupy.cuda.using_allocator(allocate)))


def leave() -> None:
    _thread.blocks.pop()()


def _check_outside_blocks() -> None:
    if _thread.blocks:
        raise DevctxError("call enable() and disable() outside a shared_memory_pool() block.")


def enable() -> None:
    _check_outside_blocks()
    earlier = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(allocate)
    if earlier is not allocate:
        _before_enable[:] = [earlier]


def disable() -> None:
    _check_outside_blocks()
    if _before_enable and cupy.cuda.get_allocator() is allocate:
        cupy.cuda.set_allocator(_before_enable[0])
    _before_enable.clear()
