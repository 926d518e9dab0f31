"""torch on CUDA: its part in deferral, its streams, and copies that touch no third GPU.

Once torch has started CUDA, it can hold a current GPU that has no context yet, in a variable
of its own. The hooks cover the time before that, and threads with no context current, where
torch's first look-up of a stream would create one on GPU 0.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ..._buffer import Buffer
from ..._interfaces import Stream, Undo
from ..._patches import Patches
from ...runtimes.cuda import client, deferral, driver, lending
from .. import private

MOVES = {torch.Tensor.cuda, torch.Tensor.to, torch.Tensor.pin_memory}

_get = private("torch._C:_cuda_getDevice") or torch.cuda.current_device
_set = private("torch._C:_cuda_setDevice") or torch.cuda.set_device
_exchange = private("torch._C:_cuda_exchangeDevice")
# torch.cuda._maybe_exchange_device is no substitute: it cannot take a deferred GPU back.
_defer = private("torch._C:_accelerator_maybeExchangeDevice")
#: The handle of a GPU's current stream. None until `current_stream` has made asking safe.
raw_stream: Callable[[int], int] | None = None


class Client(client.Client):
    rocm = bool(torch.version.hip)
    name = "torch"

    def __init__(self) -> None:
        if _defer and not self.rocm:
            with contextlib.suppress(AttributeError):
                self.patches = _Patches()

    def started(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def gpu(self) -> int | None:
        return int(_get()) if self.started() or self.rocm else None

    def switchers(self) -> client.Switchers | None:
        return (_exchange or _exchange_publicly, _set) if self.started() or self.rocm else None

    def defer(self, index: int) -> bool:
        if not (_defer and self.started()):
            return False
        _defer(index)
        return True

    def new_stream(self, index: int) -> Stream:
        return _describe(torch.cuda.Stream(index))

    def parse_stream(self, stream: object, current: int) -> Stream | None:
        if not isinstance(stream, torch.Stream) or stream.device.type != "cuda":
            return None
        parts = {key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")}
        return _describe(torch.cuda.Stream(**parts))

    def current_stream(self, index: int) -> Stream:
        return current_stream(index)

    def use_stream(self, stream: Stream) -> Undo:
        undo = functools.partial(torch.cuda.set_stream, torch.cuda.current_stream(stream.gpu))
        if isinstance(stream.owner, torch.cuda.Stream):
            torch.cuda.set_stream(stream.owner)
        elif stream.handle in (0, 1):
            torch.cuda.set_stream(torch.cuda.default_stream(stream.gpu))
        else:
            torch.cuda.set_stream(torch.cuda.ExternalStream(stream.handle, stream.gpu))
        return undo

    def count(self) -> int:
        return int(torch.cuda.device_count())

    def synchronize(self, index: int) -> None:
        torch.cuda.synchronize(index)


def _exchange_publicly(index: int) -> int:
    earlier = int(torch.cuda.current_device())
    torch.cuda.set_device(index)
    return earlier


class _Patches(Patches):
    def __init__(self) -> None:
        cuda = torch.cuda
        asking = "_accelerator_getDeviceIndex _accelerator_getStream _accelerator_synchronizeDevice"
        self.start = cuda._lazy_init
        self.until_started = Patches([(torch, "Stream", self.stream_class)])
        super().__init__(
            [
                (cuda, "_lazy_init", self.start_first),
                (torch._C, asking, self.start_first),
                (torch.Event, "record wait", self.start_first),
                (cuda.Stream, "__new__", _before_new_stream),
                (torch._C, "_cuda_setDevice _accelerator_setDeviceIndex", deferral.switch_first),
                *deferral.guard_hooks(cuda.device, "idx"),
                *deferral.guard_hooks(cuda._DeviceGuard, "idx"),
                *deferral.guard_hooks(torch.accelerator.device_index, "idx"),
            ]
        )

    def install(self) -> None:
        super().install()
        if not torch.cuda.is_initialized():
            self.until_started.install()

    def remove(self) -> None:
        super().remove()
        self.until_started.remove()

    def prepare(self) -> None:
        if deferral.waiting():
            if driver.current() is None:
                deferral.settle()
            self.start()
            deferral.tell()
            self.until_started.remove()

    def start_first(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            self.prepare()
            return original(*args, **kwargs)

        return hook

    def stream_class(self, original: type) -> type:
        """``torch.Stream`` never starts CUDA, and its constructor is C: a look-alike does it."""
        prepare = self.prepare

        class Alike(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                if cls is not stand_in:
                    return super().__call__(*args, **kwargs)
                if "cpu" not in map(str, (*args[:1], kwargs.get("device"))):
                    prepare()
                return original(*args, **kwargs)

            def __subclasscheck__(cls, other: type) -> bool:
                return type.__subclasscheck__(original if cls is stand_in else cls, other)

            def __instancecheck__(cls, other: object) -> bool:
                return issubclass(type(other), cls)

        stand_in = Alike("Stream", (original,), {"__module__": "torch"})
        return stand_in


def _before_new_stream(original: Callable[..., Any]) -> Callable[..., Any]:
    def hook(cls: type, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if device is None and "stream_id" not in kwargs:  # it reads the GPU before torch starts
            deferral.settle()
        return original(cls, device, *args, **kwargs)

    return hook


def before_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Give a call that is about to allocate on a GPU that GPU's context, and no other."""
    if not deferral.waiting():
        return
    device = kwargs.get("device", args[1] if func in MOVES and len(args) > 1 else None)
    pins = func is torch.Tensor.pin_memory or kwargs.get("pin_memory")
    if pins or (device is None and func is torch.Tensor.cuda):
        device = "cuda"
    if isinstance(device, (str, int, torch.device)) and not isinstance(device, bool):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cuda":
            deferral.visit(deferral.current() if device.index is None else device.index)()


def _describe(stream: Any) -> Stream:
    return Stream(stream.device_index, stream.cuda_stream, stream)


def current_stream(index: int) -> Stream:
    global raw_stream
    if raw_stream is not None:
        return _describe(torch.cuda.current_stream(index))
    with deferral.visiting(index):
        stream = _describe(torch.cuda.current_stream(index))
    raw_stream = private("torch._C:_cuda_getCurrentRawStream")
    return stream


def lend(buffer: Buffer, tensor: Any, consumer: Stream) -> Buffer:
    producer = current_stream(consumer.gpu)
    record(tensor, producer.gpu, producer.handle)
    return lending.lend(buffer, producer, consumer)


_streams: dict[tuple[int, int], Any] = {}


def record(tensor: Any, index: int, handle: int) -> None:
    """Tell the allocator of the current stream: it may have the block down for another."""
    if (index, handle) not in _streams:
        stream = torch.cuda.current_stream(index)
        if handle and stream.stream_id == handle:
            return  # not one of torch's own, so it might be destroyed before the tensor is
        _streams[index, handle] = stream
    try:  # noqa: SIM105
        tensor.record_stream(_streams[index, handle])
    except RuntimeError:  # the cudaMallocAsync backend, for memory that is not its own
        pass


def copy(tensor: Any, device: Any) -> Any:
    """``tensor.to(device, copy=True)``, where one end or both are on a GPU."""
    between = tensor.is_cuda and device.type == "cuda" and tensor.device != device
    ordinary = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if between and ordinary and not torch.version.hip:
        return _PeerCopy.apply(tensor, device)
    with deferral.visiting(device.index if device.type == "cuda" else tensor.get_device()):
        return tensor.to(device, copy=True)


class _PeerCopy(torch.autograd.Function):  # type: ignore[misc]
    """torch's own copy between two GPUs can create a context on every GPU in the machine."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, device: Any) -> Any:
        ctx.devices = tensor.device, device
        with deferral.visiting(tensor.get_device()):
            source = tensor.resolve_conj().resolve_neg().contiguous()
        with deferral.visiting(device.index):
            target = torch.empty_like(source, device=device)
        to, from_ = current_stream(device.index), current_stream(source.get_device())
        driver.copy_between(target.data_ptr(), to, source.data_ptr(), from_, source.nbytes)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return _PeerCopy.apply(grad, ctx.devices[0]), None

    @staticmethod
    def jvp(ctx: Any, tangent: Any, _: None) -> Any:
        return _PeerCopy.apply(tangent, ctx.devices[1])
