"""`convert`, which hands any array to any framework: it checks, shares or moves, casts and copies.

Between two frameworks the array is described as a `Buffer`, so the checks are written once, and not
for each pair. An adapter raises `CopyNeeded` for a layout that it cannot share. The hand-over then
goes on with a compact copy, unless ``copy=False`` forbids that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.buffer import DTYPES, Buffer
from .._base.capabilities import Shortcut
from .._base.errors import CopyNeeded, DevctxError, ExchangeError
from .._base.framework import Framework
from .._base.locations import ANY, CPU, GPU, Location, Stream
from .._base.registry import registry
from .._base.spelling import spell
from . import routes
from .foreign import FOREIGN, Consumer, export_on_device, host_framework, read, source_of, xp_of
from .options import Options, refuse_copy
from .places import can_use, current_for, destination, is_one_place, on_host, one_device

#: What an array is carried for. The user gets it, so that the rules of ownership apply; the user
#: gets a copy; it is only read, and then dropped; or nobody else has its memory.
SHARE, COPY, BORROW, HAND_ON = "share", "copy", "borrow", "hand on"


#: For one set of options, the direct routes: by an array's type those that share, and by its type
#: and its device those that copy.
Routes = dict[object, Shortcut]


@registry.cached
def converting(options: Options) -> Callable[[Any], Any]:
    """Return a function that converts anything with an array protocol, by either tier."""
    found: Routes = {}

    def by_either_tier(x: Any) -> Any:
        route = found.get(type(x))
        if route is not None and (result := route(x)) is not None:
            return result
        array, source = read(x, options.copy)  # type: ignore[misc]
        if array is x and source is not FOREIGN:
            return convert_and_note(x, source, options, found)
        return convert(array, source, options)

    return by_either_tier


def convert_and_note(x: Any, source: Framework, options: Options, found: Routes) -> Any:
    """Convert an array, and note any direct route that would serve the next of its sort."""
    cls, target = type(x), options.target
    if options.copy or options.casts or type(target) is Consumer or len(found) > 1024:
        return convert(x, source, options)
    if target in (None, source) and options.is_idle():
        found[cls] = lambda x: x
        return x
    key = cls, source.locate(x)
    if (route := found.get(key)) and (result := route(x)) is not None:
        return result
    result = convert(x, source, options)
    if not route:
        origin, found[key] = key[1], routes.decline
        target, where = destination(source, origin, options)
        if origin == where and target is not source:
            # It finds out for itself where an array is, and takes that for where it is to stay.
            if not options.where or (where == CPU and "numpy" in (source.name, target.name)):
                found[cls] = share = routes.sharing(source, target, options.readonly)
                if options.detach and share is not routes.decline:
                    found[cls] = lambda x: share(source.detach(x))
        elif origin != where and (options.where or where == CPU):
            if not (options.detach or options.non_blocking):
                found[key] = routes.copying(source, origin, target, where)
    return result


def convert(x: Any, source: Framework, options: Options) -> Any:
    """Return an array of this framework's as the options ask for it."""
    if options.target in (None, source) and options.is_idle():
        return x  # It may be traced, and so be nowhere.
    if source.is_sparse(x):
        from . import sparse

        if not sparse.stays_whole(x, source, options):
            return sparse.convert_matrix(x, source, options, convert)
    origin = source.locate(x)
    if source is FOREIGN:
        if options.casts:  # Only an export would tell its dtype, and some allow only one.
            plain = Options(xp_of(origin), readonly=options.readonly, detach=options.detach)
            x, source = convert(x, source, plain), xp_of(origin)
        elif not (options.target or options.copy) and options.where in (None, origin):
            return x
    target, where = destination(source, origin, options)
    if (options.detach or target is not source) and source.requires_grad(x):
        if not options.detach and source._is_recording(x):
            raise ExchangeError(
                f"this {source.name} array requires gradients, which {target.name} would lose. "
                "Pass detach=True, or keep them with devctx.bridge."
            )
        x = source.detach(x)
    purpose = COPY if options.copy else SHARE
    if options.casts:
        from . import cast

        old = source.dtype_of(x)
        if (new := cast.new_dtype(options.casts, old)) != old:
            if old not in DTYPES:
                raise ExchangeError(f"devctx cannot cast dtype {old}. Use {source.name}'s means.")
            refuse_copy(options, f"it has to be cast from {old} to {new}")
            caster, place = cast.caster(source, origin, target, where, old, new)
            x = _carry(x, source, origin, caster, place, BORROW, options)
            with current_for(caster, place, caster, place):
                x = _cast(x, caster, place, old, new, options)
            source, origin, purpose = caster, place, HAND_ON
    try:
        return _carry(x, source, origin, target, where, purpose, options)
    except ExchangeError:
        if options.copy is False or (copied := target._copy_narrow(x, source, where)) is None:
            raise
        return copied


def _carry(
    x: Any,
    source: Framework,
    origin: Location,
    target: Framework,
    where: Location,
    purpose: str,
    options: Options,
) -> Any:
    """Take an array from one framework and device to another.

    The last framework allocates if it can, so that a copy is an ordinary array of its own.
    """
    if source is target and is_one_place(source, origin, where):
        return _copy(x, source, origin, source, origin, options) if purpose is COPY else x
    if source is not target and origin.index != ANY:
        if origin == where or (on_host(origin) and on_host(where)):
            return _share(x, source, origin, target, where, purpose, options)
    if options.copy is False:
        reason = f"it has to move from {spell(origin)} to {spell(where)}"
        refuse_copy(options, "it is spread over several devices" if origin.index == ANY else reason)
    if source is target:
        return _copy(x, source, origin, target, where, options)
    if origin.index == ANY:
        x = _copy(x, source, origin, source, one_device(origin), options)
        return _carry(x, source, one_device(origin), target, where, purpose, options)
    is_between_devices = not (on_host(origin) or on_host(where))
    if isinstance(target, Consumer):  # It can only wrap memory, so a framework moves it.
        middle, there = source if can_use(source, where.kind) else xp_of(where), where
    elif can_use(target, origin.kind) and (target._resizable or is_between_devices):
        x = _share(x, source, origin, target, origin, BORROW, options)
        return _copy(x, target, origin, target, where, options)
    elif on_host(origin) or (on_host(where) and target._resizable):
        return _copy(x, source, origin, target, where, options)
    else:
        middle, there = host_framework(), CPU
    x = _carry(x, source, origin, middle, there, COPY, options)
    return _carry(x, middle, there, target, where, HAND_ON, options)


# Giving memory to another framework


def _share(
    x: Any,
    source: Framework,
    origin: Location,
    target: Framework,
    where: Location,
    purpose: str,
    options: Options,
) -> Any:
    """Give the target the array's memory, or a copy if layout or ownership rules that out."""
    reason, is_protected = None, source.immutable and not target.immutable
    if not target.can_share:
        refuse_copy(options, f"{target.name} can only copy")
        purpose = BORROW
    elif purpose is COPY or (purpose is HAND_ON and (target._resizable or is_protected)):
        reason = "a copy was asked for"
    # A route from torch on the host would fix its storage for good, though it is only read.
    is_fit = origin == where and (purpose is SHARE or source.keeps_readonly or origin != CPU)
    if is_fit and (target._makes_copies or not reason):
        view = routes.sharing(source, target, options.readonly or purpose is not SHARE)(x)
        if view is not None:
            return _copy(view, target, where, target, where, options) if reason else view
    with current_for(source, origin, target, where):
        try:
            buffer = _export(x, source, origin, target, where)
            if purpose is SHARE and buffer.size and not options.readonly:
                reason = _why_not_share(x, source, target, buffer, options)
            if reason and not target._makes_copies:
                raise CopyNeeded(reason)
            view = _wrap(buffer, target, where, options)
        except CopyNeeded as needed:
            refuse_copy(options, needed)
            if on_host(origin):
                buffer = _host_buffer(x, source).copy_on_host()
            else:
                x = source._normalize(x)
                buffer = _export(x, source_of(x) or source, origin, target, where)
            view = _wrap(buffer, target, where, options)
            return target.copy(view, where) if target._resizable and purpose is not BORROW else view
        if reason:
            refuse_copy(options, reason)
            return target.copy(view, where)
    if purpose is SHARE and buffer.size:
        source._note_shared(x)
    return view


def _why_not_share(
    x: Any, source: Framework, target: Framework, buffer: Buffer, options: Options
) -> str | None:
    """Apply the rules of ownership. Return why the memory has to be copied, or None.

    An immutable target takes the memory never to change. A target without a read-only flag could
    write to memory that is read-only. DLPack before version 1 cannot say which it is:
    https://github.com/data-apis/array-api/issues/191
    """
    if target.immutable:
        if options.copy is False or source._never_changes(x):
            return None
        return f"{target.name} takes it never to change"
    if target.keeps_readonly or (buffer.readonly is False and not source.immutable):
        return None
    if not buffer.readonly and options.copy is False:
        return None
    return f"it is read-only and {target.name} could write to it (readonly=True promises not to)"


def _export(
    x: Any, source: Framework, origin: Location, target: Framework, where: Location
) -> Buffer:
    """The array's memory. On a device, it is in order with the target's stream."""
    if not on_host(origin):
        return export_on_device(source, x, target, where)
    buffer = source.export(x, None)
    buffer.for_adapter = True
    return buffer


def _host_buffer(x: Any, source: Framework) -> Buffer:
    """The values of an array on the host, for devctx to read."""
    try:
        return _export(x, source, CPU, source, CPU)
    except CopyNeeded:
        return _export(source._normalize(x), source, CPU, source, CPU)


def _wrap(buffer: Buffer, target: Framework, where: Location, options: Options) -> Any:
    """The target's array over a buffer. What a plug-in or a bare module gives is checked."""
    if target._checks_imports:
        return target.wrap(buffer, where)
    result, found = _checked(target.wrap, buffer, target, where)
    if found and target.can_share and buffer.size:
        if found.pointer != buffer.pointer:
            refuse_copy(options, f"{target.name} copies it")
        elif found.strides != buffer.strides:
            raise CopyNeeded(f"{target.name} misreads its strides")
    return result


def _upload(buffer: Buffer, target: Framework, where: Location) -> Any:
    if target._checks_imports:
        return target.upload(buffer, where)
    return _checked(target.upload, buffer, target, where)[0]


def _checked(
    importer: Callable[[Buffer, Location], Any], buffer: Buffer, target: Framework, where: Location
) -> tuple[Any, Buffer | None]:
    """Return what an importer gives, with a description of it if it can be looked into."""
    if not (buffer.shape or target.has_0d):
        raise ExchangeError(f"{target.name} has no 0-d arrays. Reshape it to one element first.")
    try:
        result = importer(buffer, where)
    except (DevctxError, MemoryError):
        raise
    except Exception as error:
        if not buffer.c_ordered:
            raise CopyNeeded(f"{target.name} refuses its layout") from error
        advice = "" if on_host(where) else " Try device='cpu'."
        raise ExchangeError(f"{target.name} refused the array: {error}.{advice}") from error
    stream = None if on_host(where) else target.stream(where)
    try:
        found = target.export(result, stream and Stream(stream.gpu, stream.handle))
    except ExchangeError:
        return result, None
    if (found.dtype, found.shape) != (buffer.dtype, buffer.shape):
        raise ExchangeError(
            f"{target.name} would turn {buffer.dtype} of shape {buffer.shape} into "
            f"{found.dtype} of shape {found.shape}. Pass a dtype that it has."
        )
    return result, found


# Making new memory


def _copy(
    x: Any,
    source: Framework,
    origin: Location,
    target: Framework,
    where: Location,
    options: Options,
) -> Any:
    """Copy within one framework, or else from the host or to it."""
    pinned = None
    if options.non_blocking and origin == CPU and where.kind == GPU:
        pinned = _pinned(x, source)
    if not pinned and (result := routes.copying(source, origin, target, where)(x)) is not None:
        return result
    with current_for(source, origin, target, where):
        if pinned and (result := target.start_upload(pinned, where)) is not None:
            registry.gpu.keep_until_done(
                pinned.owner, target.stream(where) or Stream(where.index, 0)
            )
            return result
        if source is target:
            return source.copy(x, where)
        if on_host(origin):
            return _upload(_host_buffer(x, source), target, where)
        return _own(source.download(x), target, where, options)


def _pinned(x: Any, source: Framework) -> Buffer | None:
    """The array's memory if it is pinned, so that the host need not wait for a copy of it."""
    if source is FOREIGN:  # Some producers can be exported only once.
        return None
    try:
        buffer = _export(source.detach(x), source, CPU, source, CPU)
    except ExchangeError:
        return None
    buffer.producer = x
    return buffer if buffer.size and registry.gpu.is_pinned(buffer.pointer) else None


def _own(buffer: Buffer, target: Framework, where: Location, options: Options) -> Any:
    """An ordinary array of the target's, from host memory that nobody else has."""
    owner: Any = buffer.owner
    if target.owns(type(owner)) and target.dtype_of(owner) == buffer.dtype:
        if tuple(owner.shape) == buffer.shape:
            return owner
    buffer.for_adapter, buffer.readonly = True, False
    try:
        view = _wrap(buffer, target, where, options)
    except CopyNeeded:
        view = _wrap(buffer.copy_on_host(), target, where, options)
    return target.copy(view, where) if target._resizable else view


def _cast(x: Any, caster: Framework, where: Location, old: str, new: str, options: Options) -> Any:
    """NumPy's values are the right ones. It casts whatever a framework might get differently."""
    from . import cast

    exact = options.exact and cast.may_round(old, new)
    is_native = not exact and cast.is_left_to(caster, where, old, new)
    if (is_native or where.kind == "meta") and (result := caster.cast_array(x, new)) is not None:
        return result
    host = host_framework()
    if caster is host:
        return host.cast_checked(x, new, exact=exact)
    if on_host(where) and where.index != ANY:
        buffer = _host_buffer(caster.detach(x), caster)
    else:
        with current_for(caster, where, caster, CPU):
            buffer = caster.download(caster.detach(x))
    values = host.export(host.cast_checked(host.wrap(buffer, CPU), new, exact=exact), None)
    if on_host(where):
        return caster._inherit(_own(values, caster, one_device(where), options), x)
    return caster._inherit(_upload(values, caster, one_device(where)), x)
