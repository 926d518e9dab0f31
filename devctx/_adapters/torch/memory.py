"""torch's caching allocator, as a pool for others and as a measure."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ... import cuda
from ..._base.locations import Location, Stream


def _allocate(size: int, stream: Stream) -> int:
    """Memory from torch's pool. Raises `MemoryError` if the GPU is full."""
    try:
        return int(torch.cuda.caching_allocator_alloc(size, stream.gpu, stream.handle))
    except RuntimeError as error:
        # torch asks the driver and NVML for the details of its error, and that can fail too.
        if (
            isinstance(error, torch.OutOfMemoryError)
            or torch.cuda.mem_get_info(stream.gpu)[0] < size
        ):
            raise MemoryError(size) from error
        raise


ALLOCATOR = cuda.Allocator(
    _allocate, torch.cuda.caching_allocator_delete, torch.cuda.memory_reserved
)


def meter_memory(where: Location) -> Callable[[], int]:
    """Reset torch's peak, unless that would start CUDA or give the GPU a context."""
    if torch.cuda.is_initialized() and cuda.has_context(where.index):
        torch.cuda.reset_peak_memory_stats(where.index)
    before = torch.cuda.memory_allocated(where.index)
    return lambda: int(torch.cuda.max_memory_allocated(where.index) - before)
