"""Carrying one array across a bridge, and telling whether its memory is its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._buffer import dtype_name
from ._device import at
from ._errors import ExchangeError
from ._exchange import home, to
from ._foreign import source_of
from ._interfaces import CPU, Framework, Location


def carry(
    x: Any,
    target: Framework,
    narrowed: Mapping[str, str],
    where: Location | None = None,
    **options: Any,
) -> Any:
    """`to`, but outside autograd, and with integers ``narrowed`` if that loses nothing."""
    source = source_of(x)
    if source is None:
        return to(x, target.name)  # for its error
    if source.requires_grad(x):
        x = source.detach(x)
    origin = source.locate(x)
    if narrowed and (dtype := dtype_name(getattr(x, "dtype", None))) in narrowed:
        wide = to(x, "numpy")
        x, where, origin = wide.astype(narrowed[dtype]), where or home(target, origin), CPU
        if (x != wide).any():
            raise ExchangeError(
                f"these {dtype} values do not fit in {x.dtype}; use jax_enable_x64."
            )
    if where is not None and where != origin:
        options["device"] = at(where)
    return to(x, target.name, **options)


class Claims:
    """The memory that the arrays of one call have so far."""

    def __init__(self) -> None:
        self.spans: list[range] = []

    def add(self, x: Any) -> bool:
        """Whether each element has memory of its own, apart from all that were added before."""
        source = source_of(x)
        try:
            buffer = source.export(source.detach(x), None) if source else None
        except ExchangeError:
            buffer = None
        if buffer is None:  # it will be copied, or refused, anyway
            return True
        span = buffer.span
        apart = all(span.stop <= other.start or other.stop <= span.start for other in self.spans)
        self.spans.append(span)
        return apart and 0 not in buffer.strides and len(span) >= buffer.size * buffer.itemsize
