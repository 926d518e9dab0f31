"""The full route of one array, which checks everything."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .._catalog import availability
from .._catalog.registry import registry
from .._catalog.spelling import spell
from .._errors import CopyNeeded, ExchangeError, warn_once
from ..plugin import ANY, CPU, Buffer, Framework, Location, undoing
from .foreign import FOREIGN, export_on_device, source_of


class Options(NamedTuple):
    target: Framework | None = None
    where: Location | None = None
    copy: bool | None = None
    readonly: bool = False
    detach: bool = False


def convert(x: Any, source: Framework, options: Options) -> Any:
    """One array, as the options ask."""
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
        where = landing_place(target, origin)
    else:
        _check_reach(target, where)
    if _on_host(origin) and _on_host(where):
        return _wrap_on_host(_host_buffer(x, source, copy), target, where, copy, readonly)
    _refuse_to_spoil_a_capture(source, origin, target, where)
    if origin == where:
        return _share_on_device(x, source, target, where, copy, readonly)
    _refuse_copy(copy, f"it has to move from {spell(origin)} to {spell(where)}")
    if _on_host(origin):
        buffer = _host_buffer(x, source)
    elif not _on_host(where) and availability.can_use(target, origin.kind):
        return _copy(_share_on_device(x, source, target, origin, None, True), target, where)
    else:
        with _selected(origin):
            buffer = source.download(x)
        buffer.trusting = True
    if _on_host(where):
        return _wrap_on_host(buffer, target, where, None, readonly)
    with _selected(where):
        return target.upload(buffer, where)


def _copy(x: Any, owner: Framework, where: Location) -> Any:
    """Some frameworks leave the GPU that they copy to current, so that is put back afterwards."""
    on_gpu = where.kind == registry.gpu.kind and where.index != ANY
    with _selected(where) if on_gpu else nullcontext():
        return owner.copy(x, where)


def _move(x: Any, owner: Framework, origin: Location, where: Location, copy: bool | None) -> Any:
    """Within one framework, so that whatever it can represent is kept."""
    if owner is FOREIGN:
        if where != origin or copy:
            raise TypeError(f"name the framework that this {type(x).__name__} is to become")
        return x
    if where != origin:
        _check_reach(owner, where)
        # To a framework that has no virtual devices, every cpu:N is one place.
        alike = where.kind == origin.kind and origin.index != ANY
        if not (alike and owner.native(where) == owner.native(origin)):
            _refuse_copy(copy, f"it has to move from {spell(origin)} to {spell(where)}")
            _refuse_to_spoil_a_capture(owner, origin, owner, where)
            return _copy(x, owner, where)
    if copy:
        _refuse_to_spoil_a_capture(owner, origin, owner, origin)
    return _copy(x, owner, origin) if copy else x


def _refuse_to_spoil_a_capture(
    source: Framework, origin: Location, target: Framework, where: Location
) -> None:
    """While a graph is being captured, only what stays on its GPU and in its streams is safe."""
    gpu = registry.gpu
    indices = {each.index for each in (origin, where) if each.kind == gpu.kind} - {ANY}
    for index in indices and indices | {gpu.current()}:
        if not (captured := gpu.capturing(index)):
            continue
        if not origin == where == (gpu.kind, index):
            raise ExchangeError(
                f"an array cannot go from {spell(origin)} to {spell(where)} while a graph is being "
                f"captured on {spell(Location(gpu.kind, index))}. Move it before the capture."
            )
        if outside := sorted({source.name, target.name} - captured.keys()):
            raise ExchangeError(
                f"a graph is being captured, and {outside[0]} is not part of it. For a library "
                "that has streams, open `with devctx.stream():` inside the capture."
            )


def _on_host(where: Location) -> bool:
    return availability.runtime_of(where.kind, counted=False).host_memory


def _check_reach(framework: Framework, where: Location) -> None:
    if where.kind not in framework.kinds:
        other = registry.runtimes[where.kind].array_framework
        raise ExchangeError(
            f"{framework.name} arrays cannot live on {spell(where)}. "
            f"Name a framework that can{f', such as {other!r}' if other else ''}."
        )
    if reason := framework.lacks(where.kind):
        raise availability.unavailable(spell(where), reason)


def landing_place(framework: Framework, origin: Location) -> Location:
    """Where the framework takes data from ``origin``: there, the host, or its current device."""
    if availability.can_use(framework, origin.kind):
        return origin
    if not availability.can_use(framework, "cpu"):
        able = [kind for kind in framework.kinds if not framework.lacks(kind)]
        where = availability.resolve(Location(next(iter(able or framework.kinds)), ANY))
        availability.check(where)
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
        buffer = source.export(x, None)
    except CopyNeeded as reason:
        _refuse_copy(copy, reason)
        buffer = source.export(source.normalize(x), None)
    buffer.trusting = True
    return buffer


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
        if not target.immutable:  # Its own copy is an ordinary array of its own.
            return target.copy(result, where)
    return target.wrap(buffer.copy_on_host(), where)


def _share_on_device(
    x: Any, source: Framework, target: Framework, where: Location, copy: bool | None, readonly: bool
) -> Any:
    with _selected(where):
        try:
            buffer = export_on_device(source, x, target, where)
            result = target.wrap(buffer, where)
        except CopyNeeded as reason:
            _refuse_copy(copy, reason)
            x = source.normalize(x)
            return target.wrap(export_on_device(source_of(x) or source, x, target, where), where)
        return target.copy(result, where) if _must_copy(buffer, target, copy, readonly) else result


def _selected(where: Location) -> AbstractContextManager[None]:
    """Producers export from the current device only, and some libraries leave another current."""
    if where.kind == registry.gpu.kind:
        return undoing(registry.gpu.visit(where.index))
    return undoing(registry.runtimes[where.kind].select(where.index))
