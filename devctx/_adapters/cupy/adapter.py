"""CuPy: recognising, exporting and importing arrays. Its default device is the current GPU.

Arrays are described by their attributes and built over `cupy.cuda.UnownedMemory`, and not through
DLPack. CuPy's own export needs the array's GPU to be current, and garbles a negative stride.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import cupy
import numpy

from ... import cuda
from ..._base.buffer import PLAIN_DTYPES, Buffer, dtype_name, gpu_buffer, host_buffer
from ..._base.capabilities import Shortcut
from ..._base.errors import ExchangeError
from ..._base.framework import Framework
from ..._base.loading import part
from ..._base.locations import Location, Stream, gpu_at
from ..numpy import dtypes
from .gpu import ROCM, Gpu, current_stream

if TYPE_CHECKING:
    from ..._base.sparse import SparseFormats


class Adapter(Gpu, Framework):
    """CuPy as a framework. `Gpu` has its side as a CUDA library."""

    api_version = 1
    name = module = "cupy"
    kinds = {"cuda": "cuda"}
    _checks_imports = True

    def owns(self, cls: type) -> bool:
        return issubclass(cls, cupy.ndarray)

    def locate(self, array: Any) -> Location:
        return gpu_at(array.data.device_id)

    def is_sparse(self, x: object) -> bool:
        """cupyx is slow to import, and no matrix can exist until somebody has imported it."""
        if type(x) is cupy.ndarray or "cupyx.scipy.sparse" not in sys.modules:
            return False
        return bool(sys.modules["cupyx.scipy.sparse"].issparse(x))

    def sparse(self) -> SparseFormats:
        return part("_adapters.cupy.sparse").Cupyx()  # type: ignore[no-any-return]

    def _view_key(self, array: Any) -> Hashable:
        return array.data.ptr, array.data.device_id, array.shape, array.strides, array.dtype

    def native(self, where: Location) -> Any:
        return cupy.cuda.Device(where.index)

    def parse(self, device: object) -> Location | None:
        if not isinstance(device, cupy.cuda.Device):
            return None
        return Location("cuda", device.id)

    def current(self) -> Location:
        return Location("cuda", cuda.current_gpu())

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """The buffer is not put in order with the consumer here. The loan does that."""
        if ROCM:
            buffer = super().export(array, consumer)
            buffer.readonly = False
            return buffer
        data = array.data
        return gpu_buffer(array, data.ptr, array.shape, array.strides, array.dtype, data.device_id)

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """CuPy takes negative strides, so its memory object has to begin at the lowest address."""
        dtype = dtypes.named(buffer.dtype, self.name)
        buffer.require(forward=False)
        if not (span := buffer.span):
            return _allocate(buffer.shape, dtype, where.index)
        memory = cupy.cuda.UnownedMemory(span.start, len(span), buffer.owner, where.index)
        start = cupy.cuda.MemoryPointer(memory, buffer.pointer - span.start)
        return cupy.ndarray(buffer.shape, dtype, start, buffer.strides)

    def copy(self, array: Any, where: Location) -> Any:
        """Contiguous memory is copied by the driver, so that no third GPU is touched."""
        origin = array.data.device_id
        if ROCM or (origin == where.index and not array.flags.c_contiguous):
            return self._inherit(_copy_by_kernel(array, "K", where.index), array)
        source = array if array.flags.c_contiguous else self._normalize(array)
        target = _allocate(array.shape, array.dtype, where.index)
        to, from_ = current_stream(where.index), current_stream(origin)
        cuda.copy(target.data.ptr, to, source.data.ptr, from_, source.nbytes)
        return self._inherit(target, array)

    def _inherit(self, cast: Any, array: Any) -> Any:
        """Give a copy or a cast the subclass of its source, and that one's attributes."""
        if type(cast) is type(array):
            return cast
        result = cast.view(type=type(array))
        result.__array_finalize__(array)
        return result

    def _normalize(self, array: Any) -> Any:
        """Copy by a kernel only if the layout needs one."""
        if array.flags.c_contiguous:
            return self.copy(array, self.locate(array))
        return _copy_by_kernel(array, "C", array.data.device_id)

    def _protect(self, array: Any) -> Any:
        if self.is_sparse(array):
            raise ExchangeError("a bridge to cupy takes a sparse matrix only with readonly=True.")
        return super()._protect(array)

    def upload(self, buffer: Buffer, where: Location, *, waits: bool = True) -> Any:
        dtype = dtypes.named(buffer.dtype, self.name)
        return _view(_upload(buffer.raw(), where.index, waits), dtype)

    start_upload = functools.partialmethod(upload, waits=False)

    def can_cast(self, old: str, new: str, where: Location) -> bool:
        return old in PLAIN_DTYPES and new in PLAIN_DTYPES

    def cast_array(self, array: Any, dtype: str) -> Any:
        return self._inherit(array.astype(dtype), array)

    def copier(self, form: str, origin: Location, where: Location) -> Shortcut | None:
        if form != "numpy":
            return None
        return lambda x: _upload(x, where.index) if _is_plain(x, numpy.ndarray) else None

    def _downloader(self) -> Shortcut:
        return lambda x: x.get(None, "A") if _is_plain(x, cupy.ndarray) else None

    def download(self, array: Any) -> Buffer:
        """Copy the bits, in Fortran order if the array is in that, and else in C order."""
        self.export(array, None)  # This refuses a dtype that cannot be handed over.
        with cuda.on_gpu(array.data.device_id):
            buffer = host_buffer(_bits(array).get(order="A"))
        buffer.dtype = dtype_name(array.dtype)
        return buffer

    def meter_memory(self, where: Location) -> Callable[[], int] | None:
        return part("_adapters.cupy.memory").meter_memory(where)  # type: ignore[no-any-return]

    def empty_cache(self) -> None:
        """The pool frees only the current GPU's blocks, so each GPU in use is visited."""
        in_use: Any = getattr(cupy.cuda.get_allocator(), "__self__", None)
        pools = in_use, cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
        for index in cuda.gpus_in_use():
            with cuda.on_gpu(index):
                cupy.fft.config.get_plan_cache().clear()
                for pool in pools:
                    if hasattr(pool, "free_all_blocks"):
                        pool.free_all_blocks()


def _is_plain(array: Any, cls: type[Any]) -> bool:
    """Whether it is of no subclass, and has one of NumPy's own dtypes."""
    return type(array) is cls and array.dtype in dtypes.PLAIN


def _upload(host: Any, index: int, waits: bool = True) -> Any:
    """Copy a NumPy array on CuPy's current stream. Pinned memory is read only later."""
    with nullcontext() if cupy.cuda.runtime.getDevice() == index else cuda.on_gpu(index):
        target, stream = cupy.ndarray(host.shape, host.dtype), cupy.cuda.get_current_stream(index)
        target.set(host, stream)
        if waits:
            stream.synchronize()
    return target


def _copy_by_kernel(array: Any, order: str, index: int) -> Any:
    with cuda.on_gpu(index):
        return _view(_bits(array).copy(order), array.dtype)


def _bits(array: Any) -> Any:
    """CuPy can hold ml_dtypes' types but has few kernels for them, so they are copied as bits."""
    return _view(array, f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array


def _view(array: Any, dtype: Any) -> Any:
    """Return the same memory as another dtype of the same width, whatever its strides are."""
    return cupy.ndarray(array.shape, dtype, array.data, array.strides)


def _allocate(shape: tuple[int, ...], dtype: Any, index: int) -> Any:
    """Return a new array on any GPU. Without memory, CuPy's constructor would refuse a float8."""
    with cuda.on_gpu(index):
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize))
