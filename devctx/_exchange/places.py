"""The planner: where an array is to end up, and by which steps. It never sees the array itself.

Without a cast, the way leads straight from the source to the destination. With one, it leads to the
framework that is to cast, and on from there. `_way` finds each part. It prefers a way on which the
last framework allocates, so that a copy is an ordinary array of its own.
"""

from __future__ import annotations

from typing import NamedTuple

from .._base import availability
from .._base.buffer import DTYPES
from .._base.errors import ExchangeError, warn_once
from .._base.framework import Framework
from .._base.locations import ANY, CPU, Location
from .._base.registry import registry
from .._base.spelling import spell
from .foreign import FOREIGN, host_framework, xp_of
from .foreign_targets import Consumer
from .options import Action, Options, Step, on_host, refuse_copy


class End(NamedTuple):
    """Where an array is at one end of a step."""

    framework: Framework
    where: Location


def steps_for(source: Framework, origin: Location, dtype: str, options: Options) -> list[Step]:
    """Return the steps for one sort of array. ``dtype`` is needed only if there are casts."""
    if source is FOREIGN and not (options.target or options.copy):
        if options.where in (None, origin):
            return []
    start, goal = End(source, origin), destination(source, origin, options)
    new = dtype
    if options.casts:
        from .cast import new_dtype

        new = new_dtype(options.casts, dtype)
    steps = []
    if new != dtype:
        if dtype not in DTYPES:
            raise ExchangeError(f"devctx cannot cast dtype {dtype}. Use {source.name}'s own means.")
        refuse_copy(options, f"it has to be cast from {dtype} to {new}")
        caster = _caster(start, goal, dtype, new)
        steps += _way(start, caster, Action.BORROW, options)
        steps.append(Step(Action.CAST, *caster, *caster, options, (dtype, new)))
        steps += _way(caster, goal, Action.HAND_ON, options)
    elif options.copy:
        steps += _way(start, goal, Action.COPY, options)
    else:
        steps += _way(start, goal, Action.SHARE, options)
    # A step to another framework refuses an array with a gradient by itself.
    is_checked = bool(steps) and steps[0].target is not source
    has_graphs = type(source).requires_grad is not Framework.requires_grad
    if has_graphs and (options.detach or (goal.framework is not source and not is_checked)):
        steps.insert(0, Step(Action.LEAVE_GRAPH, *start, goal.framework, origin, options))
    return steps


def destination(source: Framework, origin: Location, options: Options) -> End:
    """The framework and the device of the result.

    Without a target, the framework stays if it can live on the device. Without a device, the data
    stays where it is if the target can be there.
    """
    target, where = options.target or source, options.where
    if target is FOREIGN:
        target = xp_of(where or origin)
    elif where and not options.target and where.kind not in source.kinds:
        if registry.runtimes[where.kind].array_framework:
            target = xp_of(where)
    if isinstance(target, Consumer):
        return End(target, where or one_device(origin))
    if where is None and target is source:
        return End(target, origin)
    if where is None:
        return End(target, landing_place(target, one_device(origin)))
    if where != origin or target is not source:
        _check_reach(target, where)
    return End(target, where)


def landing_place(framework: Framework, origin: Location) -> Location:
    """Where the framework takes data from ``origin``: there, the host, or its current device."""
    if availability.can_use(framework, origin.kind):
        return origin
    if kind := lands_on_current(framework):
        where = availability.resolve(Location(kind, ANY))
        availability.check(where)
        return where
    if origin.kind in framework.kinds:
        warn_once(
            f"{framework.lacks(origin.kind)}, so {origin.kind} arrays are copied to the host for "
            "it. Pass device='cpu' to say that this is meant."
        )
    return CPU


def lands_on_current(framework: Framework) -> str | None:
    """For a framework that cannot live on the host, the kind whose current device it takes."""
    if availability.can_use(framework, CPU.kind):
        return None
    able = [kind for kind in framework.kinds if not framework.lacks(kind)]
    return next(iter(able or framework.kinds), None)


def _check_reach(framework: Framework, where: Location) -> None:
    """Raise unless the framework can have arrays on the device."""
    if where.kind not in framework.kinds:
        other = registry.runtimes[where.kind].array_framework
        advice = ""
        if other:
            advice = f", such as {other!r}"
        raise ExchangeError(
            f"{framework.name} arrays cannot live on {spell(where)}. "
            f"Name a framework that can{advice}."
        )
    if reason := framework.lacks(where.kind):
        raise availability.unavailable(spell(where), reason)


def one_device(where: Location) -> Location:
    """An array that is spread over several devices is gathered on the first."""
    if where.index != ANY:
        return where
    return where._replace(index=0)


def _caster(start: End, goal: End, old: str, new: str) -> End:
    """Who casts, and where. If either end is the host, it is there."""
    from .cast import rounds_alike

    where = start.where
    if on_host(goal.where) and not on_host(where):
        where = goal.where
    stays = goal.framework is start.framework
    if start.where.kind == "meta" or (stays and where.index == ANY):
        return start
    where = one_device(where)
    if rounds_alike(old, new):
        for framework in (goal.framework, start.framework, _imported_xp(where)):
            if framework and availability.can_use(framework, where.kind):
                if framework.can_cast(old, new, where):
                    return End(framework, where)
    # NumPy has to cast. Within one framework, the step sees to that, and so keeps a gradient.
    if stays and availability.can_use(start.framework, where.kind):
        return End(start.framework, where)
    return End(host_framework(), CPU)


def _imported_xp(where: Location) -> Framework | None:
    """The device's NumPy-like framework, if the program has imported it."""
    registry.imported()
    found = registry.libraries.get(registry.runtimes[where.kind].array_framework or "")
    return found if isinstance(found, Framework) else None


def _way(start: End, goal: End, purpose: Action, options: Options) -> list[Step]:
    """The steps between two ends. ``purpose`` is SHARE, BORROW, HAND_ON or COPY."""
    (source, origin), (target, where) = start, goal

    def step(action: Action, first: End = start, last: End = goal) -> Step:
        return Step(action, *first, *last, options)

    if source is target:
        if _is_one_place(source, origin, where):
            if purpose is not Action.COPY:
                return []
            return [step(Action.COPY, last=start)]
        refuse_copy(options, f"it has to move from {spell(origin)} to {spell(where)}")
        return [step(Action.COPY)]
    if origin.index == ANY:
        refuse_copy(options, "it is spread over several devices")
        gathered = End(source, one_device(origin))
        return [step(Action.COPY, last=gathered), *_way(gathered, goal, purpose, options)]
    if origin == where or (on_host(origin) and on_host(where)):
        return _in_place(step(purpose))
    refuse_copy(options, f"it has to move from {spell(origin)} to {spell(where)}")
    if isinstance(target, Consumer):  # It can only wrap memory, so a framework moves it.
        mover = source
        if not availability.can_use(source, where.kind):
            mover = xp_of(where)
        moved = End(mover, where)
        return _way(start, moved, Action.COPY, options) + _way(moved, goal, Action.HAND_ON, options)
    # A target that moves the data itself has memory of its own, with no second copy.
    is_between_devices = not (on_host(origin) or on_host(where))
    if availability.can_use(target, origin.kind) and (target._resizable or is_between_devices):
        there = End(target, origin)
        return [step(Action.BORROW, last=there), step(Action.COPY, first=there)]
    if on_host(origin):
        return [step(Action.UPLOAD)]
    if on_host(where) and target._resizable:
        return [step(Action.DOWNLOAD)]
    host = End(host_framework(), CPU)
    return [step(Action.DOWNLOAD, last=host), *_way(host, goal, Action.HAND_ON, options)]


def _is_one_place(framework: Framework, origin: Location, where: Location) -> bool:
    """To a framework that has no virtual devices, every cpu:N is one place."""
    if where == origin:
        return True
    if where.kind != origin.kind or origin.index == ANY:
        return False
    return bool(framework.native(where) == framework.native(origin))


def _in_place(step: Step) -> list[Step]:
    """The way to another framework that can address the memory where it is.

    The memory is copied all the same if the user asked for that, if it is immutable and the target
    could write to it, or if the result should own its memory.
    """
    source, target, options = step.source, step.target, step.options
    if not target.can_share:
        refuse_copy(options, f"{target.name} can only copy")
        return [step._replace(action=Action.BORROW)]
    is_protected = source.immutable and not target.immutable
    if step.action is Action.SHARE:
        is_promised = options.readonly or options.copy is False
        must_copy = is_protected and not (target.keeps_readonly or is_promised)
    elif step.action is Action.HAND_ON:
        # NumPy's memory is seldom aligned as an immutable target needs it.
        is_unaligned = target.immutable and source is host_framework()
        must_copy = is_protected or target._resizable or is_unaligned
    else:
        must_copy = step.action is Action.COPY
    if not must_copy:
        return [step]
    if not target._makes_copies:
        return [step._replace(action=Action.COPY_FOR)]
    copy = Step(Action.COPY, target, step.where, target, step.where, options)
    return [step._replace(action=Action.BORROW), copy]
