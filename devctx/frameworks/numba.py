"""Numba's CUDA target. It has no DLPack and no current stream: each array names its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba.cuda
import numpy
from numba.cuda.cudadrv.devicearray import DeviceNDArrayBase

from .. import cuda
from ..plugin import Buffer, Framework, Hooks, Location, Stream, dtype_name, require_private_apis


class Adapter(Framework, cuda.Library):
    api_version = 1
    name, module = "numba", "numba.cuda"
    kinds = {"cuda": "cuda"}
    checks_imports = True

    def hooks(self) -> list[cuda.Hook]:
        require_private_apis()
        from numba.cuda import current_context, device_array  # `numba` may not have `cuda` yet.
        from numba.cuda.cudadrv import devices

        lasting = Hooks()  # Its guards lose a context whether or not a switch is pending.
        lasting.add([cuda.Hook(devices._Runtime, "_activate_context_for", _keeps_the_stack)])
        lasting.hold(self)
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

    def locate(self, array: Any) -> Location:
        address = array.__cuda_array_interface__["data"][0]
        index = cuda.gpu_of_pointer(address) if address else array.gpu_data.context.device.id
        return Location("cuda", int(index))

    def native(self, where: Location) -> Any:
        return numba.cuda.gpus[where.index]

    def current(self) -> Location:
        return Location("cuda", cuda.current_gpu())

    def stream_of(self, array: Any, where: Location) -> Stream:
        handle = array.__cuda_array_interface__["stream"] or 0
        return Stream(where.index, 0 if handle == 1 else handle, array.stream)

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        if not array.dtype.isnative:
            raise self.lack_of(array.dtype.str)
        address, device = array.__cuda_array_interface__["data"][0], (2, self.locate(array).index)
        dtype = dtype_name(array.dtype)
        return Buffer(address, array.shape, array.strides, dtype, owner=array, device=device)

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        buffer.require()
        layout = {"shape": buffer.shape, "strides": buffer.strides, "data": (buffer.pointer, False)}
        interface = {**layout, "typestr": self._dtype(buffer).str, "version": 3}
        with cuda.on_gpu(where.index):
            return numba.cuda.from_cuda_array_interface(interface, owner=buffer.owner)

    def copy(self, array: Any, where: Location) -> Any:
        source = self.export(array, None)
        if not source.c_ordered:  # Numba has no kernel of its own for other layouts.
            return self.upload(self.download(array), where)
        with cuda.on_gpu(where.index):
            target = numba.cuda.device_array(array.shape, array.dtype)
        from_, address = (
            self.stream_of(array, self.locate(array)),
            self.export(target, None).pointer,
        )
        cuda.copy(address, Stream(where.index, 0), source.pointer, from_, array.nbytes)
        return target

    def upload(self, buffer: Buffer, where: Location) -> Any:
        with cuda.on_gpu(where.index):
            return numba.cuda.to_device(buffer.copy_on_host().raw().view(self._dtype(buffer)))

    def start_upload(self, buffer: Buffer, where: Location) -> Any:
        if not buffer.c_ordered:
            return None
        target = numba.cuda.device_array(buffer.shape, self._dtype(buffer))
        cuda.upload(self.export(target, None).pointer, buffer, Stream(where.index, 0))
        return target

    def download(self, array: Any) -> Buffer:
        return cuda.download(self.export(array, None), self.stream_of(array, self.locate(array)))

    def _dtype(self, buffer: Buffer) -> Any:
        if not hasattr(numpy, buffer.dtype):
            raise self.lack_of(buffer.dtype)
        return numpy.dtype(buffer.dtype)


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
    return None if devnum is None else int(devnum)
