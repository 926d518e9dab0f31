"""CuPy as a client of the CUDA runtime. It has no current GPU of its own: the driver's is it."""

from __future__ import annotations

import contextlib
import types

import cupy
from cupy.cuda import runtime

from ..._interfaces import Stream, Undo
from ..._undo import entered
from ...runtimes.cuda import client
from .. import private

ROCM = bool(runtime.is_hip)


def current_stream(index: int) -> Stream:
    stream = cupy.cuda.get_current_stream(index)
    return Stream(index, stream.ptr, stream)


class Client(client.Client):
    rocm = ROCM
    name = "cupy"

    def __init__(self) -> None:
        self.used = False
        if private("cupy._core") and not ROCM:
            with contextlib.suppress(ImportError, AttributeError):
                from .hooks import patches

                self.patches = patches()

    def gpu(self) -> int | None:
        return runtime.getDevice() if ROCM else None

    def switchers(self) -> client.Switchers | None:
        def switch(index: int) -> int:
            earlier, self.used = int(runtime.getDevice()), True
            runtime.setDevice(index)
            return earlier

        return (switch, switch) if ROCM else None

    def new_stream(self, index: int) -> Stream:
        stream = cupy.cuda.Stream(non_blocking=True)
        return Stream(index, stream.ptr, stream)

    def parse_stream(self, stream: object, current: int) -> Stream | None:
        if not isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
            return None
        return Stream(current if stream.device_id < 0 else stream.device_id, stream.ptr, stream)

    def current_stream(self, index: int) -> Stream:
        return current_stream(index)

    def use_stream(self, stream: Stream) -> Undo:
        own = stream.owner
        if not self.parse_stream(own, stream.gpu):
            holder = types.SimpleNamespace(__cuda_stream__=lambda: (0, stream.handle))
            own = cupy.cuda.Stream.from_external(holder)
            own.device_id = stream.gpu
        return entered(own)

    def count(self) -> int:
        try:
            return int(runtime.getDeviceCount())
        except runtime.CUDARuntimeError:
            return 0

    def started(self) -> bool:
        return self.used

    def synchronize(self, index: int) -> None:
        cupy.cuda.Device(index).synchronize()
