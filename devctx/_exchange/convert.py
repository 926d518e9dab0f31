"""`to` and `device_of`: their arguments, and the choice between a fast path and the full route."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .._blocks.device import Device, device_at, locate
from .._catalog import availability
from .._catalog.registry import registry
from .._errors import ExchangeError, shorten
from ..plugin import ANY, CAPSULE, DeviceLike, Framework, Shortcut
from . import routes, trees
from .foreign import source_of

#: By the ``framework`` argument and the array's type. A shortcut takes plain arrays only.
_shortcuts: dict[object, dict[type, Shortcut | None]] = {}


@registry.eager("devctx.to needs real memory: in compiled code, use devctx.bridge")
def to(
    x: Any,
    framework: str | ModuleType | None = None,
    *,
    device: DeviceLike | None = None,
    like: Any = None,
    copy: bool | None = None,
    readonly: bool = False,
    detach: bool = False,
) -> Any:
    """``x`` as an array of another framework, or on another device, sharing memory where safe.

    It can create a context on the device that the data goes to, and on no other.

    Args:
        x: An array, any DLPack producer, or dicts, lists and tuples of them.
        framework: A name or a module, which is imported if need be. By default, that of ``x``.
        device: Where the result goes. By default it stays where ``x`` is.
        like: An array that gives both framework and device.
        copy: None shares when that is safe, False shares or raises, and True copies.
        readonly: A promise not to write to the result, so that read-only memory can be shared.
        detach: Whether an array may leave its autograd graph.

    Raises:
        ExchangeError: If the array cannot be handed over as asked.

    Example:
        >>> import numpy
        >>> x = numpy.zeros(2)
        >>> devctx.to(x, "torch")[0] = 1
        >>> x
        array([1., 0.])
    """
    if device is None and like is None and (copy is None or copy is False):
        try:
            shortcut = _shortcuts[framework][type(x)]
        except (KeyError, TypeError):
            shortcut = _find_shortcut(framework, type(x))
        if shortcut is not None and (result := shortcut(x, readonly)) is not None:
            return result
    return _to(x, _options(framework, device, like, copy, readonly, detach))


def _find_shortcut(framework: object, cls: type) -> Shortcut | None:
    source = None if framework is None or issubclass(cls, trees.CONTAINERS) else registry.owner(cls)
    if source is None:
        return None
    target = registry.framework(framework)
    by_type = _shortcuts.setdefault(framework, {})
    if len(by_type) > 256:  # Some programs make types without end.
        by_type.clear()
    shortcut = by_type[cls] = _shortcut(source, target)
    return shortcut


def _shortcut(source: Framework, target: Framework) -> Shortcut | None:
    if source is target:
        return lambda x, readonly: None if source.requires_grad(x) else x
    if direct := source.exporter(target.name) or target.importer(source.name):
        return direct
    export, wrap = source.exporter(CAPSULE), target.importer(CAPSULE)
    if export is None or wrap is None:
        return None
    safe = target.keeps_readonly or not source.immutable

    def by_capsule(x: Any, readonly: bool) -> Any:
        capsule = export(x, readonly) if safe or readonly else None
        try:
            return None if capsule is None else wrap(capsule, readonly)
        except (RuntimeError, BufferError, ValueError):  # The full route will say what is wrong.
            return None

    return by_capsule


def _options(
    framework: object, device: Any, like: Any, copy: object, readonly: bool, detach: bool
) -> routes.Options:
    if not (copy is None or isinstance(copy, bool)):
        raise TypeError(f"copy is True, False or None, not {shorten(copy)}")
    if like is None:
        where = None if device is None else locate(device)
        target = None if framework is None else registry.framework(framework)
    elif framework is not None or device is not None:
        raise TypeError("like= gives both framework and device, so neither can be given with it")
    elif target := registry.owner(type(like)):
        where = locate(device_of(like))
    else:
        raise TypeError(f"like= takes an array of a known framework, not {shorten(like)}")
    if where is not None:
        availability.check(where)
    return routes.Options(target, where, copy, readonly, detach)


def _to(x: Any, options: routes.Options) -> Any:
    def leaf(x: Any) -> Any:
        source = source_of(x)
        return x if source is None else routes.convert(x, source, options)

    if isinstance(x, trees.CONTAINERS):
        return trees.map_leaves(leaf, x, once=True)
    if source := source_of(x):
        return routes.convert(x, source, options)
    raise TypeError(
        "to() takes an array, an object with __dlpack__, or a dict, list or tuple of them, "
        f"not {shorten(x)}"
    )


def device_of(array: Any) -> Device:
    """The device that an array lives on. Asking creates no context.

    Args:
        array: An array of any framework, or any DLPack producer.

    Example:
        >>> import torch
        >>> devctx.device_of(torch.empty(2, device="meta"))
        devctx.device('meta')
    """
    source = source_of(array)
    if source is None:
        raise TypeError(f"device_of() takes an array, not {shorten(array)}")
    where = source.locate(array)
    if where.index == ANY:
        raise ExchangeError(f"this {source.name} array is spread over several devices.")
    availability.runtime_of(where.kind, counted=False)
    return device_at(where)
