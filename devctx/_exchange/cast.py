"""The ``dtype`` of `to`: what it names, and which casts may be left to any framework.

A cast has to give the same values by whichever route. NumPy's are taken as the right ones, so a
framework may cast only where it is known to agree with NumPy, and where no value needs a check. Any
other cast is made and checked by NumPy.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from .._base import availability
from .._base.buffer import DTYPES, dtype_name
from .._base.errors import shorten, suggest
from .._base.framework import Framework
from .._base.locations import ANY, CPU, Location
from .._base.registry import registry
from .foreign import host_framework
from .options import Casts
from .places import can_use, on_host, one_device

#: Each kind, with how the names of its dtypes begin.
_KINDS = {"floating": r"b?float\d", "integer": r"u?int\d", "complex": r"complex\d"}
_OF_PYTHON = {"int": "int64", "float": "float64", "complex": "complex128", "bool_": "bool"}
_OF_PYTHON |= {"longlong": "int64", "ulonglong": "uint64"}  # NumPy has these besides.
#: NumPy's abstract classes, which stand for the kinds as well.
_OF_NUMPY = {"floating": "floating", "integer": "integer", "complexfloating": "complex"}
#: The bits of each float's significand, but for the float8s, which round even 8-bit integers.
_PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_PRECISION |= {"complex64": 24, "complex128": 53}


def parse(dtype: Any) -> Casts:
    """The ``dtype`` argument, as pairs of names."""
    try:
        if type(dtype) is str or not (type(dtype) is dict or isinstance(dtype, Mapping)):
            return ((None, _name(dtype)),)
        return _pairs(*dtype, *dtype.values())
    except TypeError:
        raise TypeError(
            "dtype is a name, a framework's dtype, or a mapping of one to another, "
            f"not {shorten(dtype)}"
        ) from None


@lru_cache(256, typed=True)
def _pairs(*olds_then_news: Any) -> Casts:
    """A mapping's keys and values come flat, so that they can be the cache's key."""
    count = len(olds_then_news) // 2
    olds, news = map(_key, olds_then_news[:count]), map(_name, olds_then_news[count:])
    return tuple(zip(olds, news, strict=True))


def _key(old: Any) -> str:
    """A key of the mapping, which may also stand for a whole kind."""
    if isinstance(old, str) and old.strip().lower() in _KINDS:
        return old.strip().lower()
    if isinstance(old, type) and old.__name__ in _OF_NUMPY:
        return _OF_NUMPY[old.__name__]
    return _name(old, "As a key, 'floating', 'integer' and 'complex' stand for all of a kind.")


@lru_cache(256, typed=True)
def _name(dtype: Any, advice: str = "") -> str:
    """NumPy's name for any framework's dtype, or for a Python type."""
    name = dtype
    if isinstance(dtype, type):
        name = _OF_PYTHON.get(dtype.__name__, dtype.__name__)
    if registry.owner(type(dtype)) or (name := dtype_name(name).strip()) not in DTYPES:
        if not isinstance(dtype, (str, type)) and not hasattr(dtype, "itemsize"):
            raise TypeError
        raise ValueError(
            f"{shorten(name)} is not a dtype that devctx can cast to.{suggest(str(name), DTYPES)} "
            f"Give a name with its width, such as 'float32', or a framework's own dtype. {advice}"
            .rstrip()
        )  # fmt: skip
    return str(name)


@lru_cache(256)
def kind_of(dtype: str) -> str | None:
    """Return "floating", "integer" or "complex" for a dtype, or None for any other.

    It goes by the name, so that a dtype which devctx cannot cast, such as int4, is refused, and is
    not passed over.
    """
    for kind, pattern in _KINDS.items():
        if re.match(pattern, dtype):
            return kind
    return None


@lru_cache(256)
def new_dtype(casts: Casts, old: str) -> str:
    """A dtype's own entry comes before that of its kind."""
    table = dict(casts)
    return table.get(old) or table.get(kind_of(old)) or table.get(None, old)


@registry.cached
def caster(
    source: Framework, origin: Location, target: Framework, where: Location, old: str, new: str
) -> tuple[Framework, Location]:
    """Who casts, and where. If either end is the host, it is there."""
    place = where if on_host(where) and not on_host(origin) else origin
    if origin.kind == "meta" or (target is source and place.index == ANY):
        return source, origin
    place = one_device(place)
    xp = registry.runtimes[place.kind].array_framework
    for framework in (target, source, *(x for x in registry.frameworks() if x.name == xp)):
        if can_use(framework, place.kind) and is_left_to(framework, place, old, new):
            return framework, place
    # NumPy has to cast. Within one framework that is done in passing, which keeps a gradient.
    if target is source and can_use(source, place.kind):
        return source, place
    return host_framework(), CPU


@registry.cached
def is_left_to(framework: Framework, where: Location, old: str, new: str) -> bool:
    """Whether a framework may cast by itself, with no look at the values."""
    return rounds_alike(old, new) and framework.can_cast(old, new, where)


def may_round(old: str, new: str) -> bool:
    """Whether a cast could turn an integer into another number, short of an overflow."""
    if kind_of(old) != "integer" or kind_of(new) == "integer":
        return False
    return DTYPES[old][1] > _PRECISION.get(new, 0)


def rounds_alike(old: str, new: str) -> bool:
    """Whether every value fits, and every framework gives NumPy's result."""
    if "complex32" in (old, new):
        return True  # Only torch has it.
    if not _always_fits(old, new):
        return False
    # Frameworks differ on whether a float8 saturates, and on whether to round by way of float32.
    rounds_twice = DTYPES[new][1] == 16 and old != "float32" and DTYPES[old][1] > 16
    if "float8" in new or (rounds_twice and kind_of(new) == "floating"):
        has_numpy = availability.can_use_as_installed("numpy", CPU.kind)
        return not (has_numpy and host_framework().can_cast(old, new, CPU))
    return True


def _always_fits(old: str, new: str) -> bool:
    """Whether no value of the old dtype is out of the new one's range."""
    if kind_of(old) == "complex":
        return kind_of(new) == "complex"
    if kind_of(old) == "floating":
        return kind_of(new) != "integer"
    if kind_of(old) == "integer" and kind_of(new) == "integer":
        loses_sign = new.startswith("u") and not old.startswith("u")
        return DTYPES[new][1] > DTYPES[old][1] and not loses_sign
    if kind_of(old) == "integer" and new == "float16":
        return old in ("int8", "uint8", "int16")
    return old == "bool" or "float8" not in new
