"""The reference path: each step of a plan, with every check.

A step between two frameworks describes the array as a `Buffer`, so the checks are written once, and
not for each pair of frameworks. An adapter raises `CopyNeeded` for a layout that it cannot share.
The step then goes on with a compact copy, unless ``copy=False`` forbids that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.buffer import Buffer
from .._base.errors import CopyNeeded, DevctxError, ExchangeError
from .._base.framework import Framework
from .._base.locations import ANY, CPU, GPU, Location, Stream
from .._base.registry import registry
from .._base.spelling import spell
from .._base.undo import undoing
from .foreign import FOREIGN, export_on_device, host_framework, source_of
from .options import Action, Step, on_host, refuse_copy


def take(step: Step, x: Any) -> Any:
    """Take a step, with its device current."""
    device = device_of_step(step)
    if device is None:
        return ACTIONS[step.action](step, x)
    _refuse_to_spoil_a_capture(step)
    # Producers export from the current device only, and some libraries leave another current.
    if device.kind == GPU:
        undo = registry.gpu.visit(device.index)
    else:
        undo = registry.runtimes[device.kind].select(device.index)
    with undoing(undo):
        return ACTIONS[step.action](step, x)


def device_of_step(step: Step) -> Location | None:
    """The device that has to be current for it, if any."""
    if step.action is not Action.LEAVE_GRAPH:
        for each in (step.where, step.origin):
            if each.index != ANY and not on_host(each):
                return each
    return None


def _refuse_to_spoil_a_capture(step: Step) -> None:
    """While a graph is being captured, only what stays on its GPU and in its streams is safe."""
    origin, where = step.origin, step.where
    indices = {each.index for each in (origin, where) if each.kind == GPU} - {ANY}
    if not indices:
        return
    gpu = registry.gpu
    for index in indices | {gpu.current()}:
        if not (captured := gpu.capturing(index)):
            continue
        if not origin == where == (gpu.kind, index):
            raise ExchangeError(
                f"an array cannot go from {spell(origin)} to {spell(where)} while a graph is being "
                f"captured on {spell(Location(gpu.kind, index))}. Move it before the capture."
            )
        if outside := sorted({step.source.name, step.target.name} - captured.keys()):
            raise ExchangeError(
                f"a graph is being captured, and {outside[0]} is not part of it. For a library "
                "that has streams, open `with devctx.stream():` inside the capture."
            )


def _leave_graph(step: Step, x: Any) -> Any:
    """Detach an array that has a gradient, or raise if that was not allowed."""
    source = step.source
    if not source.requires_grad(x):
        return x
    if step.options.detach:
        return source.detach(x)
    raise ExchangeError(
        f"this {source.name} array requires gradients, which {step.target.name} would lose. "
        "Pass detach=True, or keep them with devctx.bridge."
    )


# Giving memory to another framework


def _share(step: Step, x: Any) -> Any:
    """Give the target the array's memory, or a copy if layout or ownership rules that out."""
    x, target = _leave_graph(step, x), step.target
    try:
        buffer = _export(step, step.source, x)
        reason = _why_not_share(step, x, buffer)
        if reason and not target._makes_copies:
            raise CopyNeeded(reason)
        view = _wrap(step, buffer)
    except CopyNeeded as needed:
        refuse_copy(step.options, needed)
        view = _wrap(step, _private_copy(step, x))
        is_final = step.action is not Action.BORROW
        if is_final and target._resizable:
            return target.copy(view, step.where)
        return view
    if reason:
        refuse_copy(step.options, reason)
        return target.copy(view, step.where)
    if step.action is Action.SHARE and buffer.size:
        step.source._note_shared(x)
    return view


def _why_not_share(step: Step, x: Any, buffer: Buffer) -> str | None:
    """Apply the rules of ownership. Return why the memory has to be copied, or None.

    An immutable target takes the memory never to change. A target without a read-only flag could
    write to memory that is read-only. DLPack before version 1 cannot say which it is:
    https://github.com/data-apis/array-api/issues/191
    """
    target, options = step.target, step.options
    if step.action is Action.COPY_FOR:
        return "a copy was asked for"
    if step.action is not Action.SHARE or options.readonly or not buffer.size:
        return None
    if target.immutable:
        is_safe = options.copy is False or step.source._never_changes(x)
        if is_safe:
            return None
        return f"{target.name} takes it never to change"
    if target.keeps_readonly or buffer.readonly is False:
        return None
    if buffer.readonly is None and options.copy is False:
        return None
    return f"it is read-only and {target.name} could write to it (readonly=True promises not to)"


def _export(step: Step, source: Framework, x: Any) -> Buffer:
    """The array's memory. On a device, it is in order with the target's stream."""
    if not on_host(step.origin):
        return export_on_device(source, x, step.target, step.where)
    buffer = source.export(x, None)
    buffer.for_adapter = True
    return buffer


def _private_copy(step: Step, x: Any) -> Buffer:
    """A compact copy on the same device, which nobody else has."""
    if on_host(step.origin):
        return _host_buffer(step.source, x).copy_on_host()
    x = step.source._normalize(x)
    return _export(step, source_of(x) or step.source, x)


def _host_buffer(source: Framework, x: Any) -> Buffer:
    """The values of an array on the host, for devctx to read."""
    try:
        buffer = source.export(x, None)
    except CopyNeeded:
        buffer = source.export(source._normalize(x), None)
    buffer.for_adapter = True
    return buffer


def _wrap(step: Step, buffer: Buffer) -> Any:
    """The target's array over a buffer. What a plug-in or a bare module gives is checked."""
    target = step.target
    result = _imported(step, target.wrap, buffer)
    if target._checks_imports or not (target.can_share and buffer.size):
        return result
    found = _describe(step, result)
    if found and found.pointer != buffer.pointer:
        refuse_copy(step.options, f"{target.name} copies it")
    elif found and found.strides != buffer.strides:
        raise CopyNeeded(f"{target.name} misreads its strides")
    return result


def _imported(step: Step, importer: Callable[[Buffer, Location], Any], buffer: Buffer) -> Any:
    """Call the target's importer. Unless it is a built-in one, check what it gives."""
    target = step.target
    if not (buffer.shape or target.has_0d):
        raise ExchangeError(f"{target.name} has no 0-d arrays. Reshape it to one element first.")
    if target._checks_imports:
        return importer(buffer, step.where)
    try:
        result = importer(buffer, step.where)
    except (DevctxError, MemoryError):
        raise
    except Exception as error:
        if not buffer.c_ordered:
            raise CopyNeeded(f"{target.name} refuses its layout") from error
        advice = "" if on_host(step.where) else " Try device='cpu'."
        raise ExchangeError(f"{target.name} refused the array: {error}.{advice}") from error
    found = _describe(step, result)
    if found and (found.dtype, found.shape) != (buffer.dtype, buffer.shape):
        raise ExchangeError(
            f"{target.name} would turn {buffer.dtype} of shape {buffer.shape} into "
            f"{found.dtype} of shape {found.shape}. Pass a dtype that it has."
        )
    return result


def _describe(step: Step, result: Any) -> Buffer | None:
    """A target's new array, for its own stream, or None if it cannot be looked into."""
    stream = None
    if not on_host(step.where):
        stream = step.target.stream(step.where)
    try:
        return step.target.export(result, stream and Stream(stream.gpu, stream.handle))
    except ExchangeError:
        return None


# Making new memory


def _copy(step: Step, x: Any) -> Any:
    """Copy within one framework. From pinned memory, ``non_blocking`` may spare the wait."""
    result = _start_upload(step, x)
    if result is not None:
        return result
    return step.source.copy(x, step.where)


def _upload(step: Step, x: Any) -> Any:
    """Have the target copy another framework's host memory to its device."""
    x = _leave_graph(step, x)
    result = _start_upload(step, x)
    if result is None:
        return _imported(step, step.target.upload, _host_buffer(step.source, x))
    return result


def _start_upload(step: Step, x: Any) -> Any:
    """A copy from pinned memory that the host does not wait for, or None if there can be none."""
    source, target, where = step.source, step.target, step.where
    if not (step.options.non_blocking and step.origin == CPU and where.kind == GPU):
        return None
    if source is FOREIGN:  # Some producers can be exported only once.
        return None
    try:
        buffer = source.export(source.detach(x), None)
    except ExchangeError:
        return None
    if not (buffer.size and registry.gpu.is_pinned(buffer.pointer)):
        return None
    buffer.for_adapter, buffer.producer = True, x
    result = target.start_upload(buffer, where)
    registry.gpu.keep_until_done(buffer.owner, target.stream(where) or Stream(where.index, 0))
    return result


def _download(step: Step, x: Any) -> Any:
    """Have the source copy to the host, and make that memory an array of the target's."""
    return _own(step, step.source.download(_leave_graph(step, x)))


def _own(step: Step, buffer: Buffer) -> Any:
    """An ordinary array of the target's, from host memory that nobody else has."""
    target, owner = step.target, buffer.owner
    if target.owns(type(owner)) and target.dtype_of(owner) == buffer.dtype:
        if tuple(owner.shape) == buffer.shape:  # type: ignore[attr-defined]
            return owner
    buffer.for_adapter, buffer.readonly = True, False
    try:
        view = _wrap(step, buffer)
    except CopyNeeded:
        view = _wrap(step, buffer.copy_on_host())
    if not target._resizable:
        return view
    return target.copy(view, step.where)


def is_native(step: Step) -> bool:
    """Whether a cast can be left to its framework, with no look at the values."""
    from . import cast

    old, new = step.dtypes
    if step.where.kind == "meta":
        return True
    if step.options.exact and cast.may_round(old, new):
        return False
    return cast.rounds_alike(old, new) and step.source.can_cast(old, new, step.where)


def _cast(step: Step, x: Any) -> Any:
    """NumPy's values are the right ones. It casts whatever a framework might get differently."""
    framework, host, (old, new) = step.source, host_framework, step.dtypes
    if is_native(step) and (result := framework.cast_array(x, new)) is not None:
        return result
    from . import cast

    exact = step.options.exact and cast.may_round(old, new)
    if framework is host():
        return host().cast_checked(x, new, exact=exact)
    plain = framework.detach(x)
    if on_host(step.where) and step.where.index != ANY:
        buffer = _host_buffer(framework, plain)
    else:
        _refuse_to_spoil_a_capture(step._replace(where=CPU))
        buffer = framework.download(plain)
    values = host().cast_checked(host().wrap(buffer, CPU), new, exact=exact)
    if step.where.index == ANY:
        step = step._replace(where=step.where._replace(index=0))
    if on_host(step.where):
        result = _own(step, host().export(values, None))
    else:
        result = _imported(step, framework.upload, host().export(values, None))
    return framework._inherit(result, x)


#: Each needs the step's device to be current, and no graph's capture to be in the way.
ACTIONS: dict[Action, Callable[[Step, Any], Any]] = {
    Action.LEAVE_GRAPH: _leave_graph,
    Action.SHARE: _share,
    Action.BORROW: _share,
    Action.HAND_ON: _share,
    Action.COPY_FOR: _share,
    Action.COPY: _copy,
    Action.CAST: _cast,
    Action.UPLOAD: _upload,
    Action.DOWNLOAD: _download,
}
