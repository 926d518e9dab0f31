"""``__cuda_array_interface__``, read as a `Buffer`."""

from __future__ import annotations

import sys
from typing import Any

from .._base.buffer import Buffer
from .._base.errors import ExchangeError
from . import driver, streams
from .switch import local

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def read(x: Any) -> Buffer:
    """Describe the memory, and the stream that a consumer has to wait for."""
    facts, what = x.__cuda_array_interface__, f"this {type(x).__name__}"
    try:
        (pointer, readonly), shape = facts["data"], tuple(facts["shape"])
        dtype, strides = _dtype(facts["typestr"]), facts.get("strides")
    except (KeyError, TypeError, ValueError) as error:
        raise ExchangeError(f"{what} has a faulty __cuda_array_interface__: {error!r}") from None
    if facts.get("mask") is not None:
        raise ExchangeError(f"{what} would lose its mask. Fill its missing values first.")
    if 0 in shape and not pointer:
        gpu = _any_gpu()
    else:
        gpu = driver.gpu_of(pointer)
    options = {"owner": x, "device": (2, gpu), "readonly": bool(readonly)}
    buffer = Buffer(pointer or 0, shape, strides and tuple(strides), dtype, **options)
    if (handle := facts.get("stream")) is not None:
        producer = streams.from_protocol(gpu, handle)
        buffer.make_ready = lambda then: streams.order(producer, streams.from_protocol(gpu, then))
    return buffer


def _any_gpu() -> int:
    """An empty array does not say where it is, so it is put where that costs no context."""
    current = local.switch.current()
    if not driver.started():
        return current
    return next(filter(driver.has_context, [current, *range(driver.count())]), current)


def _dtype(typestr: str) -> str:
    """NumPy's name, or the text itself if `Buffer` is to refuse it."""
    order, kind, size = typestr[0], typestr[1], typestr[2:]
    if typestr[1:] == "b1":
        return "bool"
    swapped = order == {"little": ">", "big": "<"}[sys.byteorder] and size != "1"
    if kind in _KINDS and not swapped:
        return f"{_KINDS[kind]}{8 * int(size)}"
    return typestr
