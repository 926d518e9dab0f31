"""Lending GPU memory from one stream to another.

The consumer waits for the producer at once, and the producer for the consumer when the last view
is dropped. To the producer's pool, it is then as if its own stream had done all the reading.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any, NamedTuple

from ...plugin import Buffer, Framework, Location, Stream
from ...plugin.buffer import Lease
from . import driver, streams
from .interface import Library


class _Loan(NamedTuple):
    memory: object
    #: None if the producer's stream is unknown. Only the host can wait for the consumer then.
    producer: Stream | None
    consumer: Stream


#: The loans whose views are gone. Each keeps its memory until the streams have been ordered,
#: which has to be put off while either is being captured in a graph.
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
        buffer.owner = Lease(None, partial(_drop, _Loan(buffer.owner, producer, consumer)))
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
        if any(streams.touches_capture(each) for each in loan[1:] if each):
            _dropped.append(loan)
        elif loan.producer:
            streams.order(loan.consumer, loan.producer)
        else:
            streams.wait(loan.consumer)
