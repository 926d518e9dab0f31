"""Lending GPU memory from one stream to another.

The consumer waits for the producer at once, and the producer for the consumer when the last view
is dropped. To the producer's pool, it is then as if its own stream had done all the reading.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from .._base.buffer import Buffer, Lease
from .._base.cuda_library import Library
from .._base.errors import DeviceUnavailableError
from .._base.framework import Framework
from .._base.locations import Stream, gpu_at
from . import driver, streams

#: Tries to end a use of memory, and says whether it has. Until then it holds that memory.
Ending = Callable[[], bool]

#: Every loan keeps its memory from here until its streams are in order. So a finaliser that fails,
#: or is interrupted, can delay the memory's return, but never leave it unprotected.
_loans: set[Ending] = set()
#: Those whose views are gone. They have to wait while either stream is being captured in a graph.
_dropped: deque[Ending] = deque()
#: The uploads that the host did not wait for, the oldest first.
_uploads: deque[Ending] = deque()


def lend(source: Framework, array: Any, consumer: Stream) -> Buffer:
    """Export an array for the consumer's stream. The loan ends when the buffer's owner is freed."""
    if _dropped:
        return_dropped()
    gpu, producer = consumer.gpu, None
    # With its stream's object, the default export would add a wait of its own.
    buffer = source.export(array, Stream(gpu, consumer.handle))
    if isinstance(library := source._on_gpus(), Library):
        producer = library.stream_of(array, gpu_at(gpu)) or Stream(gpu, 0)
        streams.order(producer, consumer)
    # The consumer's importer may name yet another stream.
    buffer.make_ready = lambda to: streams.order(consumer, streams.from_protocol(gpu, to))
    if producer is None or producer.handle != consumer.handle:
        _loans.add(loan := partial(_give_back, buffer.owner, producer, consumer))
        buffer.owner = Lease(None, partial(_drop, loan))
    return buffer


def _give_back(memory: object, producer: Stream | None, consumer: Stream) -> bool:
    """Put a loan's streams in order, unless that touches a capture."""
    if streams.touches_capture(consumer) or (producer and streams.touches_capture(producer)):
        return False
    if producer:
        streams.order(consumer, producer)
    else:  # Its stream is unknown, so only the host can wait.
        streams.wait(consumer)
    return True


def _drop(loan: Ending) -> None:
    """End a loan, as the finaliser of its last view. That may run in any thread, at any time."""
    _dropped.append(loan)
    return_dropped()


def return_dropped() -> None:
    """End the loans whose views are gone, but for those that would touch a capture."""
    for _ in range(len(_dropped)):
        _end_the_first(_dropped, _dropped.append)


def keep_until_done(memory: object, stream: Stream) -> None:
    """Keep the source of an upload alive until the work that is queued on the stream has run."""
    release_uploaded()
    is_done = streams.mark(stream)
    _uploads.append(partial(lambda _: is_done(), memory))


def release_uploaded() -> None:
    """Let go of sources, as far as their copies have run."""
    while _uploads and _end_the_first(_uploads, _uploads.appendleft):
        pass


def _end_the_first(queue: deque[Ending], put_back: Callable[[Ending], None]) -> bool:
    try:
        end = queue.popleft()
    except IndexError:  # Another thread has seen to it.
        return False
    has_ended = False
    try:
        has_ended = not driver.Fork.too_late and end()
    except DeviceUnavailableError:  # The driver has refused this thread, so another will try.
        pass
    finally:
        if has_ended:
            _loans.discard(end)
        else:
            put_back(end)
    return has_ended
