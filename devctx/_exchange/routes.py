"""`to`: handing arrays from one framework, or device, to another."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple

from . import _availability, _registry, _tree
from ._buffer import Buffer
from ._device import Device, at, locate
from ._errors import CopyNeeded, ExchangeError, shorten, warn_once
from ._foreign import FOREIGN, source_of
from ._interfaces import ANY, CPU, Framework, Location, Shortcut
from ._spelling import spell
from ._undo import undoing

#: By the ``framework`` argument and the array's type. A shortcut takes plain arrays only.
_shortcuts: dict[object, dict[type, Shortcut | None]] = {}


class Options(NamedTuple):
    target: Framework | None = None
    where: Location | None = None
    copy: bool | None = None
    readonly: bool = False
    detach: bool = False


@_registry.eager("devctx.to needs real memory: in compiled code, use devctx.bridge")
def to(
    x: Any,
    framework: str | ModuleType | None = None,
    *,
    device: object = None,
    like: Any = None,
    copy: bool | None = None,
    readonly: bool = False,
    detach: bool = False,
) -> Any:
    """``x`` as an array of another framework, or on another device, sharing memory where safe.

    ``x`` is an array, any DLPack producer, or dicts, lists and tuples of them. ``like`` takes
    framework and device from another array. ``copy=None`` shares when that is safe, ``False``
    shares or raises, and ``True`` copies. ``readonly=True`` promises not to write to the result,
    and ``detach=True`` lets an array leave its autograd graph.

    Only the devices that the data is on, or goes to, are initialised.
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
    source = (
        None if framework is None or issubclass(cls, _tree.CONTAINERS) else _registry.owner(cls)
    )
    if source is None:
        return None
    target = _registry.framework(framework)
    by_type = _shortcuts.setdefault(framework, {})
    if len(by_type) > 256:  # some programs make types without end
        by_type.clear()
    shortcut = by_type[cls] = _shortcut(source, target)
    return shortcut


def _shortcut(source: Framework, target: Framework) -> Shortcut | None:
    if source is target:
        return lambda x, readonly: None if source.requires_grad(x) else x
    pair = source.name, target.name
    if direct := source.shortcut(*pair) or target.shortcut(*pair):
        return direct
    if type(target).from_plain_capsule is Framework.from_plain_capsule:
        return None
    export, wrap = source.plain_capsule, target.from_plain_capsule
    safe = target.keeps_readonly or not source.immutable

    def by_capsule(x: Any, readonly: bool) -> Any:
        capsule = export(x) if safe or readonly else None
        try:
            return None if capsule is None else wrap(capsule)
        except (RuntimeError, BufferError, ValueError):  # the full route will say what is wrong
            return None

    return by_capsule


def _options(
    framework: object, device: object, like: Any, copy: object, readonly: bool, detach: bool
) -> Options:
    if not (copy is None or isinstance(copy, bool)):
        raise TypeError(f"copy is True, False or None, not {shorten(copy)}")
    if like is None:
        where = None if device is None else locate(device)
        target = None if framework is None else _registry.framework(framework)
    elif framework is not None or device is not None:
        raise TypeError("like= gives both framework and device, so neither can be given with it")
    elif target := _registry.owner(type(like)):
        where = locate(device_of(like))
    else:
        raise TypeError(f"like= takes an array of a known framework, not {shorten(like)}")
    if where is not None:
        _availability.check(where)
    return Options(target, where, copy, readonly, detach)


def _to(x: Any, options: Options) -> Any:
    def leaf(x: Any) -> Any:
        source = source_of(x)
        return x if source is None else convert(x, source, options)

    if isinstance(x, _tree.CONTAINERS):
        return _tree.map_leaves(leaf, x, once=True)
    if source := source_of(x):
        return convert(x, source, options)
    raise TypeError(
        "to() takes an array, an object with __dlpack__, or a dict, list or tuple of them, "
        f"not {shorten(x)}"
    )


def device_of(array: Any) -> Device:
    """The device that an array lives on. Asking initialises nothing."""
    source = source_of(array)
    if source is None:
        raise TypeError(f"device_of() takes an array, not {shorten(array)}")
    where = source.locate(array)
    if where.index == ANY:
        raise ExchangeError(f"this {source.name} array is spread over several devices.")
    _availability.runtime_of(where.kind, counted=False)
    return at(where)


def convert(x: Any, source: Framework, options: Options) -> Any:
    """One array, by the route that checks everything."""
    target, where, copy, readonly, detach = options
    if source.requires_grad(x):
        if detach:
            x = source.detach(x)
        elif target not in (None, source):
            raise ExchangeError(
                f"this {source.name} array requires gradients, which {target.name} would lose. "
                "Pass detach=True, or keep them with devctx.bridge."
            )
    origin = source.locate(x)
    if target in (None, source):
        return _move(x, source, origin, where or origin, copy)
    if origin.index == ANY:
        _refuse_copy(copy, "it is spread over several devices")
        origin = Location(origin.kind, 0)
        x, copy = source.copy(x, origin), None
    if where is None:
        where = home(target, origin)
    else:
        _check_reach(target, where)
    if _on_host(origin) and _on_host(where):
        return _wrap_on_host(_host_buffer(x, source, copy), target, where, copy, readonly)
    if origin == where:
        return _share_on_device(x, source, target, where, copy, readonly)
    _refuse_copy(copy, f"it has to move from {spell(origin)} to {spell(where)}")
    if _on_host(origin):
        return target.upload(_host_buffer(x, source), where)
    if not _on_host(where) and _reaches(target, origin):
        return target.copy(_share_on_device(x, source, target, origin, None, True), where)
    with _selected(origin):
        buffer = source.download(x)
    if not _on_host(where):
        return target.upload(buffer, where)
    return _wrap_on_host(buffer, target, where, None, readonly)


def _move(x: Any, owner: Framework, origin: Location, where: Location, copy: bool | None) -> Any:
    """Within one framework, so that whatever it can represent is kept."""
    if owner is FOREIGN:
        if where != origin or copy:
            raise TypeError(f"name the framework that this {type(x).__name__} is to become")
        return x
    if where != origin:
        _check_reach(owner, where)
        # cpu:N is one place to a framework that has no virtual devices.
        alike = where.kind == origin.kind and origin.index != ANY
        if not (alike and owner.native(where) == owner.native(origin)):
            _refuse_copy(copy, f"it has to move from {spell(origin)} to {spell(where)}")
            return owner.copy(x, where)
    return owner.copy(x, origin) if copy else x


def _on_host(where: Location) -> bool:
    return _availability.runtime_of(where.kind, counted=False).host_memory


def _reaches(framework: Framework, where: Location) -> bool:
    return where.kind in framework.kinds and not framework.lacks(where.kind)


def _check_reach(framework: Framework, where: Location) -> None:
    if where.kind not in framework.kinds:
        other = _registry.runtimes[where.kind].array_framework
        raise ExchangeError(
            f"{framework.name} arrays cannot live on {spell(where)}. "
            f"Name a framework that can{f', such as {other!r}' if other else ''}."
        )
    if reason := framework.lacks(where.kind):
        raise _availability.unavailable(spell(where), reason)


def home(framework: Framework, origin: Location) -> Location:
    """Where the framework takes data from ``origin``: there, the host, or its current device."""
    if _reaches(framework, origin):
        return origin
    if "cpu" not in framework.kinds:
        where = _availability.resolve(Location(next(iter(framework.kinds)), ANY))
        _availability.check(where)
        return where
    if origin.kind in framework.kinds:
        warn_once(
            f"{framework.lacks(origin.kind)}, so {origin.kind} arrays are copied to the host for "
            "it. Pass device='cpu' to say that this is meant."
        )
    return CPU


def _refuse_copy(copy: bool | None, reason: object) -> None:
    if copy is False:
        raise ExchangeError(
            f"the array cannot be shared, because {reason}. Pass copy=None to allow a copy."
        ) from None


def _must_copy(buffer: Buffer, target: Framework, copy: bool | None, readonly: bool) -> bool:
    if buffer.readonly and buffer.size and not (readonly or target.keeps_readonly):
        reason = (
            f"it is read-only and {target.name} could write to it (readonly=True promises not to)"
        )
        _refuse_copy(copy, reason)
        return True
    return bool(copy)


def _host_buffer(x: Any, source: Framework, copy: bool | None = None) -> Buffer:
    try:
        return source.export(x, None)
    except CopyNeeded as reason:
        _refuse_copy(copy, reason)
    return source.export(source.normalize(x), None)


def _wrap_on_host(
    buffer: Buffer, target: Framework, where: Location, copy: bool | None, readonly: bool
) -> Any:
    try:
        result = target.wrap(buffer, where)
    except CopyNeeded as reason:
        _refuse_copy(copy, reason)
    else:
        if not _must_copy(buffer, target, copy, readonly):
            return result
        if not target.immutable:  # its own copy is an ordinary array of its own
            return target.copy(result, where)
    return target.wrap(buffer.copy_on_host(), where)


def _share_on_device(
    x: Any, source: Framework, target: Framework, where: Location, copy: bool | None, readonly: bool
) -> Any:
    with _selected(where):
        stream = target.stream(where)
        try:
            buffer = source.export(x, stream)
            result = target.wrap(buffer, where)
        except CopyNeeded as reason:
            _refuse_copy(copy, reason)
            x = source.normalize(x)
            return target.wrap((source_of(x) or source).export(x, stream), where)
        return target.copy(result, where) if _must_copy(buffer, target, copy, readonly) else result


def _selected(where: Location) -> AbstractContextManager[None]:
    """Producers export from the current device only. An array's own has a context already."""
    return undoing(_registry.runtimes[where.kind].select(where.index))
