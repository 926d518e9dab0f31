"""``__cuda_array_interface__``, read as a `Buffer`."""

from __future__ import annotations

from typing import Any

import numpy

from .._base.buffer import Buffer, gpu_buffer
from .._base.errors import ExchangeError
from .._base.registry import registry
from . import driver, streams


def read(x: Any) -> Buffer:
    """Describe the memory, and the stream that a consumer has to wait for."""
    facts, what = x.__cuda_array_interface__, f"this {type(x).__name__}"
    try:
        (pointer, readonly), shape = facts["data"], tuple(facts["shape"])
        dtype, strides = numpy.dtype(facts["typestr"]), facts.get("strides")
    except (KeyError, TypeError, ValueError) as error:
        raise ExchangeError(f"{what} has a faulty __cuda_array_interface__: {error!r}") from None
    if facts.get("mask") is not None:
        raise ExchangeError(f"{what} would lose its mask. Fill its missing values first.")
    if pointer or 0 not in shape:
        gpu = driver.gpu_of(pointer)
    else:  # An empty array does not say where it is, so it is put where that costs no context.
        gpu, in_use = registry.gpu.current(), registry.gpu.in_use()
        if in_use and gpu not in in_use:
            gpu = in_use[0]
    buffer = gpu_buffer(x, pointer or 0, shape, strides and tuple(strides), dtype, gpu)
    buffer.readonly = bool(readonly)
    if (handle := facts.get("stream")) is not None:
        producer = streams.from_protocol(gpu, handle)
        buffer.make_ready = lambda then: streams.order(producer, streams.from_protocol(gpu, then))
    return buffer
