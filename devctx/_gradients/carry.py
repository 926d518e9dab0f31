"""Carrying one array across a bridge, and telling whether its memory is its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._blocks.device import device_at
from .._errors import ExchangeError
from .._exchange.convert import to
from .._exchange.foreign import source_of
from .._exchange.routes import landing_place
from ..plugin import CPU, Framework, Location, dtype_name


class Narrowing(NamedTuple):
    """The integer dtypes that a framework replaces with narrower ones, and how to stop that."""

    dtypes: Mapping[str, str]
    remedy: str

    @classmethod
    def of(cls, framework: Framework) -> Narrowing:
        return cls(framework.narrowed(), framework.why_narrowed())


def carry(
    x: Any,
    target: Framework,
    narrowing: Narrowing,
    where: Location | None = None,
    **options: Any,
) -> Any:
    """`to`, but outside autograd, and with integers narrowed if that loses nothing."""
    source, (narrowed, remedy) = source_of(x), narrowing
    if source is None:
        return to(x, target.name)  # This raises the usual error.
    if source.requires_grad(x):
        x = source.detach(x)
    origin = source.locate(x)
    if narrowed and (dtype := dtype_name(getattr(x, "dtype", None))) in narrowed:
        wide = to(x, "numpy")
        x, where, origin = wide.astype(narrowed[dtype]), where or landing_place(target, origin), CPU
        if (x != wide).any():
            raise ExchangeError(f"these {dtype} values do not fit in {x.dtype}; {remedy}.")
    if where is not None and where != origin:
        options["device"] = device_at(where)
    return to(x, target.name, **options)


class Footprint:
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
        if buffer is None:  # It will be copied, or refused, anyway.
            return True
        span = buffer.span
        apart = all(span.stop <= other.start or other.stop <= span.start for other in self.spans)
        self.spans.append(span)
        return apart and 0 not in buffer.strides and len(span) >= buffer.size * buffer.itemsize
