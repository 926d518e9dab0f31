"""What frameworks can share on a device besides arrays: a stream, a pool, and a wait.

A stream's or a pool's block is on the thread's stack, as a device's is. So it is suspended with its
task or generator, and a library that is imported inside it joins it.
"""

from __future__ import annotations

from functools import lru_cache, partial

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
#: The GPUs that are known to be fit for a shared stream, each with the plans of its own streams.
_ready: dict[int, dict[int, Plan]] = registry.new_cache()


class SharedStream:
    """What a `stream` block gives. Other libraries take it through ``__cuda_stream__``.

    It has the driver's ``handle`` and the stream's ``device``. Reading them creates no context.

    Example:
        >>> import torch
        >>> with devctx.device("cuda:0"), devctx.stream() as shared:
        ...     shared.device
        devctx.device('cuda:0')
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.handle = stream.handle

    @property
    def device(self) -> Device:
        return device_at(Location(_gpu.kind, self._stream.gpu))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<devctx stream {self.handle:#x} on {self.device}>"


def _current_gpu(what: str) -> int:
    """The current GPU, or an error that says why ``what`` cannot be shared on it."""
    where = availability.resolve(Location(_gpu.kind, ANY))
    availability.check(where)
    availability.refuse_outdated(where.kind)
    _gpu.check_shareable(what)
    return where.index


class _StreamBlock(Opener[SharedStream]):
    """What `stream` returns."""

    def __init__(self, source: object) -> None:
        self._source = source._stream if isinstance(source, SharedStream) else source

    def _plan(self) -> Plan:
        if not _ready:
            registry.watch()
        given = None if self._source is None else _gpu.parse_stream(self._source)
        current = _gpu.current()
        if current not in _ready:
            current = _current_gpu("a stream")
        plans = _ready.setdefault(current, {})
        if given:  # A stream of the user's is not kept, and neither is its plan.
            return _plan_for(given._replace(gpu=current) if given.gpu == ANY else given, None)
        shared, give_back = _gpu.take_stream(current)
        if shared.handle not in plans:
            plans[shared.handle] = _plan_for(shared, give_back)
        return plans[shared.handle]

    def __repr__(self) -> str:
        return "devctx.stream()"


def _plan_for(shared: Stream, give_back: Undo | None) -> Plan:
    request = Request(Location(_gpu.kind, shared.gpu), None, frozenset(), _gpu.stream_state(shared))
    plan = Plan(request, None, SharedStream(shared))
    plan.release = give_back
    return plan


def follow_torch(gpu: int) -> Plan:
    """Return the plan by which CuPy joins torch's side stream, for a block that opens on one."""
    return _plan_to_follow(_gpu.stream_of_torch(gpu))


@lru_cache(64)
def _plan_to_follow(side: Stream) -> Plan:
    return Plan(Request(CPU, None, frozenset(), partial(_gpu.following, side)), None, None)


@eager
def stream(source: object = None) -> Opener[SharedStream]:
    """A block in which torch, CuPy and other CUDA libraries share one stream.

    The stream waits for the earlier ones on entry, and they for it on exit. The host does not
    wait. Its GPU is current in the block, and gets a context on entry.

    Args:
        source: A library's stream, or any object with ``__cuda_stream__``. By default, a stream
            that no other block is using, on the current GPU.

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
        current = _current_gpu("the shared pool")
        if reason := lender.lacks(_gpu.kind):
            raise availability.unavailable("the shared pool", reason)
        # Their idle memory would be nobody's. But freeing it would spoil a capture.
        if not _gpu.capturing(current):
            for framework in borrowers:
                framework.empty_cache()

    def _plan(self) -> Plan:
        self._prepare()
        return Plan(Request(CPU, None, frozenset(), _gpu.pool.state), None, self)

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

    Example:
        >>> devctx.empty_cache()
    """
    _refuse_in_capture("empty_cache()")
    _gpu.return_loans()
    for framework in registry.frameworks():
        framework.empty_cache()
