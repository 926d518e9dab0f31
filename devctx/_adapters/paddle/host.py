"""Paddle tensors over the host's memory, made without DLPack.

Paddle 3.3 holds a lock while it calls a DLPack deleter. If that frees another tensor which came by
DLPack, as after two round trips, the process hangs. Its way of borrowing from NumPy has no lock.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy
import paddle

from ..._base.buffer import PLAIN_DTYPES, Buffer
from ..._base.private import confirm, private_api

_PLACE = paddle.CPUPlace()
#: Paddle takes NumPy's uint16 for bfloat16, and refuses the wider ones.
_BORROWED = set(PLAIN_DTYPES) - {"uint16", "uint32", "uint64"}


@private_api(
    "Paddle's setter of a tensor's memory",
    fallback="each hand-over to Paddle is slower, and Paddle leaks 100 bytes in it",
)
def _setter() -> Callable[[Any], Any]:
    """The trial sees that the tensor shares the array, and keeps it alive."""
    empty, set_memory = paddle._C_ops.empty, paddle.base.core.DenseTensor.set

    def borrow(array: Any) -> Any:
        tensor = empty([0], paddle.float32, _PLACE)
        set_memory(tensor.get_tensor(), array, _PLACE, True)
        return tensor

    array = numpy.zeros((2, 3), "int32")
    tensor, alive = borrow(array), weakref.ref(array)
    found = tensor.data_ptr(), tuple(tensor.shape), tensor.dtype
    confirm(found == (array.ctypes.data, (2, 3), paddle.int32), "it does not share the array")
    del array
    confirm(alive() is not None, "it does not keep the array alive")
    return borrow


def _borrow(array: Any) -> Any:
    """Return a tensor over a contiguous NumPy array's memory."""
    if borrow := _setter():
        return borrow(array)
    return paddle.Tensor(value=array, place=_PLACE, zero_copy=True, stop_gradient=True)


def from_buffer(buffer: Buffer) -> Any:
    """A tensor over host memory of any layout and dtype."""
    span, dtype = buffer.span, getattr(paddle, buffer.dtype)
    if not span:  # It holds on to no memory, and so is safe.
        empty = Buffer(0, buffer.shape, None, buffer.dtype, owner=None)
        return paddle.from_dlpack(empty.capsule())
    if buffer.shape and buffer.c_ordered and buffer.dtype in _BORROWED:
        return _borrow(buffer.raw(writable=True).view(buffer.dtype))
    # Paddle can neither borrow nor stride every dtype, but it can do both for one of each width.
    size = buffer.itemsize
    if size == 16:
        carrier = buffer.dtype
    else:
        carrier = f"int{8 * size}"
    flat = Buffer(span.start, (len(span) // size,), None, carrier, owner=buffer.owner)
    tensor = _borrow(flat.raw(writable=True).view(carrier))
    tensor = tensor.as_strided(buffer.shape, [step // size for step in buffer.strides])
    if buffer.dtype == carrier:
        return tensor
    return tensor.view(dtype)
