"""Joining the frameworks' fast paths into a route, which is then kept for every like array.

A route shares, or copies with one framework's own function, or does one and then the other. Each
part checks what differs from array to array, and declines with None. `routes` then takes over.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from .._catalog import availability
from .._catalog.registry import registry
from .._containers.leaves import export_on_device, host_framework
from ..plugin import CAPSULE, CPU, CopyNeeded, Framework, Location, Shortcut
from .transfer import Options


def decline(x: Any, /) -> Any:
    return None


def in_place(source: Framework, options: Options) -> Shortcut:
    """The route of an array that stays on its device and is not copied."""
    target = options.target or source
    share = _share(source, target, options.readonly)
    if share is None and source.immutable and options.copy is None and CPU.kind in target.kinds:
        # Read-only memory on the host is copied for a target that could write to it.
        copier = target.copier(target.name, CPU, CPU)
        return _chain(_detach(source, options), _by_capsule(source, target), copier)
    return _chain(_detach(source, options), share)


def lending(source: Framework, options: Options) -> Shortcut:
    """The route of an array that stays on its GPU, and goes to a framework on another stream."""
    target, gpu = options.target or source, registry.gpu
    able = all(gpu.kind in x.follows and not x.lacks(gpu.kind) for x in (source, target))
    if source is target or options.copy or not able:
        return decline

    calm_test = cache(gpu.calm_test)

    def route(x: Any) -> Any:
        where = source.locate(x)
        if where.kind != gpu.kind or options.where not in (None, where) or source.requires_grad(x):
            return None
        if not (calm_test(where.index)() and gpu.current() == where.index):
            return None
        try:
            buffer = export_on_device(source, x, target, where)
            return None if buffer.readonly else target.wrap(buffer, where)
        except CopyNeeded:
            return None

    return _chain(_detach(source, options), route)


def from_anywhere(source: Framework, options: Options) -> Shortcut:
    """The route of an array that may have to be copied, chosen by the device that it is on."""
    target, gpu, locate = options.target or source, registry.gpu, source.locate

    def route_from(origin: Location) -> Shortcut:
        if options.where or origin.kind in target.kinds:
            return _between(source, origin, options.where or origin, options)
        if CPU.kind in target.kinds:
            return _between(source, origin, CPU, options)
        to_gpu = cache(lambda index: _between(source, origin, Location(gpu.kind, index), options))
        return lambda x: to_gpu(gpu.current())(x)

    if source.name == registry.runtimes[CPU.kind].array_framework:
        return route_from(CPU)
    known: dict[Location, Shortcut] = {}

    def route(x: Any) -> Any:
        origin = locate(x)
        return (known.get(origin) or known.setdefault(origin, route_from(origin)))(x)

    return route


def _between(source: Framework, origin: Location, where: Location, options: Options) -> Shortcut:
    target, gpu = options.target or source, registry.gpu
    if not availability.can_use(target, where.kind):
        return decline
    if origin == where and not options.copy:
        return in_place(source, options)
    gpus = {each.index for each in (origin, where) if each != CPU}
    ends_are_known = all(each == CPU or each.kind == gpu.kind for each in (origin, where))
    if options.copy is False or len(gpus) > 1 or not ends_are_known:
        return decline
    if options.non_blocking and origin == CPU != where:
        return decline
    if source is target:  # Within one framework, a gradient is kept.
        parts = [source.copier(source.name, origin, where)]
    elif origin == where and (direct := target.copier(source.name, origin, where)):
        parts = [direct]
    elif where == CPU != origin:
        via = source if CPU.kind in source.kinds else host_framework()
        parts = [source.copier(source.name, origin, where), _share(via, target, options.readonly)]
    else:
        via = target if origin.kind in target.kinds else host_framework()
        parts = [_share(source, via, True), target.copier(via.name, origin, where)]
    return _chain(_detach(source, options), *parts, calm=min(gpus, default=None))


def _same(x: Any) -> Any:
    return x


def _detach(source: Framework, options: Options) -> Shortcut:
    if not options.detach or type(source).detach is Framework.detach:
        return _same
    if options.target not in (None, source):
        return source.detach
    return lambda x: source.detach(x) if source.requires_grad(x) else x


def _chain(*parts: Shortcut | None, calm: int | None = None) -> Shortcut:
    """One part after another. With ``calm``, only while a library's copy on that GPU is safe."""
    if None in parts or decline in parts:
        return decline
    first, *others = [part for part in parts if part and part is not _same] or [_same]
    rest = _chain(*others) if others else _same
    if calm is None:
        return (lambda x: None if (y := first(x)) is None else rest(y)) if others else first
    is_calm = registry.gpu.calm_test(calm)
    if not others:
        return lambda x: first(x) if is_calm() else None
    return lambda x: rest(y) if is_calm() and (y := first(x)) is not None else None


def _share(source: Framework, target: Framework, readonly: bool) -> Shortcut | None:
    if source is target:
        return _same
    if direct := source.exporter(target.name) or target.importer(source.name):
        return direct
    safe = readonly or target.keeps_readonly or not source.immutable
    return _by_capsule(source, target) if safe else None


def _by_capsule(source: Framework, target: Framework) -> Shortcut | None:
    export, wrap = source.exporter(CAPSULE), target.importer(CAPSULE)
    if not (export and wrap):
        return None

    def by_capsule(x: Any) -> Any:
        capsule = export(x)
        try:
            return None if capsule is None else wrap(capsule)
        except (RuntimeError, BufferError, ValueError):  # The full route will say what is wrong.
            return None

    return by_capsule
