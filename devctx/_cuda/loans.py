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
from .._base.locations import Location, Stream
from . import driver, streams


class _Loan:
    """Memory that a consumer's stream may still be using, and the stream that it goes back to."""

    def __init__(self, memory: object, producer: Stream | None, consumer: Stream) -> None:
        """If the producer's stream is unknown, only the host can wait for the consumer's."""
        self.memory, self.producer, self.consumer = memory, producer, consumer


#: Every loan keeps its memory from here until its streams are in order. So a finaliser that fails,
#: or is interrupted, can delay the memory's return, but never leave it unprotected.
_loans: set[_Loan] = set()
#: Those whose views are gone. They have to wait while either stream is being captured in a graph.
_dropped: deque[_Loan] = deque()
#: The sources of uploads that the host did not wait for, each with what says that it is done.
_uploads: deque[tuple[Callable[[], bool], object]] = deque()


def lend(source: Framework, array: Any, consumer: Stream) -> Buffer:
    """Export an array for the consumer's stream. The loan ends when the buffer's owner is freed."""
    if _dropped:
        return_dropped()
    # With its stream's object, the default export would add a wait of its own.
    buffer = source.export(array, Stream(consumer.gpu, consumer.handle))
    producer = None
    if isinstance(library := source._on_gpus(), Library):
        gpu = consumer.gpu
        producer = library.stream_of(array, Location("cuda", gpu)) or Stream(gpu, 0)
        streams.order(producer, consumer)
    # The consumer's importer may name yet another stream.
    buffer.make_ready = lambda to: streams.order(consumer, streams.from_protocol(consumer.gpu, to))
    if producer is None or producer.handle != consumer.handle:
        _loans.add(loan := _Loan(buffer.owner, producer, consumer))
        buffer.owner = Lease(None, partial(_drop, loan))
    return buffer


def keep_until_done(memory: object, stream: Stream) -> None:
    """Keep the source of an upload alive until the work that is queued on the stream has run."""
    release_uploaded()
    _uploads.append((streams.mark(stream), memory))


def release_uploaded() -> None:
    """Let go of sources, the oldest first, as far as their copies have run."""
    while _uploads and not driver.Fork.too_late:
        try:
            is_done, memory = _uploads.popleft()
        except IndexError:  # Another thread has seen to it.
            return
        done = False
        try:
            done = is_done()
        finally:
            if not done:
                _uploads.appendleft((is_done, memory))
        if not done:
            return


def _drop(loan: _Loan) -> None:
    """End a loan, as the finaliser of its last view. That may run in any thread, at any time."""
    _dropped.append(loan)
    return_dropped()


def return_dropped() -> None:
    """End the loans whose views are gone, but for those that would touch a capture."""
    if driver.Fork.too_late:
        return
    for _ in range(len(_dropped)):
        try:
            loan = _dropped.popleft()
        except IndexError:  # Another thread has seen to it.
            return
        is_returned = False
        try:
            is_returned = _give_back(loan)
        except DeviceUnavailableError:  # The driver has refused this thread, so another will try.
            pass
        finally:
            if not is_returned:
                _dropped.append(loan)


def _give_back(loan: _Loan) -> bool:
    """Put a loan's streams in order and let go of its memory, unless that touches a capture."""
    touches = streams.touches_capture
    if touches(loan.consumer) or (loan.producer and touches(loan.producer)):
        return False
    if loan.producer:
        streams.order(loan.consumer, loan.producer)
    else:
        streams.wait(loan.consumer)
    _loans.discard(loan)
    return True
