"""Putting every library on one stream, also while a graph is being captured.

On entry the shared stream waits for each library's earlier one, and on exit they wait for it. So to
code outside the block, it is as if the work had run on its own stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from .._base.cuda_library import Library
from .._base.errors import DevctxError, shorten
from .._base.framework import Framework
from .._base.leaving import Leaving
from .._base.locations import ANY, Location, Stream, gpu_at
from .._base.settings import State, ThreadLocal, stepwise
from .._base.undo import Step, Undo, together, undoing
from . import driver, pool, streams
from .libraries import cuda_libraries
from .switch import visit


class _Local(ThreadLocal):
    #: The handle of the stream that the innermost block shares.
    shared = 0


_local = _Local()


def parse(source: Any) -> Stream:
    """A library's stream, or any object's ``__cuda_stream__``. A default stream's GPU is `ANY`."""
    if isinstance(source, Stream):
        return source
    for library in cuda_libraries.with_method("parse_stream"):
        if found := library.parse_stream(source):
            return found
    if not hasattr(source, "__cuda_stream__"):
        raise TypeError(f"stream() takes a CUDA stream, not {shorten(source)}")
    protocol = source.__cuda_stream__
    version, handle = protocol() if callable(protocol) else protocol
    if version != 0 or type(handle) is not int or handle < 0:
        raise TypeError(f"__cuda_stream__ gave ({version!r}, {shorten(handle)}), not (0, handle)")
    gpu = streams.gpu_of(handle)
    return Stream(ANY if gpu is None else gpu, handle, source)


def capturing(gpu: int) -> dict[str, Stream]:
    """The libraries whose current stream on a GPU is being captured, with those streams."""
    found = {}
    for library in cuda_libraries.with_method("use_stream") if driver.has_context(gpu) else ():
        if (handle := library.stream_handle(gpu)) and streams.is_captured(handle):
            found[library.name] = _stream(library, gpu)
    return found


def _stream(library: Library, gpu: int) -> Stream:
    return library.stream(gpu_at(gpu)) or Stream(gpu, 0)


def state(shared: Stream) -> Callable[[], State]:
    """The libraries that are imported now join together, and any later one by itself."""
    first = cuda_libraries.with_method("use_stream")

    def values() -> State:
        found: State = {stepwise("a stream"): partial(_join, first, shared)}
        for library in cuda_libraries.with_method("use_stream"):
            if library not in first:
                found[stepwise(f"the stream of {library.name}")] = partial(_join, [library], shared)
        return found

    return values


def of_torch(gpu: int) -> Stream:
    return _stream(_by_name()["torch"], gpu)


def for_torch(stream: Stream) -> Any:
    torch: Any = _by_name()["torch"]
    return torch._own_stream(stream)


def of_array(owner: Framework, array: Any, where: Location) -> Stream:
    """Return the stream that an array's framework has on its GPU, or else the array's own."""
    if where.index == ANY:
        raise DevctxError(f"this {owner.name} array is on several GPUs, and so has no one stream.")
    stream, library = owner.stream(where), owner._on_gpus()
    if not stream and isinstance(library, Library):
        stream = library.stream_of(array, where)
    return stream or Stream(where.index, 0)


def following(side: Stream) -> State:
    """Return the values by which CuPy follows torch, unless it has been given its own stream."""

    def follow() -> Undo | None:
        own = libraries["cupy"].stream_handle(side.gpu)
        if own == side.handle or (own > streams.PER_THREAD and own != _local.shared):
            return None
        return _join([libraries["torch"], libraries["cupy"]], side)

    libraries = _by_name()
    return {stepwise("a side stream"): follow} if side.handle and "cupy" in libraries else {}


def _by_name() -> dict[str, Library]:
    return {each.name: each for each in cuda_libraries.with_method("use_stream")}


def _join(libraries: list[Library], shared: Stream, inner: Sequence[Stream] = ()) -> Undo | None:
    """Put libraries on a stream. Both this and its undoing run with the stream's GPU current.

    A block that is resumed has the ``inner`` streams, which the libraries were on when it left off.
    """
    if not shared.handle and shared.gpu in driver.live and not inner:
        if not any(library.stream_handle(shared.gpu) for library in libraries):
            return None  # They are all on the default stream, also in torch's threads.
    with undoing(visit(shared.gpu)):
        leave = together(_steps_to_join(libraries, shared, inner))

    def undo() -> None:
        with undoing(visit(shared.gpu)):
            leave()

    def look() -> Step | None:
        if all(library.stream_handle(shared.gpu) == shared.handle for library in libraries):
            return None
        return partial(_join, libraries, shared, [_stream(x, shared.gpu) for x in libraries])

    return Leaving(undo, look)


def _steps_to_join(
    libraries: list[Library], shared: Stream, inner: Sequence[Stream]
) -> Iterator[Undo | None]:
    """A stream that is outside a capture is not ordered with one inside: that would spoil it."""
    captured = capturing(shared.gpu)
    # One for each handle. Its owner keeps it alive for the wait at the end.
    found = [_stream(library, shared.gpu) for library in libraries]
    earlier = {stream.handle: stream for stream in found if stream.handle != shared.handle}
    if captured and shared.handle <= 1:
        raise DevctxError("the default stream cannot be used while a CUDA graph is being captured.")

    def have_the_earlier_wait() -> None:
        for handle, stream in earlier.items():
            if streams.is_captured(handle) == streams.is_captured(shared.handle):
                streams.order(shared, stream)

    for handle, stream in earlier.items():
        if streams.is_captured(handle) or not (captured or streams.is_captured(shared.handle)):
            streams.order(stream, shared)
    yield have_the_earlier_wait
    yield partial(setattr, _local, "shared", _local.shared)
    _local.shared = shared.handle
    # A library that captures sets memory aside for its graph, and the others have to use that.
    # From their own pools, a new allocation would spoil the capture, and memory that they had
    # freed would be handed out again while the graph still writes to it.
    if captured and any(x.name in captured for x in cuda_libraries.with_method("allocator")):
        yield pool.use()
    for library, stream in zip_longest(libraries, inner, fillvalue=shared):
        yield library.use_stream(stream)  # type: ignore[union-attr]
