"""CuPy drawing on another library's pool."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import cupy

from ... import cuda
from ..._base.locations import Stream
from ..._base.undo import Step, Undo, entered
from ..._cuda import streams
from .gpu import borrowed_allocators, current_stream


def use(allocator: cuda.Allocator, everywhere: bool) -> Undo:
    """CuPy has an allocator for each thread, which overrules the one for the process."""
    allocate = _adapt(allocator)
    if not everywhere:
        return entered(cupy.cuda.using_allocator(allocate))
    earlier = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(allocate)

    def undo() -> None:
        if cupy.cuda.get_allocator() is allocate:  # If the user has set another, that stays.
            cupy.cuda.set_allocator(earlier)

    return undo


def other_allocator() -> Step | None:
    if (found := cupy.cuda.get_allocator()) in borrowed_allocators:
        return None
    return lambda: entered(cupy.cuda.using_allocator(found))


@functools.cache
def _adapt(allocator: cuda.Allocator) -> Callable[[int], Any]:
    """Another library's pool as an allocator of CuPy's."""

    def malloc(size: int, gpu: int) -> int:
        stream = current_stream(gpu)
        for last_try in (False, True):
            try:
                address = allocator.allocate(size, stream)
                # The lender takes all threads' default streams for one, since they have one handle.
                if stream.handle == streams.PER_THREAD and not streams.is_captured(stream.handle):
                    streams.order(Stream(gpu, 0), stream)
                return address
            except MemoryError:
                if not last_try:  # Arrays from before the block may have been freed since.
                    cupy.get_default_memory_pool().free_all_blocks()
        raise cupy.cuda.memory.OutOfMemoryError(size, allocator.reserved(gpu))

    def free(address: int, gpu: int, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # The lender may be gone by then.
            allocator.free(address)

    pool = cupy.cuda.PythonFunctionAllocator(malloc, free)

    def allocate(size: int) -> Any:
        cuda.settle()
        return pool.malloc(size)

    borrowed_allocators.append(allocate)
    return allocate
