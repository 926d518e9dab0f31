"""What frameworks can share on a device besides arrays: a stream, a pool, and a wait.

A stream's or a pool's block is on the thread's stack, as a device's is. So it is suspended with its
task or generator, and a library that is imported inside it joins it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._base import availability
from .._base.availability import locate
from .._base.errors import DevctxError
from .._base.locations import ANY, CPU, DeviceLike, Location, Stream
from .._base.registry import registry
from .._base.undo import Undo
from .device import Device, device_at
from .opener import Opener, eager
from .plan import Plan, Request

_gpu = registry.gpu
registry.expect_a_compiler()
#: `synchronize` calls these last. Each raises for a fault that shows only once the work is done.
after_waits: list[Callable[[], None]] = []


class SharedStream:
    """What a `stream` block gives. Other libraries take it through ``__cuda_stream__``.

    It has the driver's ``handle`` and the stream's ``device``. Reading them creates no context.
    Numba takes only its own class, so give it ``numba.cuda.external_stream(shared.handle)``. So do
    torch's events and ``record_stream``, for which ``torch.cuda.current_stream()`` is this stream.

    Example:
        >>> import torch
        >>> with devctx.device("cuda:0"), devctx.stream() as shared:
        ...     shared.device
        devctx.device('cuda:0')
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        #: CuPy and torch each have a name of their own for it.
        self.handle = self.ptr = self.cuda_stream = stream.handle

    def __getattr__(self, name: str) -> Any:
        """torch's functions that set a stream, or wait for one, use these."""
        if name not in ("stream_id", "device_index", "device_type", "record_event"):
            raise AttributeError(f"a SharedStream has no attribute {name!r}")
        return getattr(_gpu.shared.for_torch(self._stream), name)

    @property
    def device(self) -> Device:
        return device_at(Location(_gpu.kind, self._stream.gpu))

    def synchronize(self) -> None:
        """Have the host wait for the stream's work."""
        _gpu.shared.streams.wait(self._stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<devctx stream {self.handle:#x} on {self.device}>"


@registry.cached
def _bare_plan(gpu: int | None) -> Plan:
    """Return the plan of a block that makes a GPU current, or with None does nothing at all."""
    if gpu is None:
        return Plan(Request(CPU, None, frozenset()), None, None)
    plan = Plan(Request(Location(_gpu.kind, gpu), None, frozenset(), dict), None, None)
    availability.refuse_outdated(_gpu.kind)
    _gpu.check_shareable("a stream")
    return plan


def _plan_for(shared: Stream, give_back: Undo | None) -> Plan:
    return _bare_plan(shared.gpu).adding(_gpu.shared.state(shared), SharedStream(shared), give_back)


@registry.cached
def _lasting_plan(gpu: int, handle: int) -> Plan:
    """For a stream that no object has to keep alive: the default one, or torch's current one."""
    return _plan_for(Stream(gpu, handle), None)


class _StreamBlock(Opener[Any]):
    """What `stream` returns."""

    def __init__(self, source: object) -> None:
        self._source = source._stream if isinstance(source, SharedStream) else source

    @eager
    def _plan(self) -> Plan:
        source, give_back = self._source, None
        _bare_plan(None)  # From then on, devctx knows of every library that is imported.
        if source is None:
            _bare_plan(current := _gpu.current())
            shared, give_back = _gpu.take_stream(current)
        elif owner := registry.owner(type(source)):
            where = owner.locate(source)
            if where.kind != _gpu.kind:
                return _bare_plan(None)
            shared = _gpu.shared.of_array(owner, source, where)
            if owner.name == "torch":
                return _lasting_plan(shared.gpu, shared.handle)
        elif (shared := _gpu.shared.parse(source)).gpu == ANY:
            shared = shared._replace(gpu=_gpu.current())
        return _plan_for(shared, give_back) if shared.handle else _lasting_plan(shared.gpu, 0)

    def __repr__(self) -> str:
        return "devctx.stream()"


def follow_torch(gpu: int) -> Plan:
    """Return the plan by which CuPy joins torch's side stream, for a block that opens on one."""
    return _bare_plan(None).adding(
        partial(_gpu.shared.following, _gpu.shared.of_torch(gpu)), None, None
    )


@eager
def stream(source: object = None) -> Opener[Any]:
    """A block in which torch, CuPy and other CUDA libraries share one stream.

    The stream waits for the earlier ones on entry, and they for it on exit. The host does not
    wait. Its GPU is current in the block, and gets a context on entry. torch's default device is
    left alone. Like any block, it ends a `set_device` that was made inside it.

    A backward pass that starts in the block is on the stream too. It runs on the calling thread,
    since torch's own threads would not have CuPy's stream. JAX and Numba have no current stream, so
    hand-overs to and from them are ordered as usual.

    A stream that devctx makes is never destroyed, because autograd and allocators go on using it.
    The thread's next block reuses it, and with it the memory that torch has cached for it. As on
    any side stream, a tensor that another thread uses and frees needs torch's ``record_stream``.

    A view may be dropped during a capture. If its stream is being captured, its memory goes back at
    the next hand-over between streams, `synchronize` or `empty_cache`.

    Args:
        source: A library's stream, or any object with ``__cuda_stream__``. An array stands for the
            stream that its framework has on its GPU. For one on the host, the block does nothing
            and gives None. By default, or for None, a stream that no other block is using, on the
            current GPU.

    Example:
        >>> import cupy, torch
        >>> with devctx.device("cuda:0"), devctx.stream():
        ...     torch.cuda.current_stream().cuda_stream == cupy.cuda.get_current_stream().ptr
        True
    """
    return _StreamBlock(source)


class SharedMemoryPool(Opener["SharedMemoryPool"]):
    """What `shared_memory_pool` returns: a block for this thread, or `enable` for good.

    None of its methods creates a context.

    Example:
        >>> with devctx.device("cuda:0"):
        ...     devctx.shared_memory_pool().enable()
        >>> devctx.shared_memory_pool().disable()
    """

    def _prepare(self) -> None:
        """Check that the pool can be shared, and have the borrowers give their idle memory back."""
        lender, *borrowers = map(registry.framework, _gpu.pool.members)
        availability.check(current := locate(_gpu.kind))
        _gpu.check_shareable("the shared pool")
        if reason := lender.lacks(_gpu.kind):
            raise availability.unavailable("the shared pool", reason)
        # Their idle memory would be nobody's. But freeing it would spoil a capture.
        if not _gpu.capturing(current.index):
            for framework in borrowers:
                framework.empty_cache()

    def _plan(self) -> Plan:
        self._prepare()
        return _bare_plan(None).adding(_gpu.pool.state, self, None)

    def enable(self) -> None:
        """Share the pool in every thread, until `disable`."""
        self._prepare()
        _gpu.pool.enable()

    def disable(self) -> None:
        """Bring back the allocator that CuPy had before `enable`."""
        _gpu.pool.disable()


@eager
def shared_memory_pool() -> SharedMemoryPool:
    """A block in which CuPy allocates from torch's caching allocator. It creates no context.

    Entry imports both frameworks. It frees CuPy's idle memory, unless a graph is being captured.
    CuPy allocates for its own current stream, and raises its usual ``OutOfMemoryError``. A backward
    pass that starts in the block runs on the calling thread. On exit the earlier allocator is back.

    Example:
        >>> import cupy, torch
        >>> with devctx.device("cuda:0"), devctx.shared_memory_pool():
        ...     x = cupy.empty(1024, "uint8")
        >>> torch.cuda.memory_allocated(0)
        1024
    """
    return SharedMemoryPool()


@eager
def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for every framework's work. It creates no context.

    Args:
        device: The device to wait for. By default, every one that has a context.

    Example:
        >>> devctx.synchronize("cpu")
    """
    if device is None:
        places = _in_use()
    else:
        places = [locate(device)]
        availability.check(places[0])
    _refuse_in_capture("synchronize()")
    for where in places:
        runtime = registry.runtimes[where.kind]
        if runtime.is_initialized(where.index):
            for framework in registry.frameworks():
                if availability.can_use(framework, where.kind):
                    framework.synchronize(where)
            runtime.synchronize(where.index)
    _gpu.return_loans()
    for check in after_waits:
        check()


def _refuse_in_capture(call: str) -> None:
    """Raise while any library is capturing a graph, which a wait or a free would invalidate."""
    registry.imported()
    if any(map(_gpu.capturing, _gpu.in_use())):
        raise DevctxError(f"{call} would spoil the graph that is being captured; call it outside.")


def _in_use() -> list[Location]:
    """Return the GPUs that have a context, and every device of the other kinds."""
    others = [runtime for runtime in registry.all_runtimes() if runtime is not _gpu]
    places = [Location(_gpu.kind, index) for index in _gpu.in_use()]
    return places + [Location(each.kind, i) for each in others for i in range(each.count() or 0)]


@eager
def empty_cache() -> None:
    """Have every imported framework give its idle device memory back. It creates no context.

    With a GPU build of Paddle, it leaves Paddle's cache alone and warns, unless every GPU in
    ``FLAGS_selected_gpus``, or else every visible one, has a context.

    Example:
        >>> devctx.empty_cache()
    """
    _refuse_in_capture("empty_cache()")
    _gpu.return_loans()
    for framework in registry.frameworks():
        framework.empty_cache()
