"""Carrying one array across a bridge."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .._base.buffer import dtype_name
from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.locations import Location
from .._base.registry import registry
from .._exchange.options import Options
from .._exchange.transfer import converting

Carrier = Callable[[Any], Any]
_carriers: dict[tuple[Any, ...], Carrier] = registry.new_cache()


def carrier(
    target: Framework,
    end: Framework,
    casts: Mapping[str, str],
    where: Location | None,
    *,
    copy: bool | None,
    readonly: bool,
) -> Carrier:
    """`to`, but outside autograd, and with integers cast to the width that ``end`` wants.

    ``end`` is ``target``, unless that only relays the arrays.
    """
    key = (target, end, *casts, where, copy, readonly)
    if found := _carriers.get(key):
        return found
    options = Options(target, where, copy, readonly, detach=True)
    plain = converting(options)
    casting = converting(options._replace(casts=(*casts.items(),)))

    def carry(x: Any) -> Any:
        if casts and (dtype := dtype_name(getattr(x, "dtype", None))) in casts:
            try:
                return casting(x)
            except ExchangeError as error:
                error.args = (f"{error} To keep {dtype}, {end.why_narrowed()}.",)
                raise
        if x is None:
            return None
        return plain(x)

    return _carriers.setdefault(key, carry)
