"""Putting every library on one stream, also while a graph is being captured."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...plugin import ANY, DevctxError, Location, Step, Stream, Undo, shorten, undoing
from . import driver, streams
from .interface import Library
from .pool import pool
from .roster import roster
from .switch import visit


def parse(source: Any) -> Stream:
    """A library's stream, or any object's ``__cuda_stream__``. A default stream's GPU is `ANY`."""
    if isinstance(source, Stream):
        return source
    for library in roster.with_method("parse_stream"):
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
    if not driver.has_context(gpu):
        return {}
    where = Location("cuda", gpu)
    found = {}
    for library in roster.with_method("use_stream"):
        if (stream := library.stream(where)) and streams.is_capturing(stream):
            found[library.name] = stream
    return found


def steps(shared: Stream) -> dict[str, Step]:
    libraries = roster.with_method("use_stream")
    each: dict[str, Step] = {f"stream {x.name}": partial(_join, x, shared) for x in libraries}
    return {"pool of a capture": partial(_share_pool_of_capture, shared)} | each


def _share_pool_of_capture(shared: Stream) -> Undo | None:
    """A library that captures sets memory aside for its graph. The others have to use that.

    From their own pools, a new allocation would spoil the capture, and memory that they had
    freed would be handed out again while the graph still writes to it.
    """
    captured = capturing(shared.gpu)
    if captured and shared.handle <= 1:
        raise DevctxError("the default stream cannot be used while a CUDA graph is being captured.")
    if not any(each.name in captured for each in roster.with_method("allocator")):
        return None
    pool.enter()
    return pool.leave


def _join(library: Library, shared: Stream) -> Undo:
    """A stream that is outside a capture is not ordered with one inside: that would spoil it."""
    earlier = library.stream(Location("cuda", shared.gpu)) or Stream(shared.gpu, 0)
    restore: list[Undo | None] = []

    def undo() -> None:
        with undoing(visit(shared.gpu)):
            if restore and (back := restore.pop()):
                back()
            if streams.is_capturing(shared) == streams.is_capturing(earlier):
                streams.order(shared, earlier)

    try:
        with undoing(visit(shared.gpu)):
            in_capture = streams.is_capturing(shared) or capturing(shared.gpu)
            if streams.is_capturing(earlier) or not in_capture:
                streams.order(earlier, shared)
            restore.append(library.use_stream(shared))
        return undo
    except BaseException:
        if restore:
            undo()
        raise
