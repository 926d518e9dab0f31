"""Carrying one array across a bridge, and telling whether its memory is its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._catalog.registry import registry
from .._errors import ExchangeError
from .._exchange.converter import converter_for
from .._exchange.steps import Options
from ..plugin import Framework, Location, dtype_name

Carrier = Callable[[Any], Any]
_carriers: dict[tuple[Any, ...], Carrier] = registry.new_cache()


def carrier(
    target: Framework,
    end: Framework,
    narrowed: Mapping[str, str],
    where: Location | None,
    copy: bool | None,
    readonly: bool,
) -> Carrier:
    """`to`, but outside autograd, and with integers narrowed if that loses nothing.

    ``end`` is the framework that narrows them, which is ``target`` unless that only relays arrays.
    """
    key = (target, end, bool(narrowed), where, copy, readonly)
    if found := _carriers.get(key):
        return found
    options = Options(target, where, copy, readonly, detach=True)
    plain = converter_for(options)
    casting = converter_for(options._replace(casts=(*narrowed.items(),)))

    def carry(x: Any) -> Any:
        if narrowed and (dtype := dtype_name(getattr(x, "dtype", None))) in narrowed:
            try:
                return casting.convert(x)
            except ExchangeError as error:
                error.args = (f"{error} To keep {dtype}, {end.why_narrowed()}.",)
                raise
        return None if x is None else plain.convert(x)

    return _carriers.setdefault(key, carry)


def entangled(framework: Framework, results: Sequence[Any], others: Sequence[Any]) -> Sequence[int]:
    """The positions of the results that need a copy, if each element is to have its own memory."""
    spans, found = [], []
    for position, x in enumerate([*results, *others]):
        if x is not None:
            start, stop, apart = framework.footprint(x)
            if not apart and position < len(results):
                found.append(position)
            elif start < stop:
                spans.append((start, stop, position))
    end = 0
    group: list[int] = []
    for start, stop, position in [*sorted(spans), (2**64, 0, 0)]:
        if start >= end:
            if len(group) > 1:  # If all are results, the first can stay.
                own = sorted(each for each in group if each < len(results))
                found += own[len(own) == len(group) :]
            group = []
        end = max(end, stop)
        group.append(position)
    return found
