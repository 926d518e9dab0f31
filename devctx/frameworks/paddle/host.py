"""Paddle tensors over the host's memory, made without DLPack.

Paddle holds a lock while it calls a DLPack deleter. If that frees another tensor which came by
DLPack, as after two round trips, the process hangs. Its way of borrowing from NumPy has no lock.
"""

from __future__ import annotations

from typing import Any

import numpy
import paddle

from ...plugin import Buffer, private
from ..numpy import dtypes

_PLACE = paddle.CPUPlace()
_empty = private("paddle._C_ops:empty")
_set = private("paddle.base.core:DenseTensor.set")
#: Paddle takes NumPy's uint16 for bfloat16, and refuses the wider ones.
_BORROWED = dtypes.PLAIN - {numpy.dtype(f"uint{bits}") for bits in (16, 32, 64)}


def _borrow(array: Any) -> Any:
    if not (_empty and _set):
        return paddle.Tensor(value=array, place=_PLACE, zero_copy=True, stop_gradient=True)
    tensor = _empty([0], paddle.float32, _PLACE)
    _set(tensor.get_tensor(), array, _PLACE, True)
    return tensor


def from_plain(array: Any, writable: bool = False) -> Any:
    """The fast path, which declines with None. ``writable`` overrules the array's own flag."""
    if type(array) is numpy.ndarray and array.dtype in _BORROWED and array.ndim and array.size:
        flags = array.flags
        aligned = array.dtype not in dtypes.COMPLEX or not array.ctypes.data % array.itemsize
        if (
            aligned
            and (flags.c_contiguous if writable else flags.carray)
            and paddle.in_dynamic_mode()
        ):
            return _borrow(array)
    return None


def from_buffer(buffer: Buffer) -> Any:
    span, dtype = buffer.span, getattr(paddle, buffer.dtype)
    if not span:  # It holds on to no memory, and so is safe.
        empty = Buffer(0, buffer.shape, None, buffer.dtype, owner=None)
        return paddle.from_dlpack(empty.capsule())
    # Paddle can neither borrow nor stride every dtype, but it can do both for one of each width.
    size = buffer.itemsize
    carrier = buffer.dtype if size == 16 else f"int{8 * size}"
    flat = Buffer(span.start, (len(span) // size,), None, carrier, owner=buffer.owner)
    tensor = _borrow(flat.raw(writable=True).view(carrier))
    tensor = tensor.as_strided(buffer.shape, [step // size for step in buffer.strides])
    return tensor if buffer.dtype == carrier else tensor.view(dtype)
