"""Lending GPU memory from one stream to another."""

from __future__ import annotations

from functools import partial

from ..._buffer import Buffer
from ..._interfaces import Lease, Stream
from . import driver


def lend(buffer: Buffer, producer: Stream, consumer: Stream) -> Buffer:
    """Have the consumer wait now, and the producer wait when the consumer lets the memory go.

    To the producer's pool, it is then as if its own stream had done all the reading.
    """
    if producer.handle != consumer.handle:
        driver.order(producer, consumer)
        buffer.owner = Lease(buffer.owner, partial(driver.order, consumer, producer))
    return buffer
