"""Paddle tensors over the host's memory, made without DLPack.

Paddle 3.3 holds a lock while it calls a DLPack deleter. If that frees another tensor which came by
DLPack, as after two round trips, the process hangs. Its way of borrowing from NumPy has no lock.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy
import paddle

from ..._base.buffer import PLAIN_DTYPES, Buffer

_PLACE = paddle.CPUPlace()
#: Paddle takes NumPy's uint16 for bfloat16, and refuses the wider ones.
_BORROWED = set(PLAIN_DTYPES) - {"uint16", "uint32", "uint64"}


@cache
def _empty() -> Any:
    return paddle.to_tensor(numpy.empty(0, "float32"), place=_PLACE)


def _borrow(buffer: Buffer) -> Any:
    """Return a tensor over contiguous memory.

    It starts as a clone, since Paddle 3.3 leaks up to 100 bytes in each call of a constructor.
    """
    tensor = _empty().clone()
    tensor.get_tensor().set(buffer.raw(writable=True).view(buffer.dtype), _PLACE, True)
    return tensor


def from_buffer(buffer: Buffer) -> Any:
    """A tensor over host memory of any layout and dtype."""
    if not buffer.size:  # It holds on to no memory, and so is safe.
        return paddle.from_dlpack(Buffer(0, buffer.shape, None, buffer.dtype, owner=None).capsule())
    if buffer.shape and buffer.dtype in _BORROWED and buffer.c_ordered:
        return _borrow(buffer)
    # Paddle can neither borrow nor stride every dtype, but it can do both for one of each width.
    span, size = buffer.span, buffer.itemsize
    carrier = buffer.dtype if size == 16 else f"int{8 * size}"
    flat = _borrow(Buffer(span.start, (len(span) // size,), None, carrier, owner=buffer.owner))
    tensor = flat.as_strided(buffer.shape, [step // size for step in buffer.strides])
    return tensor if buffer.dtype == carrier else tensor.view(getattr(paddle, buffer.dtype))
