"""The ``dtype`` of `to`: what it names, and the cast itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

from .._catalog import availability
from .._catalog.registry import registry
from .._containers.leaves import FOREIGN, host_framework
from .._errors import ExchangeError, shorten, suggest
from ..plugin import ANY, CPU, DTYPES, Framework, dtype_name
from . import transfer as routes
from .transfer import Casts, Options

Move = Callable[[Any, Options], Any]
_OF_PYTHON = {"int": "int64", "float": "float64", "complex": "complex128"}
_OF_PYTHON |= {"longlong": "int64", "ulonglong": "uint64"}  # NumPy has these besides.


def parse(dtype: Any) -> Casts:
    try:
        if not isinstance(dtype, Mapping):
            return ((None, _name(dtype)),)
        return tuple([(_name(old), _name(new)) for old, new in dtype.items()])
    except TypeError:
        raise TypeError(
            "dtype is a name, a framework's dtype, or a mapping of one to another, "
            f"not {shorten(dtype)}"
        ) from None


@lru_cache(256, typed=True)
def _name(dtype: Any) -> str:
    name = _OF_PYTHON.get(dtype.__name__, dtype.__name__) if isinstance(dtype, type) else dtype
    if registry.owner(type(dtype)) or (name := dtype_name(name)) not in DTYPES:
        if not isinstance(dtype, (str, type)) and not hasattr(dtype, "itemsize"):
            raise TypeError
        raise ValueError(
            f"{shorten(name)} is not a dtype that devctx can cast to.{suggest(str(name), DTYPES)} "
            "Give a name with its width, such as 'float32', or a framework's own dtype."
        )
    return str(name)


def convert(
    x: Any, source: Framework, casts: Mapping[str | None, str], options: Options, move: Move
) -> Any:
    """One array, cast if ``casts`` say so. ``move`` does all the rest, as ``options`` say."""
    if source is FOREIGN:  # Only an export would tell its dtype, and some can be exported once.
        source = routes.xp_of(source.locate(x))
        x = move(x, Options(source, None, options.copy and None, options.readonly))
    old = dtype_name(x.dtype) if hasattr(x, "dtype") else source.export(x, None).dtype
    new = casts.get(old) or casts.get(None, old)
    if new == old:
        return move(x, options)
    if old not in DTYPES:
        raise ExchangeError(f"devctx cannot cast dtype {old}. Use {source.name}'s own means.")
    routes.refuse_copy(options.copy, f"it has to be cast from {old} to {new}")
    x = routes.leave_graph(x, source, options)
    origin = source.locate(x)
    target, where = routes.destination(source, origin, options)
    final = Options(target, None if where.index == ANY else where, readonly=options.readonly)

    def on_host() -> Any:
        return move(x, Options(host_framework(), CPU, readonly=True, detach=True))

    cast = None
    if _may_not_fit(old, new) and origin.kind != "meta":
        cast = host_framework().cast_checked(on_host(), new)
        if source.requires_grad(x) or origin.index == ANY:  # NumPy's result has lost something.
            cast = None
    elif routes.on_host(where) and target is not source and source.immutable:
        cast = host_framework().cast_array(on_host(), new)  # The source would compile its cast.
    elif target is not source and source.immutable:  # The cast is then the target's own copy.
        with routes.working(target, where):
            cast = target.cast_array(move(x, final._replace(readonly=True)), new)
    elif routes.on_host(where) and not routes.on_host(origin) and origin.index != ANY:
        source = source if availability.can_use(source, CPU.kind) else host_framework()
        x, origin = move(x, Options(source, CPU)), CPU
    if cast is None:
        with routes.working(source, origin):
            cast = source.cast_array(x, new)
    if cast is None and not source.requires_grad(x):
        cast = host_framework().cast_array(on_host(), new)
    if cast is None and target is not source:
        with routes.working(target, where):
            cast = target.cast_array(move(x, final), new)
    if cast is None:
        raise ExchangeError(
            f"neither {source.name} nor NumPy can cast this array from {old} to {new}. "
            "NumPy cannot keep a gradient, and needs ml_dtypes for bfloat16 and float8."
        )
    # The cast is the copy that was asked for, unless it could not be written to.
    return move(cast, final._replace(copy=True) if options.copy and source.immutable else final)


@cache
def _may_not_fit(old: str, new: str) -> bool:
    """Whether a cast could do more to a value than round it."""
    if "complex" in old and "complex" not in new:
        return True
    if "int" not in new:
        return "int" in old and DTYPES[new][1] <= 16 and new != "bool" and new != "bfloat16"
    if "int" not in old:
        return old != "bool"
    return DTYPES[new][1] <= DTYPES[old][1] or (new[0], old[0]) == ("u", "i")
