"""torch as a CUDA library: its own current GPU, its streams and its allocator."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ... import cuda
from ..._base.loading import loading, part
from ..._base.locations import Location, Stream
from ..._base.patches import unhooked
from ..._base.private import confirm, private_api, require_private_apis
from ..._base.settings import Entry, Values
from ..._base.undo import Undo, together
from ..._cuda.driver import live
from . import backward, default_device

ROCM = bool(torch.version.hip)


class Gpu(cuda.Library):
    """torch's hooks, its own current GPU, its streams and its allocator."""

    name = module = "torch"

    def lacks(self, kind: str) -> str | None:
        """A CUDA build is judged by its toolkit's version, so that the driver need not start."""
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} is a CPU-only build"
        return cuda.cannot_run("torch", int((torch.version.cuda or "0").split(".")[0]))

    def hooks(self) -> Iterable[cuda.Hook]:
        """Raise if a deferred switch would not be safe, so that blocks then switch at once."""
        require_private_apis()
        confirm(default_device.private_stack(), "its stack of function modes cannot be used")
        confirm(_accessors(), "its accessors of the current GPU cannot be used")
        if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            raise RuntimeError("it allocates on whichever GPU is current when it does not cache")
        with loading:
            from .hooks import hooks

        return hooks()

    def own_gpu(self, *, start: bool) -> cuda.OwnGpu | None:
        """Start torch's CUDA if asked to. With a context current, that creates no other."""
        if not (start or torch.cuda.is_initialized()):
            return None
        torch.cuda.init()
        # Its first call goes back into Python, and must not do so under a pending switch.
        # The witness is not torch.cuda.current_device, for which users' tests often have a mock.
        if (own := _accessors()) and own.get() != torch.accelerator.current_device_index():
            _accessors.give_up("they disagree with torch.accelerator")
        return _accessors() or _PUBLIC_ACCESSORS

    def hip(self) -> cuda.Hip | None:
        own = torch.cuda
        if not ROCM:
            return None
        return cuda.Hip(
            own.device_count,
            own.current_device,
            own.set_device,
            own.synchronize,
            own.is_initialized,
        )

    def stream(self, where: Location) -> Stream:
        return streams.current(where.index)

    def stream_of(self, array: Any, where: Location) -> Stream:
        """Return torch's current stream, and tell its allocator that the tensor is in use there."""
        stream = streams.current(where.index)
        streams.record(array, stream.gpu, stream.handle)
        return stream

    def parse_stream(self, stream: object) -> Stream | None:
        """A generic ``torch.Stream`` has no handle, so it is made a ``torch.cuda.Stream`` first."""
        if not isinstance(stream, torch.Stream) or stream.device.type != "cuda":
            return None
        parts = {key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")}
        return _describe(torch.cuda.Stream(**parts))

    def stream_handle(self, gpu: int) -> int:
        return streams.raw(gpu)

    def _entry(self, gpu: int, values: Values) -> Entry:
        directly = None
        if default_device.private_stack():
            directly = part("_adapters.torch.direct_entry").for_values(values, streams)
        return Entry(directly, lambda: gpu in live and streams.raw(gpu))

    def use_stream(self, stream: Stream) -> Undo:
        earlier = streams.current(stream.gpu)
        streams.choose(stream)
        return together([functools.partial(streams.choose, earlier), backward.without_threads()])

    def _own_stream(self, stream: Stream) -> Any:
        return streams.own(stream)

    def use_allocator(self, allocator: cuda.Allocator, *, everywhere: bool) -> Undo | None:
        """The pool is torch's own, but its threads would not share it."""
        return None if everywhere else backward.without_threads()

    def allocator(self) -> cuda.Allocator:
        return part("_adapters.torch.memory").ALLOCATOR  # type: ignore[no-any-return]


@private_api(
    "torch's accessors of the current GPU", fallback="a GPU block cannot wait for its first use"
)
def _accessors() -> cuda.OwnGpu:
    """Calling them needs the driver, so what they do is checked as torch starts and defers."""
    get, set_ = unhooked(torch._C._cuda_getDevice), unhooked(torch._C._cuda_setDevice)
    # torch.cuda._maybe_exchange_device is no substitute: it cannot take a deferred GPU back.
    exchange = unhooked(torch._C._accelerator_maybeExchangeDevice)
    # Releases that lack this have no way to turn caching off once the process has started.
    is_caching = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)
    confirmed: set[int] = set()

    def defer(index: int) -> bool:
        if not is_caching() or _accessors.failure:  # Only that allocator looks at the GPU.
            return False
        try:
            exchange(index)
            if index not in confirmed:
                confirm(get() == index, "torch does not keep a GPU that has no context")
                confirmed.add(index)
        except (RuntimeError, TypeError) as error:
            _accessors.give_up(str(error))
            return False
        return True

    return cuda.OwnGpu(get, set_, defer)


_PUBLIC_ACCESSORS = cuda.OwnGpu(torch.cuda.current_device, torch.cuda.set_device, lambda _: False)


@private_api("torch's raw handle of a stream", fallback="hand-overs on a GPU are slower")
def _raw_streams() -> Any:
    """Return the function that gives the handle of a GPU's current stream.

    It is tried on the current GPU, which has a context.
    """
    raw, stream = torch._C._cuda_getCurrentRawStream, torch.cuda.current_stream()
    index, per_thread = stream.device_index, 2  # CUDA's fixed handle for a thread's own stream.
    try:
        torch.cuda.set_stream(torch.cuda.ExternalStream(per_thread, index))
        found = raw(index)
    finally:
        torch.cuda.set_stream(stream)
    confirm((found, raw(index)) == (per_thread, stream.cuda_stream), "it is not the current one")
    return unhooked(raw)  # It is told its GPU, and so needs no hook.


def _describe(stream: Any) -> Stream:
    return Stream(stream.device_index, stream.cuda_stream, stream)


class _Streams:
    """torch's current streams, and its objects for other libraries' streams."""

    def __init__(self) -> None:
        #: Gives the handle of the current stream of a GPU that has a context.
        self.raw: Callable[[int], int] = self._first_look
        #: By GPU and handle. torch takes a long time to make its object for a stream.
        self._known: dict[tuple[int, int], Stream] = {}

    def _first_look(self, index: int) -> int:
        """torch's very first look-up of a stream needs a context to be current."""
        with cuda.on_gpu(index):
            stream = torch.cuda.current_stream(index)
            # This backend warns, once, of a tensor that is recorded on its own stream. Nothing
            # tells devctx which stream that is, so the warning is used up here.
            if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
                with warnings.catch_warnings(record=True):
                    warnings.simplefilter("always")
                    torch.empty(1, device=index).record_stream(stream)
            self.raw = _raw_streams() or (lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
            return self._note(stream).handle

    def _note(self, own: Any) -> Stream:
        """A stream that is neither torch's own nor devctx's might be destroyed at any time."""
        stream = _describe(own)
        is_external = stream.handle and own.stream_id == stream.handle
        if not is_external or stream.handle in part("_cuda.streams").permanent:
            self._known[stream[:2]] = stream
        return stream

    def current(self, index: int) -> Stream:
        """Return torch's current stream on a GPU, looked up by its handle if it is known."""
        known = self._known.get((index, self.raw(index)))
        return known or self._note(torch.cuda.current_stream(index))

    def own(self, stream: Stream) -> Any:
        """torch's object for any library's stream."""
        if isinstance(stream.owner, torch.cuda.Stream):
            return stream.owner
        if stream.handle in (0, 1):
            return torch.cuda.default_stream(stream.gpu)
        known = self._known.get(stream[:2])
        return (known or self._note(torch.cuda.ExternalStream(stream.handle, stream.gpu))).owner

    def choose(self, stream: Stream) -> None:
        """Make any library's stream the current one."""
        if self.raw(stream.gpu) != stream.handle:
            torch.cuda.set_stream(self.own(stream))

    def record(self, tensor: Any, index: int, handle: int) -> None:
        """Tell the allocator of the current stream: it may have the block down for another."""
        if (index, handle) not in self._known:
            self.current(index)
        try:
            tensor.record_stream(self._known[index, handle].owner)
        except KeyError:  # The stream may not outlive the tensor.
            pass
        except RuntimeError:  # The cudaMallocAsync backend refuses memory that is not its own.
            pass


streams = _Streams()
