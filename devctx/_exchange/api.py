"""`to`, and the checking of its arguments.

A hand-over takes about a microsecond, and checking its arguments takes several. So arguments that
have passed once are mapped straight to their `Options`, and to a direct route for each type.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cache
from types import ModuleType
from typing import Any

from .._base import availability
from .._base.availability import locate
from .._base.errors import InvalidDeviceError, UnknownFrameworkError, shorten
from .._base.framework import Framework
from .._base.loading import part
from .._base.locations import DeviceLike, Location
from .._base.registry import registry
from .foreign import XP, Consumer
from .leaves import sparse_owner
from .options import Options
from .transfer import Routes, convert_and_note

#: By the ``framework`` argument if it is the only one, and otherwise by all of them.
_known: dict[object, tuple[Options, Routes]] = registry.new_cache()
_known_in_full: dict[object, tuple[Options, Routes]] = registry.new_cache()
_consumer_of = cache(Consumer)
_owners = registry.owners


@registry.eager("devctx.to needs real memory: in compiled code, use devctx.bridge")
def to(
    x: Any,
    framework: str | ModuleType | None = None,
    *,
    device: DeviceLike | None = None,
    like: Any = None,
    dtype: Any = None,
    copy: bool | None = None,
    non_blocking: bool = False,
    readonly: bool = False,
    detach: bool = False,
    skip: Hashable | Iterable[Hashable] = (),
) -> Any:
    """``x`` as an array of another framework, or on another device, sharing memory where safe.

    It can create a context on the device that the data goes to, and on no other.

    Args:
        x: An array, a sparse matrix, an object with an array protocol, or a container of those.
        framework: A name or a module, which is imported if need be. By default, that of ``x``.
            ``"xp"`` is NumPy on the host, and CuPy on a GPU.
        device: Where the result goes. By default it stays where ``x`` is.
        like: An array that gives both framework and device.
        dtype: A name or any framework's dtype, or a mapping from old dtypes to new ones. The keys
            ``"floating"``, ``"integer"`` and ``"complex"`` stand for all of a kind.
        copy: None shares when that is safe, False shares or raises, and True copies.
        non_blocking: Whether the host may go on while pinned memory is copied to a GPU.
        readonly: A promise that nobody writes to the memory, so that it can always be shared.
        detach: Whether an array may leave its autograd graph. With gradient mode off, it may.
        skip: The keys or field names whose values are left alone, at any depth.

    Raises:
        ExchangeError: If an array cannot be handed over as asked.

    Example:
        >>> import numpy
        >>> x = numpy.zeros(2)
        >>> devctx.to(x, "torch")[0] = 1
        >>> x
        array([1., 0.])
    """
    # Checking the arguments takes longer than a hand-over, so those that have passed are looked up.
    try:
        if device is like is dtype is copy is None and not (readonly or detach or non_blocking):
            options, routes = _known[framework]
        else:
            owner = None if like is None else _owners[type(like)]
            options, routes = _known_in_full[
                framework,
                None if device is None else locate(device),
                owner,
                None if like is None else owner.locate(like),  # type: ignore[union-attr]
                None if dtype is None else part("_exchange.cast").parse(dtype),
                copy if copy is None or type(copy) is bool else "",  # 1 must not pass for True.
                non_blocking,
                readonly,
                detach,
            ]
    except (KeyError, TypeError, AttributeError, InvalidDeviceError):
        options = None
    if options is None:
        flags = non_blocking, readonly, detach
        options, routes = _parse_options(framework, device, like, dtype, copy, *flags)
    route = routes.get(type(x))
    if route is not None and (result := route(x)) is not None:
        return result
    if source := _owners.get(type(x)) or registry.owner(type(x)):
        return convert_and_note(x, source, options, routes)
    return part("_exchange.containers.batches").convert_anything(x, options, routes, skip)


def _parse_options(
    framework: Any, device: Any, like: Any, dtype: Any, copy: Any, *flags: bool
) -> tuple[Options, Routes]:
    """Check the arguments, and keep the result under the key that `to` will look for."""
    if not (copy is None or isinstance(copy, bool)):
        raise TypeError(f"copy is True, False or None, not {shorten(copy)}")
    wanted = None if dtype is None else part("_exchange.cast").parse(dtype)
    if like is None:
        where = None if device is None else locate(device)
        target = None if framework is None else _target(framework)
        key = (framework, where, None, None, wanted, copy, *flags)
    elif framework is not None or device is not None:
        raise TypeError("like= gives both framework and device, so neither can be given with it")
    else:
        target, where = _like(like)
        key = (None, None, target, where, wanted, copy, *flags)
    # A device that is in use stays there. One that is not may yet be hidden.
    is_lasting = where is None or availability.check(where).is_initialized(where.index)
    non_blocking, readonly, detach = map(bool, flags)
    options = Options(target, where, copy, readonly, detach, non_blocking, wanted or ())
    known: tuple[Options, Routes] = options, {}
    if device is like is dtype is copy is None and not any(flags):
        _known[framework] = known
    elif is_lasting:
        _known_in_full[key] = known
    return known


def _target(spec: object) -> Framework:
    """A framework by its name or module, or else any module that has ``from_dlpack``."""
    if isinstance(spec, str) and spec.strip().lower() == "xp":
        return XP
    try:
        return registry.framework(spec)
    except UnknownFrameworkError as error:
        if module := registry.dlpack_module(spec):
            return _consumer_of(module)
        if isinstance(spec, str) and (
            runtime := registry.runtime(spec.strip().lower().split(":")[0])
        ):
            error.args = (
                f"{shorten(spec)} is not a framework, but a {runtime.kind} device. "
                f"Pass it as device={shorten(spec)}.",
            )
        raise


def _like(like: Any) -> tuple[Framework, Location]:
    """The framework and the device of an array."""
    from .locating import device_of

    target = registry.owner(type(like)) or sparse_owner(like)
    if target is None and hasattr(like, "__array_namespace__"):
        target = _target(module := like.__array_namespace__())
        if isinstance(target, Consumer):
            target = Consumer(module, getattr(like, "device", None))
    if target is None:
        raise TypeError(f"like= takes an array of a known framework, not {shorten(like)}")
    return target, locate(device_of(like))
