"""Measuring the GPU memory that CuPy takes."""

from __future__ import annotations

from collections.abc import Callable

import cupy

from ..._base.locations import Location
from ..._base.undo import entered
from .gpu import borrowed_allocators


def meter_memory(where: Location) -> Callable[[], int] | None:
    """CuPy's pool keeps no peak, so a memory hook adds up its allocations.

    No hook hears of any other allocator. One that draws on torch's pool is counted there.
    """
    allocator = cupy.cuda.get_allocator()
    is_a_pool = isinstance(getattr(allocator, "__self__", None), cupy.cuda.MemoryPool)
    if not (is_a_pool or allocator in borrowed_allocators):
        return None
    meter = _Meter(where.index)
    leave = entered(meter)

    def read() -> int:
        leave()
        return meter.peak

    return read


class _Meter(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """Follows what CuPy's pool gives out and takes back on one GPU."""

    def __init__(self, index: int) -> None:
        self.name = f"devctx {id(self)}"  # CuPy takes one hook of each name.
        self.index = index
        self.taken = self.peak = 0

    def malloc_postprocess(self, device_id: int, mem_size: int, **_: object) -> None:
        if device_id == self.index:
            self.taken += mem_size
            self.peak = max(self.peak, self.taken)

    def free_postprocess(self, device_id: int, mem_size: int, **_: object) -> None:
        if device_id == self.index:
            self.taken -= mem_size
