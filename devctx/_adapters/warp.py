"""Warp. It has a default device of its own, and makes that one's context current for each call."""

from __future__ import annotations

import sys
import threading
from functools import partial
from typing import Any

import warp

from .._base import cuda_library
from .._base.buffer import Buffer
from .._base.framework import Framework
from .._base.locations import CPU, Location, Stream
from .._base.private import confirm, private_api
from .._base.undo import Step, Undo, entered


class Adapter(Framework, cuda_library.Library):
    """Warp as a framework, and as a CUDA library that does not follow the current GPU."""

    api_version = 1
    name = module = "warp"
    kinds = {"cpu": "cpu", "cuda": "cuda"}
    follows, leaves_context = (), True
    has_0d = False

    def has_started(self) -> bool:
        context = _context()
        return context is None or context.runtime is not None

    def lacks(self, kind: str) -> str | None:
        return "warp has no CUDA on macOS" if (kind, sys.platform) == ("cuda", "darwin") else None

    def owns(self, cls: type) -> bool:
        return issubclass(cls, warp.array)

    def locate(self, array: Any) -> Location:
        return self.parse(array.device) or CPU

    def native(self, where: Location) -> Any:
        return warp.get_device(_name(where))

    def parse(self, device: Any) -> Location | None:
        if not isinstance(device, warp.Device):
            return None
        if not device.is_cuda:
            return CPU
        return Location("cuda", device.ordinal)

    def guard(self, where: Location) -> Step:
        """Warp's own guard would start it, and is not private to a thread. It is the fallback."""
        if _context() is None:
            return lambda: entered(warp.ScopedDevice(_name(where)))
        return partial(_default.enter, _name(where))

    def current(self) -> Location | None:
        if not self.has_started():
            return None
        return self.parse(warp.get_device())

    def stream(self, where: Location) -> Stream | None:
        if where.kind != "cuda":
            return None
        if not self.has_started():
            was_quiet, warp.config.quiet = warp.config.quiet, True  # Its greeting uses every GPU.
            warp.init()
            warp.config.quiet = was_quiet
        stream = self.native(where).stream
        return Stream(where.index, stream.cuda_stream or 0, stream)

    def stream_handle(self, gpu: int) -> int:
        return super().stream_handle(gpu) if self.has_started() else 0

    def use_stream(self, stream: Stream) -> Undo:
        """devctx puts the streams in order itself."""
        device = self.native(Location("cuda", stream.gpu))
        undo = partial(device.set_stream, device.stream, sync=False)
        device.set_stream(warp.Stream(device, cuda_stream=stream.handle or None), sync=False)
        return undo

    def requires_grad(self, array: Any) -> bool:
        return bool(array.requires_grad)

    def detach(self, array: Any) -> Any:
        """Warp has no such method, but an array that has gone through DLPack has no gradient."""
        if not array.requires_grad:
            return array
        return warp.from_dlpack(warp.to_dlpack(array), array.dtype)

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """On a GPU the loan puts the streams in order, so Warp is told not to."""
        buffer = Buffer.from_dlpack(array, stream=None if array.device.is_cpu else -1)
        buffer.readonly = False
        return buffer

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        dtype = self._dtype_in(warp, buffer.dtype)
        buffer.require()
        device = self.native(where)  # This starts Warp, as `from_dlpack` does not.
        if not buffer.size:
            return warp.empty(buffer.shape, dtype, device=device)
        return warp.from_dlpack(buffer.capsule(), dtype)

    def copy(self, array: Any, where: Location) -> Any:
        result = warp.clone(array, device=_name(where))
        if array.device.is_cpu != result.device.is_cpu:  # With pinned memory, it would not wait.
            warp.synchronize_stream(result.device if array.device.is_cpu else array.device)
        return result


def _name(where: Location) -> str:
    if where.kind != "cuda":
        return "cpu"
    return f"cuda:{where.index}"


class _DefaultDevice(threading.local):
    """Takes the place of the attribute in Warp's runtime, which is one for all threads."""

    #: The device of this thread's innermost block, by its name until Warp needs it.
    device: Any = None

    def enter(self, name: str) -> Undo:
        """Set this thread's device by its name, which needs no runtime."""
        undo = partial(setattr, self, "device", self.device)
        self.device = name
        return undo

    def __get__(self, runtime: Any, owner: object = None) -> Any:
        """Give Warp the block's device, or outside every block its own setting."""
        if runtime is None:
            return self
        if self.device is None:
            return vars(runtime)["default_device"]
        return runtime.get_device(self.device)

    def __set__(self, runtime: Any, device: Any) -> None:
        """Inside a block, Warp's own setter lasts until that ends, as the other frameworks' do."""
        if self.device is None or "default_device" not in vars(runtime):
            vars(runtime)["default_device"] = device
        else:
            self.device = device


_default = _DefaultDevice()


@private_api(
    "Warp's default device",
    fallback="a block starts Warp and the CUDA driver, and sets Warp's device for all threads",
)
def _context() -> Any:
    """Return Warp's module with the runtime, after putting `_default` in the attribute's place."""
    from warp._src import context

    runtime = object.__new__(context.Runtime)
    vars(runtime)["default_device"] = stand_in = object()
    confirm(runtime.get_device() is stand_in, "Warp keeps it elsewhere")
    confirm(hasattr(context, "runtime"), "Warp keeps its runtime elsewhere")
    context.Runtime.default_device = _default
    return context
