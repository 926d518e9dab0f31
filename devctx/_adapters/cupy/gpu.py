"""CuPy as a CUDA library. It has no current GPU of its own, and follows the driver's."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import cupy
from cupy.cuda import runtime

from ... import cuda
from ..._base.loading import loading, part
from ..._base.locations import ANY, Location, Stream
from ..._base.private import require_private_apis
from ..._base.undo import Step, Undo, entered

ROCM = bool(runtime.is_hip)
#: Those that draw on another library's pool.
borrowed_allocators: list[Callable[[int], Any]] = []


def current_stream(index: int) -> Stream:
    """Return CuPy's current stream on a GPU, which need not be the current one."""
    stream = cupy.cuda.get_current_stream(index)
    return Stream(index, stream.ptr, stream)


class Gpu(cuda.Library):
    """CuPy's hooks, streams and allocator."""

    def lacks(self, kind: str) -> str | None:
        if ROCM:
            return None
        return cuda.cannot_run("cupy", cupy.cuda.driver.get_build_version() // 1000)

    def hooks(self) -> Iterable[cuda.Hook]:
        require_private_apis()
        with loading:
            from . import allocation, hooks, memos

        vars(self).update(_gate=allocation.gate, note_caches=memos.note)
        return hooks.hooks()

    def helpers(self) -> list[str]:
        """From 14.3, CuPy's first FFT imports nvmath. A GPU is in use by then."""
        return ["nvmath"] if "cupy.fft._fft_nvmath" in sys.modules else []

    def hip(self) -> cuda.Hip | None:
        """On ROCm, offer CuPy's runtime in the driver's place."""

        def count() -> int:
            try:
                return int(runtime.getDeviceCount())
            except runtime.CUDARuntimeError:
                return 0

        def synchronize(index: int) -> None:
            cupy.cuda.Device(index).synchronize()

        if not ROCM:
            return None
        return cuda.Hip(count, runtime.getDevice, runtime.setDevice, synchronize, lambda: False)

    def stream(self, where: Location) -> Stream:
        return current_stream(where.index)

    def parse_stream(self, stream: object) -> Stream | None:
        """CuPy gives the device -1 to its default streams, and to those of other libraries."""
        if not isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
            return None
        gpu = (
            stream.device_id if stream.device_id >= 0 else part("_cuda.streams").gpu_of(stream.ptr)
        )
        return Stream(ANY if gpu is None else gpu, stream.ptr, stream)

    def stream_handle(self, gpu: int) -> int:
        return cupy.cuda.get_current_stream(gpu).ptr  # type: ignore[no-any-return]

    def use_stream(self, stream: Stream) -> Undo:
        if isinstance(stream.owner, cupy.cuda.Stream) and stream.owner.device_id >= 0:
            return entered(stream.owner)
        return entered(_external(stream.gpu, stream.handle))

    def use_allocator(self, allocator: cuda.Allocator, *, everywhere: bool) -> Undo:
        return part("_adapters.cupy.borrowing").use(allocator, everywhere)  # type: ignore[no-any-return]

    def _other_allocator(self) -> Step | None:
        return part("_adapters.cupy.borrowing").other_allocator()  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _external(gpu: int, handle: int) -> Any:
    """CuPy's object for another library's stream."""
    own = cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    own.device_id = gpu
    return own
