"""`convert`, which hands any array to any framework: it checks, casts, and shares or copies.

Between two frameworks the array is described as a `Buffer`, so the checks are written once, and not
for each pair. An adapter raises `CopyNeeded` for a layout that it cannot share. The hand-over then
goes on with a compact copy, unless ``copy=False`` forbids that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.buffer import Buffer
from .._base.errors import CopyNeeded, ExchangeError
from .._base.framework import Framework
from .._base.loading import part
from .._base.locations import ANY, CPU, GPU, Location, Stream
from .._base.registry import registry
from .._base.spelling import spell
from . import routes
from .options import Options, refuse_copy
from .places import (
    can_use,
    current_for,
    destination,
    host_framework,
    is_one_place,
    on_host,
    one_device,
    xp_of,
)

_BORROW = Options(borrows=True)


@registry.cached
def converting(options: Options) -> Callable[..., Any]:
    """Return `to` with these options, as a function of ``x`` and ``skip``."""
    table = routes.table(options)

    def by_either_tier(x: Any, skip: object = ()) -> Any:
        if (result := table[type(x)](x)) is not None:
            return result
        if source := registry.owner(type(x)):
            return source._call_on(convert, x, source, options)
        return part("_exchange.containers.batches").convert_anything(x, options, skip)

    return by_either_tier


def convert(x: Any, source: Framework, options: Options) -> Any:
    """Return an array or a sparse matrix of this framework's as the options ask for it."""
    if source.is_sparse(x):
        if (matrix := part("_exchange.sparse").convert_matrix(x, source, options)) is not None:
            return matrix
    origin = source.locate(x)
    target, where, move = routes.plan(source, origin, options)
    if move and not source.requires_grad(x) and (result := move(x)) is not None:
        return result
    where = where or destination(source, origin, options)[1]
    if (options.detach or target is not source) and source.requires_grad(x):
        if not options.detach and source._is_recording(x):
            raise ExchangeError(
                f"this {source.name} array requires gradients, which {target.name} would lose. "
                "Pass detach=True, or keep them with devctx.bridge."
            )
        x = source.detach(x)
    if options.casts:
        cast = part("_exchange.cast").convert_dtype(x, source, origin, target, where, options)
        if cast is not None:
            return cast
    try:
        if target is source:
            if not options.copy and is_one_place(source, origin, where):
                return x
        elif origin.index != ANY and (origin == where or (on_host(origin) and on_host(where))):
            return _share(x, source, origin, target, where, options)
        if options.copy is False:
            start = "several devices" if origin.index == ANY else spell(origin)
            refuse_copy(options, f"it has to move from {start} to {spell(where)}")
        return _copy(x, source, origin, target, where, options)
    except ExchangeError:
        if options.copy is False or (copied := target._copy_narrow(x, source, where)) is None:
            raise
        return copied


def hand_on(x: Any, source: Framework, target: Framework, where: Location) -> Any:
    """Convert an array that devctx has just made, and whose memory nobody else has."""
    needs_its_own = target._resizable or (source.immutable and not target.immutable)
    copy = True if needs_its_own and target is not source else None
    return convert(x, source, Options(target, where, copy, readonly=True))


def _share(
    x: Any,
    source: Framework,
    origin: Location,
    target: Framework,
    where: Location,
    options: Options,
) -> Any:
    """Give the target the array's memory, or a copy if options, layout or ownership call for it."""
    if not target.can_share:
        refuse_copy(options, f"{target.name} can only copy")
        options = _BORROW
    reason = "that was asked for" if options.copy else None
    is_kept = not (reason or options.borrows)
    # A route from torch on the host would fix its storage for good, though it is only read.
    if origin == where and (is_kept or source.keeps_readonly or origin != CPU):
        route = routes.sharing(source, target, options.readonly or not is_kept)
        if (target._makes_copies or not reason) and (view := route(x)) is not None:
            return _copy(view, target, where, target, where, options) if reason else view
    with current_for(source, origin, target, where):
        buffer = None
        try:
            buffer = export(x, source, origin, target)
            if is_kept and buffer.size and not options.readonly:
                reason = _why_not_share(source, target, buffer, options)
            if reason and not target._makes_copies:
                raise CopyNeeded(reason)
            view = _import(target.wrap, buffer, target, where, options)
            if is_kept and buffer.size and not reason:
                source._note_shared(x)
        except CopyNeeded as needed:
            refuse_copy(options, needed)
            if not (buffer and on_host(origin)):
                x = source._normalize(x)
                buffer = export(x, registry.owner(type(x)) or source, origin, target)
            if on_host(origin):
                buffer = buffer.copy_on_host()
            view = _import(target.wrap, buffer, target, where, options)
            reason = "a view is fixed" if target._resizable and not options.borrows else None
        if reason is None:
            return view
        refuse_copy(options, reason)
        return target._call_on(target.copy, view, where)


def _why_not_share(
    source: Framework, target: Framework, buffer: Buffer, options: Options
) -> str | None:
    """Apply the rules of ownership. Return why the memory has to be copied, or None.

    An immutable target takes the memory never to change. A target without a read-only flag could
    write to memory that is read-only. DLPack before version 1 cannot say which it is:
    https://github.com/data-apis/array-api/issues/191
    """
    if target.immutable:
        if options.copy is False or source.immutable:
            return None
        return f"{target.name} takes it never to change"
    if target.keeps_readonly or (buffer.readonly is False and not source.immutable):
        return None
    if not buffer.readonly and options.copy is False:
        return None
    return f"it is read-only and {target.name} could write to it (readonly=True promises not to)"


def _copy(
    x: Any,
    source: Framework,
    origin: Location,
    target: Framework,
    where: Location,
    options: Options,
) -> Any:
    """Copy within one framework, or to a place where the target cannot share the memory.

    The target allocates if it can, so that the copy is an ordinary array of its own.
    """
    if options.non_blocking and origin == CPU and where.kind == GPU and target.kinds:
        if (result := _start_upload(x, source, target, where)) is not None:
            return result
    if (result := routes.copying(source, origin, target, where)(x)) is not None:
        return result
    if target is source:
        with current_for(source, origin, target, where):
            return source.copy(x, where)
    if origin.index == ANY:
        middle, there = source, one_device(origin)
    elif not target.kinds:  # A bare module can only wrap memory.
        middle, there = xp_of(where), where
    elif can_use(target, origin.kind) and (target._resizable or on_host(origin) == on_host(where)):
        view = _share(x, source, origin, target, origin, _BORROW)
        return _copy(view, target, origin, target, where, _BORROW)
    elif on_host(origin):
        with current_for(source, origin, target, where):
            try:
                buffer = export(x, source, CPU, target)
            except CopyNeeded:
                buffer = export(source._normalize(x), source, CPU, target)
            return _import(target.upload, buffer, target, where, options)
    elif target.name == "numpy":
        with current_for(source, origin, target, where):
            return host_framework().take(source.download(x))
    else:
        middle, there = host_framework(), CPU
    return hand_on(convert(x, source, Options(middle, there)), middle, target, where)


def _start_upload(x: Any, source: Framework, target: Framework, where: Location) -> Any:
    """Queue a copy of pinned memory, which is kept until that has run. Give None for any other."""
    try:
        buffer = export(source.detach(x), source, CPU, target)
    except ExchangeError:
        return None
    if not (buffer.size and registry.gpu.is_pinned(buffer.pointer)):
        return None
    buffer.producer = x
    with current_for(source, CPU, target, where):
        if (result := target.start_upload(buffer, where)) is not None:
            stream = target.stream(where) or Stream(where.index, 0)
            registry.gpu.keep_until_done(buffer.owner, stream)
    return result


def export(x: Any, source: Framework, origin: Location, target: Framework) -> Buffer:
    """The array's memory. On a device, it is in order with the target's current stream there."""
    stream = None if on_host(origin) else target.stream(origin)
    if origin.kind == GPU:
        buffer = registry.gpu.lend(source, x, stream or Stream(origin.index, 0))
    else:
        buffer = source.export(x, stream)
    buffer.for_adapter = True
    return buffer


def _import(
    importer: Callable[[Buffer, Location], Any],
    buffer: Buffer,
    target: Framework,
    where: Location,
    options: Options,
) -> Any:
    """Call ``wrap`` or ``upload``. What a plug-in or a bare module gives is checked."""
    if target._checks_imports:
        return importer(buffer, where)
    return part("_exchange.checks").checked(importer, buffer, target, where, options)
