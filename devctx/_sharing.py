"""What frameworks can share on a device besides arrays: a stream, a pool, and a wait."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from . import _availability, _registry, _scope
from ._device import at, current_device, locate
from ._errors import shorten
from ._interfaces import ANY, Location, Stream, Undo
from ._plan import SELECT, Plan, Request
from .runtimes.cuda import deferral, driver
from .runtimes.cuda.client import Client


class SharedStream:
    """The stream of a `stream` block. Other libraries take it through ``__cuda_stream__``."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.handle, self.device = stream.handle, at(Location("cuda", stream.gpu))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<devctx stream {self.handle:#x} on {self.device}>"


def _current_gpu(what: str) -> int:
    _registry.watch()
    where = _availability.resolve(Location("cuda", ANY))
    _availability.check(where)
    if deferral.rocm_client():
        raise _availability.unavailable(what, "it needs NVIDIA's driver, and this is ROCm")
    if not deferral.clients:
        raise _availability.unavailable(what, "no CUDA build of torch or CuPy has been imported")
    return where.index


def _parse_stream(source: Any, gpu: int) -> Stream:
    if isinstance(source, SharedStream):
        return source._stream
    for client in deferral.clients:
        if found := client.parse_stream(source, gpu):
            return found
    protocol = source.__cuda_stream__
    version, handle = protocol() if callable(protocol) else protocol
    if version != 0 or type(handle) is not int or handle < 0:
        raise TypeError(f"__cuda_stream__ gave ({version!r}, {shorten(handle)}), not (0, handle)")
    return Stream(driver.gpu_of_stream(handle, gpu), handle, source)


@contextmanager
def stream(source: object = None) -> Iterator[SharedStream]:
    """A block in which torch and CuPy share one stream: a new one, or ``source``.

    The stream waits for the earlier ones on entry, and they for it on exit; the host does not
    wait. Its GPU is current in the block, and gets a context on entry.
    """
    if source is not None and not hasattr(source, "__cuda_stream__"):
        _registry.loaded()
        if not any(client.parse_stream(source, 0) for client in deferral.clients):
            raise TypeError(f"stream() takes a CUDA stream, not {shorten(source)}")
    gpu = _current_gpu("a stream")
    if source is None:
        with deferral.visiting(gpu):
            shared = deferral.clients[0].new_stream(gpu)
    else:
        shared = _parse_stream(source, gpu)
    frames, joined, undos = _scope.thread.frames, set(), []

    def join(_: object = None) -> None:
        for client in deferral.clients:
            if client not in joined and _scope.thread.frames is frames:
                joined.add(client)
                undos.append(_use(client, shared))

    with ExitStack() as stack:
        _scope.rewind([(stack, _plan_for(shared.gpu), None, [])])
        stack.callback(_scope.leave, stack)
        stack.callback(_scope.revert, undos)
        join()
        _registry.listeners.append(join)  # for a framework that is first imported in the block
        stack.callback(_registry.listeners.remove, join)
        yield SharedStream(shared)


def _plan_for(gpu: int) -> Plan:
    """Makes the GPU current. If new arrays were going to a GPU, they now go to this one."""
    where, outer = Location("cuda", gpu), current_device()
    shown = at(where) if outer.kind == "cuda" else outer
    return Plan(Request(where, only=frozenset({SELECT})), shown, entering=True)


def _use(client: Client, shared: Stream) -> Undo:
    with deferral.visiting(shared.gpu):
        earlier = client.current_stream(shared.gpu)
        driver.order(earlier, shared)
        restore = client.use_stream(shared)

    def undo() -> None:
        with deferral.visiting(shared.gpu):
            restore()
            driver.order(shared, earlier)

    return undo


class SharedMemoryPool:
    """What `shared_memory_pool` returns: a block for this thread, or `enable` for good."""

    def _prepare(self) -> Any:
        """Imports both frameworks, since the pool is made of them."""
        torch = _registry.framework("torch")
        _current_gpu("the shared pool")
        if reason := torch.lacks("cuda"):
            raise _availability.unavailable("the shared pool", reason)
        _registry.framework("cupy").empty_cache()  # or its idle memory would be nobody's
        from .frameworks.cupy import pool

        return pool

    def __enter__(self) -> SharedMemoryPool:
        self._prepare().enter()
        return self

    def __exit__(self, *_: object) -> None:
        from .frameworks.cupy import pool

        pool.leave()

    def enable(self) -> None:
        """Share the pool in every thread, until `disable`."""
        self._prepare().enable()

    def disable(self) -> None:
        """Bring back the allocator that CuPy had before `enable`."""
        if "cupy" in _registry.frameworks:
            from .frameworks.cupy import pool

            pool.disable()


def shared_memory_pool() -> SharedMemoryPool:
    """A block in which CuPy allocates from torch's caching allocator. It creates no context."""
    return SharedMemoryPool()


def synchronize(device: object = None) -> None:
    """Wait for every framework's work on a device, or on all. It creates no context."""
    if device is None:
        places = _in_use()
    else:
        places = [locate(device)]
        _availability.check(places[0])
    for where in places:
        runtime = _registry.runtimes[where.kind]
        if runtime.is_initialized(where.index):
            for framework in _registry.loaded():
                if where.kind in framework.kinds and not framework.lacks(where.kind):
                    framework.synchronize(where)
            runtime.synchronize(where.index)


def _in_use() -> list[Location]:
    places = [Location("cuda", index) for index in deferral.with_contexts()]
    for runtime in _registry.all_runtimes():
        if runtime.kind != "cuda":
            places += [Location(runtime.kind, index) for index in range(runtime.count() or 0)]
    return places


def empty_cache() -> None:
    """Have every imported framework give its idle device memory back. It creates no context."""
    for framework in _registry.loaded():
        framework.empty_cache()
