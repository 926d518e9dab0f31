"""Putting every library on one stream, also while a graph is being captured.

On entry the shared stream waits for each library's earlier one, and on exit they wait for it. So to
code outside the block, it is as if the work had run on its own stream.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._base.cuda_library import Library
from .._base.errors import DevctxError, shorten
from .._base.locations import ANY, Location, Stream
from .._base.undo import Step, Undo, undoing
from . import driver, streams
from .libraries import cuda_libraries
from .moves import visit
from .pool import pool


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
    if callable(protocol):
        version, handle = protocol()
    else:
        version, handle = protocol
    if version != 0 or type(handle) is not int or handle < 0:
        raise TypeError(f"__cuda_stream__ gave ({version!r}, {shorten(handle)}), not (0, handle)")
    gpu = streams.gpu_of(handle)
    return Stream(ANY if gpu is None else gpu, handle, source)


def capturing(gpu: int) -> dict[str, Stream]:
    """The libraries whose current stream on a GPU is being captured, with those streams."""
    if not driver.has_context(gpu):
        return {}
    found = {}
    for library in cuda_libraries.with_method("use_stream"):
        if streams.is_captured(library.stream_handle(gpu)):
            if stream := library.stream(Location("cuda", gpu)):
                found[library.name] = stream
    return found


def steps(shared: Stream) -> Callable[[], dict[str, Step]]:
    """The libraries that are imported now join together, and any later one by itself."""
    first = cuda_libraries.with_method("use_stream")

    def by_name() -> dict[str, Step]:
        found: dict[str, Step] = {"stream": partial(_join, first, shared)}
        for library in cuda_libraries.with_method("use_stream"):
            if library not in first:
                found[f"stream {library.name}"] = partial(_join, [library], shared)
        return found

    return by_name


def _join(libraries: list[Library], shared: Stream) -> Undo:
    """A stream that is outside a capture is not ordered with one inside: that would spoil it."""
    gpu = shared.gpu
    # One for each handle. Its owner keeps it alive for the wait at the end.
    found = [library.stream(Location("cuda", gpu)) or Stream(gpu, 0) for library in libraries]
    earlier = {stream.handle: stream for stream in found}.values()
    recording, captured = streams.is_captured(shared.handle), capturing(gpu)
    if captured and shared.handle <= 1:
        raise DevctxError("the default stream cannot be used while a CUDA graph is being captured.")
    restore: list[Undo | None] = []

    def undo() -> None:
        with undoing(visit(gpu)):
            while restore:
                if back := restore[-1]:
                    back()
                restore.pop()
            still_recording = streams.is_captured(shared.handle)
            for stream in earlier:
                if streams.is_captured(stream.handle) == still_recording:
                    streams.order(shared, stream)

    try:
        with undoing(visit(gpu)):
            # A library that captures sets memory aside for its graph, and the others have to use
            # that. From their own pools, a new allocation would spoil the capture, and memory
            # that they had freed would be handed out again while the graph still writes to it.
            if captured and any(
                x.name in captured for x in cuda_libraries.with_method("allocator")
            ):
                pool.enter()
                restore.append(pool.leave)
            for stream in earlier:
                if not (recording or captured) or streams.is_captured(stream.handle):
                    streams.order(stream, shared)
            for library in libraries:
                restore.append(library.use_stream(shared))
        return undo
    except BaseException:
        if restore:
            undo()
        raise
