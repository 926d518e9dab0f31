"""CuPy: recognising, exporting and importing arrays. Its default device is the current GPU.

Arrays are described by their attributes and built over `cupy.cuda.UnownedMemory`, and not through
DLPack. CuPy's own export needs the array's GPU to be current, and garbles a negative stride.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import cupy
import numpy

from ... import cuda
from ..._base.buffer import DTYPES, PLAIN_DTYPES, Buffer, dtype_name, host_buffer
from ..._base.capabilities import Shortcut
from ..._base.errors import ExchangeError
from ..._base.framework import Framework
from ..._base.locations import CPU, Location, Stream
from ..._base.undo import entered
from ..numpy import dtypes
from .gpu import ROCM, Gpu, borrowed_allocators, current_stream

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
        return _gpu_at(array.data.device_id)

    def is_sparse(self, x: object) -> bool:
        """cupyx is slow to import, and no matrix can exist until somebody has imported it."""
        if type(x) is cupy.ndarray or "cupyx.scipy.sparse" not in sys.modules:
            return False
        return bool(sys.modules["cupyx.scipy.sparse"].issparse(x))

    def sparse(self) -> SparseFormats:
        from .sparse import Cupyx

        return Cupyx()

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
        buffer = Buffer(
            data.ptr,
            array.shape,
            array.strides,
            dtype_name(array.dtype),
            owner=array,
            device=(2, data.device_id),
        )
        if not array.dtype.isnative:
            raise self.lack_of(array.dtype.str)
        return buffer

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
        return self._inherit(self._copy(array, where), array)

    def _inherit(self, cast: Any, array: Any) -> Any:
        """Give a copy or a cast the subclass of its source, and that one's attributes."""
        if type(cast) is type(array):
            return cast
        result = cast.view(type=type(array))
        result.__array_finalize__(array)
        return result

    def _copy(self, array: Any, where: Location) -> Any:
        """Contiguous memory is copied by the driver, so that no third GPU is touched."""
        origin = array.data.device_id
        if ROCM or (origin == where.index and not array.flags.c_contiguous):
            with cuda.on_gpu(where.index):
                return _retyped(_bits(array).copy(order="K"), array)
        source = array if array.flags.c_contiguous else self._normalize(array)
        target = _allocate(array.shape, array.dtype, where.index)
        to, from_ = current_stream(where.index), current_stream(origin)
        cuda.copy(target.data.ptr, to, source.data.ptr, from_, source.nbytes)
        return target

    def _normalize(self, array: Any) -> Any:
        """Copy by a kernel only if the layout needs one."""
        if array.flags.c_contiguous:
            return self.copy(array, self.locate(array))
        with cuda.on_gpu(array.data.device_id):
            return _retyped(_bits(array).copy(order="C"), array)

    def _protect(self, array: Any) -> Any:
        if self.is_sparse(array):
            raise ExchangeError("a bridge to cupy takes a sparse matrix only with readonly=True.")
        return super()._protect(array)

    def _differ(self, first: Any, second: Any) -> bool:
        """A small array takes less time to download than a kernel takes to compile."""
        if first.nbytes <= _SMALL and first.flags.c_contiguous and second.flags.c_contiguous:
            return super()._differ(first, second)
        first = first.reshape(second.shape)  # Its shape may have been set in place.
        pairs = [(first, second)]
        if first.dtype.kind == "c":  # There is no integer as wide as a complex128.
            pairs = [(first.real, second.real), (first.imag, second.imag)]
        with cuda.on_gpu(first.data.device_id):
            flag = cupy.zeros(1, bool)
            for pair in pairs:
                _flag_differences()(*[_view(x, f"u{x.itemsize}") for x in pair], flag)
            return bool(flag.get()[0])

    def upload(self, buffer: Buffer, where: Location) -> Any:
        target = self.start_upload(buffer, where)
        cuda.wait(current_stream(where.index))  # From pinned memory, the copy would read it later.
        return target

    def start_upload(self, buffer: Buffer, where: Location) -> Any:
        """Queue the copy on CuPy's current stream, and do not wait for it."""
        target = _allocate(buffer.shape, dtypes.named(buffer.dtype, self.name), where.index)
        cuda.upload(target.data.ptr, buffer.compact_on_host(), current_stream(where.index))
        return target

    def can_cast(self, old: str, new: str, where: Location) -> bool:
        return old in PLAIN_DTYPES and new in PLAIN_DTYPES

    def cast_array(self, array: Any, dtype: str) -> Any:
        return self._inherit(array.astype(dtype), array)

    def copier(self, form: str, origin: Location, where: Location) -> Shortcut | None:
        if origin == CPU and form == "numpy":
            return functools.partial(_plain_upload, where.index)
        return None

    def _downloader(self) -> Shortcut:
        return _plain_download

    def download(self, array: Any) -> Buffer:
        """Copy the bits, in Fortran order if the array is in that, and else in C order."""
        self.export(array, None)  # This refuses a dtype that cannot be handed over.
        with cuda.on_gpu(array.data.device_id):
            host = _bits(array).get(order="A")
        return host_buffer(host).retyped(dtype_name(array.dtype))

    def meter_memory(self, where: Location) -> Callable[[], int] | None:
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


_gpu_at = functools.cache(functools.partial(Location, "cuda"))
#: In bytes.
_SMALL = 1 << 16


@functools.cache
def _flag_differences() -> Any:
    """Return the kernel that sets a flag where two arrays differ. Only a bridge needs it."""
    return cupy.ElementwiseKernel(
        "T a, T b", "raw bool flag", "if (a != b) flag[0] = true", "devctx_flag_differences"
    )


def _plain_upload(index: int, array: Any) -> Any:
    """The shortcut for a contiguous NumPy array of one of NumPy's own dtypes."""
    if (
        type(array) is not numpy.ndarray
        or array.dtype not in dtypes.PLAIN
        or not array.flags.c_contiguous
    ):
        return None
    with cuda.on_gpu(index):
        target, stream = cupy.ndarray(array.shape, array.dtype), cupy.cuda.get_current_stream(index)
        target.set(array, stream)
        stream.synchronize()  # From pinned memory, the copy would read it later.
    return target


def _plain_download(array: Any) -> Any:
    """The shortcut for an array of one of NumPy's own dtypes, which is not empty."""
    plain = type(array) is cupy.ndarray and array.dtype in dtypes.PLAIN and array.size
    if not plain:
        return None
    return array.get(None, "A")


def _bits(array: Any) -> Any:
    """CuPy can hold ml_dtypes' types but has few kernels for them, so they are copied as bits."""
    exotic = array.dtype.name in DTYPES and array.dtype.isbuiltin != 1
    if not exotic:
        return array
    return _view(array, f"u{array.itemsize}")


def _retyped(bits: Any, like: Any) -> Any:
    """Undo `_bits` for a copy of what that gave."""
    if bits.dtype == like.dtype:
        return bits
    return _view(bits, like.dtype)


def _view(array: Any, dtype: Any) -> Any:
    """Return the same memory as another dtype of the same width, whatever its strides are."""
    return cupy.ndarray(array.shape, dtype, array.data, array.strides)


def _allocate(shape: tuple[int, ...], dtype: Any, index: int) -> Any:
    """Return a new array on a GPU, which need not be the current one."""
    with cuda.on_gpu(index):
        return cupy.ndarray(shape, dtype, cupy.cuda.alloc(math.prod(shape) * dtype.itemsize))
