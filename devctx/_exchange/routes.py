"""What may stand in for one step of a plan.

A stand-in checks what differs from one array to the next, and declines with None. `transfer` then
takes the step. It has to give the same values, strides, sharing, type and writability.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from .._base.capabilities import CAPSULE, Shortcut
from .._base.framework import Framework
from .._base.locations import CPU, GPU
from .._base.registry import registry
from . import transfer
from .foreign import host_framework
from .options import Action, Step


def stand_ins(step: Step) -> list[Shortcut]:
    """Return a step's stand-ins, in the order in which they are to be tried.

    On the host there is at most one, which the two adapters offer. On a GPU the reference path
    first makes that GPU current and looks for a graph's capture, and those checks cost more than
    the step. So a last stand-in takes the reference's own action, when a quicker check shows that
    neither is needed.
    """
    device = transfer.device_of_step(step)
    own = _by_the_frameworks(step)
    if device is None:
        return [own] if own else []
    if device.kind != GPU or {step.origin, step.where} - {CPU, device}:
        return []
    found = []
    is_ready = registry.gpu.ready_check(device.index)

    def when_ready(x: Any) -> Any:
        """The framework's own copy, when that neither creates a context nor spoils a capture."""
        if own and is_ready():
            return own(x)
        return None

    if own and step.action in (Action.SHARE, Action.BORROW, Action.HAND_ON):
        found.append(own)  # It queues nothing, and needs no GPU to be current.
    elif own:
        found.append(when_ready)
    action, current = transfer.ACTIONS[step.action], registry.gpu.current

    def in_passing(x: Any) -> Any:
        """The reference itself, when the GPU is current and no graph is being captured."""
        if current() == device.index and is_ready():
            return action(step, x)
        return None

    return [*found, in_passing]


def _by_the_frameworks(step: Step) -> Shortcut | None:
    """Return the stand-in that the two adapters offer for a step, or None."""
    action, source, origin, target, where, options, _ = step
    if action is Action.SHARE:
        return _sharing(step)
    if action in (Action.BORROW, Action.HAND_ON):
        return _borrowing(source, target, step)
    if action is Action.CAST:
        is_plain = where == CPU and transfer.is_native(step)
        if not is_plain:
            return None
        return partial(source.cast_array, dtype=step.dtypes[1])
    if action is Action.LEAVE_GRAPH:
        is_dropped = options.detach and target is not source  # Only the next step sees the result.
        if is_dropped:
            return source.detach
        return partial(transfer.ACTIONS[action], step)
    if action is Action.COPY:
        return _copier(source, step)
    if action is Action.UPLOAD or (action is Action.COPY_FOR and origin == where == CPU):
        host = host_framework()
        if source is host:
            return _copier(host, step)
        return _then(_borrowing(source, host, step._replace(where=CPU)), _copier(host, step))
    if action is Action.DOWNLOAD and target is host_framework():
        return source._downloader()
    return None


def _copier(source: Framework, step: Step) -> Shortcut | None:
    """Return the target's own copy of this framework's arrays, which waits until it is done."""
    copy = step.target.copier(source.name, step.origin, step.where)
    if step.options.non_blocking and step.origin == CPU != step.where:
        return _then(_unless_pinned(source), copy)
    return copy


def whole_plan(steps: list[Step]) -> Shortcut | None:
    """A stand-in for all the steps, if one can serve for every array of the type."""
    actions = [step.action for step in steps]
    if actions == [Action.LEAVE_GRAPH, Action.SHARE]:
        return _then(_by_the_frameworks(steps[0]), whole_plan(steps[1:]))
    if actions == [Action.SHARE]:
        (step,) = steps
        # The stand-in takes any GPU's array for one that is to stay there.
        if step.options.where is None or step.origin == step.where == CPU:
            return _sharing(step)
    if actions == [Action.BORROW, Action.COPY] and [*steps[0].source.kinds] == [CPU.kind]:
        if steps[0].origin == steps[1].where == CPU:  # Every array of the type is there.
            return _then(*map(_by_the_frameworks, steps))
    return None


def _sharing(step: Step) -> Shortcut | None:
    """Return the stand-in for a step that is SHARE, or None if a rule of ownership needs a look.

    The stand-in finds out for itself where the array is.
    """
    source, target, options = step.source, step.target, step.options
    if target.immutable and not (options.readonly or options.copy is False):
        return None
    if direct := source.exporter(target.name) or target.importer(source.name):
        return direct
    # A capsule cannot say whether its memory may be written to.
    if target.keeps_readonly and not target.immutable:
        return None
    if source.immutable and not (options.readonly or target.immutable):
        return None
    by_capsule = _by_capsule(source, target, step)
    if by_capsule is None:
        return None

    def share(x: Any) -> Any:
        result = by_capsule(x)
        if result is not None:
            source._note_shared(x)
        return result

    return share


def _borrowing(source: Framework, target: Framework, step: Step) -> Shortcut | None:
    """An exporter comes last, since it may mark the array as shared."""
    return (
        target.importer(source.name)
        or _by_capsule(source, target, step)
        or source.exporter(target.name)
    )


def _by_capsule(source: Framework, target: Framework, step: Step) -> Shortcut | None:
    """On the host, the source's bare DLPack capsule, handed to the target."""
    if step.where != CPU or step.origin.kind != CPU.kind:
        return None
    export, wrap = source.exporter(CAPSULE), target.importer(CAPSULE)
    if not (export and wrap):
        return None

    def by_capsule(x: Any) -> Any:
        capsule = export(x)
        try:
            if capsule is None:
                return None
            return wrap(capsule)
        except (RuntimeError, BufferError, ValueError):  # The reference will say what is wrong.
            return None

    return by_capsule


def _unless_pinned(source: Framework) -> Shortcut:
    """A stand-in that changes nothing, and declines memory whose copy need not be waited for."""

    def check(x: Any) -> Any:
        address = source._address(x)
        return x if address and not registry.gpu.is_pinned(address) else None

    return check


def _then(first: Shortcut | None, second: Shortcut | None) -> Shortcut | None:
    """Return a stand-in that runs two in turn, and declines if either does."""
    if first is None or second is None:
        return None

    def both(x: Any) -> Any:
        between = first(x)
        if between is None:
            return None
        return second(between)

    return both
