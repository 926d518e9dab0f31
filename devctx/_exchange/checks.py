"""Checking what the importer of a plug-in, or of a bare module, makes of a `Buffer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.buffer import Buffer
from .._base.errors import CopyNeeded, DevctxError, ExchangeError
from .._base.framework import Framework
from .._base.locations import Location, Stream
from .options import Options, refuse_copy
from .places import on_host


def checked(
    importer: Callable[[Buffer, Location], Any],
    buffer: Buffer,
    target: Framework,
    where: Location,
    options: Options,
) -> Any:
    """Return what the importer gives, unless that has another dtype, shape or layout."""
    if not (buffer.shape or target.has_0d):
        raise ExchangeError(f"{target.name} has no 0-d arrays. Reshape it to one element first.")
    try:
        result = importer(buffer, where)
    except (DevctxError, MemoryError):
        raise
    except Exception as error:
        if not buffer.c_ordered:
            raise CopyNeeded(f"{target.name} refuses its layout") from error
        advice = "" if on_host(where) else " Try device='cpu'."
        raise ExchangeError(f"{target.name} refused the array: {error}.{advice}") from error
    stream = None if on_host(where) else target.stream(where)
    try:
        found = target.export(result, stream and Stream(*stream[:2]))
    except ExchangeError:  # It cannot be looked into.
        return result
    if (found.dtype, found.shape) != (buffer.dtype, buffer.shape):
        raise ExchangeError(
            f"{target.name} would turn {buffer.dtype} of shape {buffer.shape} into "
            f"{found.dtype} of shape {found.shape}. Pass a dtype that it has."
        )
    if buffer.size and found.pointer != buffer.pointer:
        refuse_copy(options, f"{target.name} copies it")
    elif found.strides != buffer.strides:
        raise CopyNeeded(f"{target.name} misreads its strides")
    return result
