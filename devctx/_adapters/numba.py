"""Numba's CUDA target. It has no DLPack and no current stream: each array names its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba.cuda
import numpy
from numba.cuda.cudadrv.devicearray import DeviceNDArrayBase

from .. import cuda
from .._base.buffer import Buffer, gpu_buffer
from .._base.framework import Framework
from .._base.hooks import lasting
from .._base.loading import loading
from .._base.locations import Location, Stream, gpu_at
from .._base.private import require_private_apis


class Adapter(Framework, cuda.Library):
    """Numba as a framework and as a CUDA library. Copies are made by the driver."""

    api_version = 1
    name, module = "numba", "numba.cuda"
    kinds = {"cuda": "cuda"}
    _checks_imports = True

    def hooks(self) -> list[cuda.Hook]:
        """Nearly all of Numba's calls begin by asking its runtime for a context."""
        require_private_apis()
        with loading:
            from numba.cuda import current_context, device_array  # `numba` may not have `cuda` yet.
            from numba.cuda.cudadrv import devices

        # Its guards lose a context whether or not a switch is pending.
        lasting.add([cuda.Hook(devices._Runtime, "_activate_context_for", _keeps_the_stack)])
        return [
            cuda.Hook(
                devices._Runtime,
                "ensure_context",
                cuda.uses_gpu,
                reached_by=lambda: device_array(0),
            ),
            cuda.Hook(
                devices._Runtime,
                "get_or_create_context",
                cuda.sets_gpu(_named_gpu),
                reached_by=current_context,
            ),
            cuda.Hook(devices._DeviceList, "current", cuda.uses_gpu),
            *cuda.guard_hooks(devices._DeviceContextManager, "id"),
        ]

    def owns(self, cls: type) -> bool:
        # Mapped and managed arrays are NumPy's too.
        return issubclass(cls, DeviceNDArrayBase) and not issubclass(cls, numpy.ndarray)

    def _address(self, array: Any) -> int:
        return int(array.device_ctypes_pointer.value or 0)

    def locate(self, array: Any) -> Location:
        """The memory's context is only the one that was current, if another library made it."""
        if address := self._address(array):
            return gpu_at(cuda.gpu_of_pointer(address))
        return gpu_at(int(array.gpu_data.context.device.id))

    def native(self, where: Location) -> Any:
        return numba.cuda.gpus[where.index]

    def current(self) -> Location:
        return Location("cuda", cuda.current_gpu())

    def stream_of(self, array: Any, where: Location) -> Stream:
        handle = int(array.stream)
        return Stream(where.index, 0 if handle == 1 else handle, array.stream)

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Describe the array by its attributes. The loan puts it in order with the consumer."""
        gpu = consumer.gpu if consumer else self.locate(array).index
        return gpu_buffer(array, self._address(array), array.shape, array.strides, array.dtype, gpu)

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """The new array names the legacy stream, which is the one that the loan has made wait."""
        buffer.require()
        dtype = numpy.dtype(self._dtype_in(numpy, buffer.dtype))  # It has none of ml_dtypes'.
        layout = {"shape": buffer.shape, "strides": buffer.strides, "data": (buffer.pointer, False)}
        interface = {**layout, "typestr": dtype.str, "version": 3}
        with cuda.on_gpu(where.index):
            return numba.cuda.from_cuda_array_interface(interface, owner=buffer.owner)

    def copy(self, array: Any, where: Location) -> Any:
        """Copy on the legacy stream of the target's GPU, in order with the array's own stream."""
        source = self.export(array, None)
        if not source.c_ordered:  # Numba has no kernel of its own for other layouts.
            return self.upload(self.download(array), where)
        with cuda.on_gpu(where.index):
            target = numba.cuda.device_array(array.shape, array.dtype)
        from_ = self.stream_of(array, self.locate(array))
        cuda.copy(
            self._address(target), Stream(where.index, 0), source.pointer, from_, array.nbytes
        )
        return target

    def upload(self, buffer: Buffer, where: Location) -> Any:
        target = self.start_upload(buffer, where)
        cuda.wait(Stream(where.index, 0))
        return target

    def start_upload(self, buffer: Buffer, where: Location) -> Any:
        """Queue a copy on the legacy stream. Memory that is not pinned is read at once."""
        with cuda.on_gpu(where.index):
            target = numba.cuda.device_array(buffer.shape, self._dtype_in(numpy, buffer.dtype))
        cuda.upload(self._address(target), buffer.compact_on_host(), Stream(where.index, 0))
        return target

    def download(self, array: Any) -> Buffer:
        """Copy after the work on the array's own stream, and wait for that."""
        stream = self.stream_of(array, self.locate(array))
        return cuda.download(self.export(array, stream), stream)


def _keeps_the_stack(original: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    """Numba's first look at a GPU drops the thread's context, unless that GPU's is current."""

    def hook(runtime: Any, index: int) -> Any:
        gpu = runtime.gpus[index]
        if gpu.primary_context is None and cuda.in_block() and cuda.has_context(cuda.current_gpu()):
            with cuda.on_gpu(gpu.id):
                gpu.get_primary_context()
        return original(runtime, index)

    return hook


def _named_gpu(runtime: object, devnum: Any) -> int | None:
    """Return the GPU that ``get_or_create_context`` is asked for, or None for the current one."""
    if devnum is None:
        return None
    return int(devnum)
