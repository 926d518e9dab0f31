"""The checks of stream order. Each queues a write behind a pause, and hands the memory over."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy

from .._base.availability import locate
from .._base.buffer import Buffer
from .._base.framework import Framework
from .._base.locations import Stream
from .._base.registry import registry
from .._base.undo import undoing
from .._blocks.device import devices
from .._blocks.sharing import stream, synchronize
from .._cuda import driver, streams
from .._exchange.api import to
from .assertions import NotTried, expect

_SIZE = 4096
_PAUSE_MS = 200


@contextmanager
def _zeros(framework: Framework) -> Iterator[tuple[Any, Buffer, Stream, Stream]]:
    """Give zeros on the last GPU, their memory, the framework's stream, and another stream."""
    on_a_side_stream: Any = stream if registry.gpu.shares_streams(framework) else nullcontext
    with devices("cuda")[-1] as gpu, on_a_side_stream():
        array = to(numpy.zeros(_SIZE, "u1"), framework.name, device=gpu)
        synchronize(gpu)
        where = locate(gpu)
        own = framework.stream(where) or Stream(where.index, 0)
        other, give_back = streams.take(where.index)
        with undoing(give_back):
            yield array, framework.export(array, None), own, other


def _write_late(memory: Buffer, writer: Stream, reader: Stream) -> None:
    """Queue a pause and then a write, and show that a reader that does not wait sees zeros.

    The driver calls the system's sleep itself. Some releases of the bindings would hold the GIL.
    """
    if sys.platform == "win32":
        library, sleep, length = "nvcuda.dll", ctypes.CDLL("kernel32").Sleep, _PAUSE_MS
    else:
        library, sleep, length = "libcuda.so.1", ctypes.CDLL(None).usleep, 1000 * _PAUSE_MS
    with driver.Pushed(driver.context(writer.gpu)):
        handle = ctypes.c_void_p(writer.handle or 1)
        ctypes.CDLL(library).cuLaunchHostFunc(handle, sleep, ctypes.c_void_p(length))
    streams.fill(memory.pointer, 7, _SIZE, writer)
    if _read(streams.download(memory, reader)):
        raise NotTried("its control passed too, which was a read that did not wait")


def _read(array: Any) -> bool:
    """Whether the write shows."""
    return bool(to(array, "numpy").all())


def check_it_waits_for_a_producer(framework: Framework) -> None:
    """As a target, it may read only after the producer's stream has written."""
    with _zeros(framework) as (_, memory, own, other):
        given = Buffer(
            memory.pointer, memory.shape, None, memory.dtype, owner=memory, device=memory.device
        )
        given.make_ready = lambda handle: streams.order(other, Stream(other.gpu, handle or 0))
        _read(to(given, framework.name))  # A first time could outlast the pause.
        _write_late(memory, other, own)
        expect(_read(to(given, framework.name)), "it read before the producer's stream had written")


def check_a_consumer_waits_for_it(framework: Framework) -> None:
    """As a source, it has to name its stream, so that a consumer on another can wait."""
    with _zeros(framework) as (array, memory, own, other):
        _write_late(memory, own, other)
        lent = registry.gpu.lend(framework, array, other)
        expect(_read(streams.download(lent, other)), "a consumer read before it had written")
