"""The ``dtype`` of `to`: what it names, and who makes each cast.

A cast has to give the same values by whichever route. NumPy's are taken as the right ones, so a
framework may cast only where it is known to agree with NumPy, and where no value needs a check. Any
other cast is made and checked by NumPy.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .._base import installed
from .._base.buffer import DTYPES, dtype_name
from .._base.errors import ExchangeError, shorten, suggest
from .._base.framework import Framework
from .._base.locations import ANY, CPU, Location
from .._base.registry import registry
from .options import Casts, Options, refuse_copy
from .places import can_use, current_for, host_framework, on_host, one_device
from .transfer import convert, hand_on

#: Each kind, with how the names of its dtypes begin.
_KINDS = {"floating": r"b?float\d", "integer": r"u?int\d", "complex": r"complex\d"}
#: The classes of Python's and NumPy's that are not called by the name of their dtype or kind.
_CLASSES = {"int": "int64", "float": "float64", "complex": "complex128", "bool_": "bool"}
_CLASSES |= {"longlong": "int64", "ulonglong": "uint64", "complexfloating": "complex"}
#: The bits of each float's significand, but for the float8s, which round even 8-bit integers.
_PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_PRECISION |= {"complex64": 24, "complex128": 53}


def parse(dtype: Any) -> Casts:
    """The ``dtype`` argument, as pairs of names."""
    try:
        if type(dtype) is str or not isinstance(dtype, Mapping):
            return ((None, _name(dtype)),)
        return tuple([(_name(old, is_key=True), _name(new)) for old, new in dtype.items()])
    except TypeError:
        raise TypeError(
            "dtype is a name, a framework's dtype, or a mapping of one to another, "
            f"not {shorten(dtype)}"
        ) from None


@lru_cache(256, typed=True)
def _name(dtype: Any, *, is_key: bool = False) -> str:
    """NumPy's name for any framework's dtype, or for a Python type. A key may name a kind."""
    is_class = isinstance(dtype, type)
    if registry.owner(type(dtype)):  # It is an array, which must not be printed.
        raise TypeError
    name = dtype_name(_CLASSES.get(dtype.__name__, dtype.__name__) if is_class else dtype).strip()
    if name in DTYPES or (is_key and name in _KINDS):
        return name
    if not (is_class or isinstance(dtype, str) or hasattr(dtype, "itemsize")):
        raise TypeError
    raise ValueError(
        f"{shorten(name)} is not a dtype that devctx can cast to.{suggest(name, DTYPES)} Give a "
        "name with its width, such as 'float32', or a framework's own dtype. As the key of a "
        "mapping, 'floating', 'integer' and 'complex' stand for all of a kind."
    )


@lru_cache(256)
def new_dtype(casts: Casts, old: str) -> str:
    """A dtype's own entry comes before that of its kind.

    A kind goes by the name, so that a dtype which devctx cannot cast, such as int4, is refused,
    and is not passed over.
    """
    table = dict(casts)
    kinds = [kind for kind, pattern in _KINDS.items() if re.match(pattern, old)]
    return next((table[key] for key in (old, *kinds, None) if key in table), old)


def convert_dtype(
    x: Any,
    source: Framework,
    origin: Location,
    target: Framework,
    where: Location,
    options: Options,
) -> Any:
    """Cast an array on its way to the target, or return None if its dtype is to stay."""
    old = source.dtype_of(x)
    if (new := new_dtype(options.casts, old)) == old:
        return None
    if old not in DTYPES:
        raise ExchangeError(f"devctx cannot cast dtype {old}. Use {source.name}'s means.")
    refuse_copy(options, f"it has to be cast from {old} to {new}")
    caster, place, is_native = _caster(source, origin, target, where, old, new)
    x = convert(x, source, Options(caster, place, borrows=True))
    exact, result = options.exact and may_round(old, new), None
    if (is_native and not exact) or place.kind == "meta":
        with current_for(caster, place, caster, place):
            result = caster.cast_array(x, new)
    if result is None:
        host = host_framework()
        values = convert(x, caster, Options(host, CPU, detach=True, borrows=True))
        values = host.cast_checked(values, new, exact=exact)
        result = caster._inherit(hand_on(values, host, caster, one_device(place)), x)
    return hand_on(result, caster, target, where)


@registry.cached
def _caster(
    source: Framework, origin: Location, target: Framework, where: Location, old: str, new: str
) -> tuple[Framework, Location, bool]:
    """Who casts, where, and whether by itself. If either end is the host, it is there."""
    place = where if on_host(where) and not on_host(origin) else origin
    if origin.kind == "meta" or (target is source and place.index == ANY):
        return source, origin, rounds_alike(old, new) and source.can_cast(old, new, origin)
    place = one_device(place)
    xp = registry.runtimes[place.kind].array_framework
    for each in (target, source, *(x for x in registry.frameworks() if x.name == xp)):
        if can_use(each, place.kind) and rounds_alike(old, new) and each.can_cast(old, new, place):
            return each, place, True
    # NumPy has to cast. Within one framework that is done in passing, which keeps a gradient.
    if target is source and can_use(source, place.kind):
        return source, place, False
    return host_framework(), CPU, False


def may_round(old: str, new: str) -> bool:
    """Whether a cast could turn an integer into another number, short of an overflow."""
    return "int" in old and "int" not in new and DTYPES[old][1] > _PRECISION.get(new, 0)


def rounds_alike(old: str, new: str) -> bool:
    """Whether every value fits, and every framework gives NumPy's result."""
    if "complex32" in (old, new):  # Only torch has it.
        return True
    if "complex" in old:
        return "complex" in new
    if "int" in new and old != "bool":
        loses_sign = old.startswith("int") and new.startswith("uint")
        return "int" in old and DTYPES[new][1] > DTYPES[old][1] and not loses_sign
    if "int" in old and ("float8" in new or new == "float16"):
        return new == "float16" and old in ("int8", "uint8", "int16")
    # Frameworks differ on whether a float8 saturates, and on whether to round by way of float32.
    if "float8" in new or ("float16" in new and old != "float32" and DTYPES[old][1] > 16):
        has_numpy = installed.can_use_as_installed("numpy", CPU.kind)
        return not (has_numpy and host_framework().can_cast(old, new, CPU))
    return True
