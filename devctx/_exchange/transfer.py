"""The full route of one array, which checks everything."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .._catalog import availability
from .._catalog.registry import registry
from .._catalog.spelling import spell
from .._containers.leaves import FOREIGN, export_on_device, source_of
from .._errors import CopyNeeded, ExchangeError, warn_once
from ..plugin import ANY, CPU, Buffer, Framework, Location, Stream, undoing

#: Pairs of an old dtype and a new one. None stands for any old one.
Casts = tuple[tuple[str | None, str], ...]


class Options(NamedTuple):
    target: Framework | None = None
    where: Location | None = None
    copy: bool | None = None
    readonly: bool = False
    detach: bool = False
    non_blocking: bool = False
    casts: Casts = ()


def convert(x: Any, source: Framework, options: Options) -> Any:
    """One array, as the options ask, but for any cast."""
    x, copy, readonly = leave_graph(x, source, options), options.copy, options.readonly
    origin = source.locate(x)
    if source is FOREIGN and not (options.target or copy) and options.where in (None, origin):
        return x
    target, where = destination(source, origin, options)
    if options.non_blocking and copy is not False and origin == CPU:
        if (result := _start_upload(x, source, target, where)) is not None:
            return result
    if target is source:
        return _move(x, source, origin, where, copy)
    if origin.index == ANY:
        refuse_copy(copy, "it is spread over several devices")
        origin = Location(origin.kind, 0)
        x, copy = source.copy(x, origin), None
    if on_host(origin) and on_host(where):
        return _wrap_on_host(host_buffer(x, source, copy), target, where, copy, readonly)
    _refuse_to_spoil_a_capture(source, origin, target, where)
    if origin == where:
        return _share_on_device(x, source, target, where, copy, readonly)
    refuse_copy(copy, f"it has to move from {spell(origin)} to {spell(where)}")
    if on_host(origin):
        buffer = host_buffer(x, source)
    elif not on_host(where) and availability.can_use(target, origin.kind):
        return _copy(_share_on_device(x, source, target, origin, None, True), target, where)
    else:
        with _selected(origin):
            buffer = source.download(x)
        buffer.trusting = True
    if on_host(where):
        return _wrap_on_host(buffer, target, where, None, readonly)
    with _selected(where):
        return target.upload(buffer, where)


def leave_graph(x: Any, source: Framework, options: Options) -> Any:
    """The array outside its autograd graph, if it has to leave it and may."""
    if source.requires_grad(x):
        if options.detach:
            return source.detach(x)
        if options.target and options.target is not source:
            raise ExchangeError(
                f"this {source.name} array requires gradients, which {options.target.name} would "
                "lose. Pass detach=True, or keep them with devctx.bridge."
            )
    return x


def destination(
    source: Framework, origin: Location, options: Options
) -> tuple[Framework, Location]:
    """The framework and the device that an array is to end up with."""
    target, where = options.target or source, options.where
    if target is FOREIGN or (where and not options.target and where.kind not in source.kinds):
        if target is FOREIGN or registry.runtimes[(where or origin).kind].array_framework:
            target = xp_of(where or origin)
    if where is None:
        single = origin._replace(index=0) if origin.index == ANY else origin
        return target, origin if target is source else landing_place(target, single)
    if where != origin or target is not source:
        _check_reach(target, where)
    return target, where


def xp_of(where: Location) -> Framework:
    """The NumPy-like framework of a device."""
    if name := registry.runtimes[where.kind].array_framework:
        return registry.framework(name)
    raise TypeError(f"name the framework that this array is to have on {spell(where)}")


def working(framework: Framework, where: Location) -> AbstractContextManager[None]:
    """A block for a framework's own operation on one of its arrays."""
    if where == CPU or where.index == ANY:
        return nullcontext()
    _refuse_to_spoil_a_capture(framework, where, framework, where)
    return _selected(where)


def _start_upload(x: Any, source: Framework, target: Framework, where: Location) -> Any:
    """A copy from pinned memory that the host does not wait for, or None if there can be none."""
    gpu = registry.gpu
    if where.kind != gpu.kind or source is FOREIGN:
        return None
    try:
        buffer = source.export(source.detach(x), None)
    except ExchangeError:
        return None
    if not (buffer.size and gpu.is_pinned(buffer.pointer)):
        return None
    _refuse_to_spoil_a_capture(source, CPU, target, where)
    buffer.trusting, buffer.producer = True, x
    with _selected(where):
        result = target.start_upload(buffer, where)
        gpu.keep_until_done(buffer, target.stream(where) or Stream(where.index, 0))
    return result


def _copy(x: Any, owner: Framework, where: Location) -> Any:
    """Some frameworks leave the GPU that they copy to current, so that is put back afterwards."""
    on_gpu = where.kind == registry.gpu.kind and where.index != ANY
    with _selected(where) if on_gpu else nullcontext():
        return owner.copy(x, where)


def _move(x: Any, owner: Framework, origin: Location, where: Location, copy: bool | None) -> Any:
    """Within one framework, so that whatever it can represent is kept."""
    if where != origin:
        # To a framework that has no virtual devices, every cpu:N is one place.
        alike = where.kind == origin.kind and origin.index != ANY
        if not (alike and owner.native(where) == owner.native(origin)):
            refuse_copy(copy, f"it has to move from {spell(origin)} to {spell(where)}")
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


def on_host(where: Location) -> bool:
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


def refuse_copy(copy: bool | None, reason: object) -> None:
    if copy is False:
        raise ExchangeError(
            f"the array cannot be shared, because {reason}. Pass copy=None to allow a copy."
        ) from None


def _must_copy(buffer: Buffer, target: Framework, copy: bool | None, readonly: bool) -> bool:
    if buffer.readonly and buffer.size and not (readonly or target.keeps_readonly):
        reason = (
            f"it is read-only and {target.name} could write to it (readonly=True promises not to)"
        )
        refuse_copy(copy, reason)
        return True
    return bool(copy)


def host_buffer(x: Any, source: Framework, copy: bool | None = None) -> Buffer:
    try:
        buffer = source.export(x, None)
    except CopyNeeded as reason:
        refuse_copy(copy, reason)
        buffer = source.export(source.normalize(x), None)
    buffer.trusting = True
    return buffer


def _wrap_on_host(
    buffer: Buffer, target: Framework, where: Location, copy: bool | None, readonly: bool
) -> Any:
    try:
        result = target.wrap(buffer, where)
    except CopyNeeded as reason:
        refuse_copy(copy, reason)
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
            refuse_copy(copy, reason)
            x = source.normalize(x)
            return target.wrap(export_on_device(source_of(x) or source, x, target, where), where)
        return target.copy(result, where) if _must_copy(buffer, target, copy, readonly) else result


def _selected(where: Location) -> AbstractContextManager[None]:
    """Producers export from the current device only, and some libraries leave another current."""
    if where.kind == registry.gpu.kind:
        return undoing(registry.gpu.visit(where.index))
    return undoing(registry.runtimes[where.kind].select(where.index))
