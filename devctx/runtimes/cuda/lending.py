"""Lending GPU memory from one stream to another."""

from __future__ import annotations

from ..._buffer import Buffer
from ..._interfaces import Lease, Stream, Undo
from . import driver


def lend(buffer: Buffer, producer: Stream, consumer: Stream, then: Undo | None = None) -> Buffer:
    """Have the consumer wait now, and the producer wait when the consumer lets the memory go.

    To the producer's pool, it is then as if its own stream had done all the reading.
    """

    def release() -> None:
        driver.order(consumer, producer)
        if then and not driver.forked:
            then()

    if producer.handle != consumer.handle:
        driver.order(producer, consumer)
        buffer.owner = Lease(buffer.owner, release)
    return buffer
