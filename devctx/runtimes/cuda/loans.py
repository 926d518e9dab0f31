"""Lending GPU memory from one stream to another.

The consumer waits for the producer at once, and the producer for the consumer when the last view
is dropped. To the producer's pool, it is then as if its own stream had done all the reading.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

from ...plugin import Buffer, Framework, Location, Stream
from ...plugin.buffer import Lease
from . import driver, streams
from .interface import Library


class _Loan:
    def __init__(self, memory: object, producer: Stream | None, consumer: Stream) -> None:
        """If the producer's stream is unknown, only the host can wait for the consumer's."""
        self.memory, self.producer, self.consumer = memory, producer, consumer


#: Every loan keeps its memory from here until its streams are in order. So a finaliser that fails,
#: or is interrupted, can delay the memory's return, but never leave it unprotected.
_loans: set[_Loan] = set()
#: Those whose views are gone. They have to wait while either stream is being captured in a graph.
_dropped: deque[_Loan] = deque()


def lend(source: Framework, array: Any, consumer: Stream) -> Buffer:
    if _dropped:
        return_dropped()
    # With its stream's object, the default export would add a wait of its own.
    buffer, producer = source.export(array, Stream(consumer.gpu, consumer.handle)), None
    if isinstance(source, Library):
        where = Location("cuda", consumer.gpu)
        producer = source.stream_of(array, where) or Stream(consumer.gpu, 0)
        streams.order(producer, consumer)
    # The consumer's importer may name yet another stream. DLPack calls the legacy one None or 1.
    buffer.make_ready = lambda handle: streams.order(
        consumer, Stream(consumer.gpu, 0 if handle in (None, 1) else handle)
    )
    if producer is None or producer.handle != consumer.handle:
        _loans.add(loan := _Loan(buffer.owner, producer, consumer))
        buffer.owner = Lease(None, partial(_drop, loan))
    return buffer


def _drop(loan: _Loan) -> None:
    _dropped.append(loan)
    return_dropped()


def return_dropped() -> None:
    for _ in range(0 if driver.Fork.too_late else len(_dropped)):
        try:
            loan = _dropped.popleft()
        except IndexError:  # Another thread has seen to it.
            return
        if any(streams.touches_capture(each) for each in (loan.producer, loan.consumer) if each):
            _dropped.append(loan)
            continue
        if loan.producer:
            streams.order(loan.consumer, loan.producer)
        else:
            streams.wait(loan.consumer)
        _loans.discard(loan)
