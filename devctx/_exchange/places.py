"""Where an array is to end up, and which device has to be current on its way."""

from __future__ import annotations

from typing import Any

from .._base import availability
from .._base.errors import ExchangeError, warn_once
from .._base.framework import Framework, HostFramework
from .._base.locations import ANY, CPU, GPU, Location
from .._base.registry import registry
from .._base.spelling import spell
from .._base.undo import undoing
from .options import XP, Options

can_use = registry.cached(availability.can_use)
_NOTHING = undoing(None)


def xp_of(where: Location) -> Framework:
    """The NumPy-like framework of a device."""
    if framework := availability.xp_of(where.kind):
        return framework
    raise TypeError(f"name the framework that this array is to have on {spell(where)}")


def host_framework() -> HostFramework:
    """NumPy's adapter. NumPy is imported if need be."""
    return xp_of(CPU)  # type: ignore[return-value]


@registry.cached
def on_host(where: Location) -> bool:
    """Whether the host can address the device's memory."""
    return availability.runtime_of(where.kind, counted=False).host_memory


def destination(
    source: Framework, origin: Location, options: Options
) -> tuple[Framework, Location]:
    """The framework and the device of the result.

    Without a target, the framework stays if it can live on the device. Without a device, the data
    stays where it is if the target can be there.
    """
    target, where = options.target or source, options.where
    if target is XP:
        target = xp_of(where or origin)
    elif where and not options.target and where.kind not in source.kinds:
        target = availability.xp_of(where.kind) or source
    if target is source and where in (None, origin):
        return target, origin
    if not target.kinds:  # A bare module is taken at its word.
        return target, where or one_device(origin)
    if where is None:
        return target, landing_place(target, one_device(origin))
    if can_use(target, where.kind):
        return target, where
    if where.kind in target.kinds:
        raise availability.unavailable(spell(where), str(target.lacks(where.kind)))
    other = registry.runtimes[where.kind].array_framework
    advice = f", such as {other!r}" if other else ""
    raise ExchangeError(
        f"{target.name} arrays cannot live on {spell(where)}. Name a framework that can{advice}."
    )


def landing_place(framework: Framework, origin: Location) -> Location:
    """Where the framework takes data from ``origin``: there, the host, or its current device."""
    if can_use(framework, origin.kind):
        return origin
    if not can_use(framework, CPU.kind) and framework.kinds:
        able = [kind for kind in framework.kinds if can_use(framework, kind)]
        where = availability.resolve(Location((able or [*framework.kinds])[0], ANY))
        availability.check(where)
        return where
    if origin.kind in framework.kinds:
        warn_once(
            f"{framework.lacks(origin.kind)}, so {origin.kind} arrays are copied to the host for "
            "it. Pass device='cpu' to say that this is meant."
        )
    return CPU


def one_device(where: Location) -> Location:
    """An array that is spread over several devices is gathered on the first."""
    return where._replace(index=0) if where.index == ANY else where


def is_one_place(framework: Framework, origin: Location, where: Location) -> bool:
    """To a framework that has no virtual devices, every cpu:N is one place."""
    if where == origin:
        return True
    if where.kind != origin.kind or origin.index == ANY:
        return False
    return bool(framework.native(where) == framework.native(origin))


def visiting(*places: Location) -> undoing:
    """Return a block in which the first of these is current that is not on the host."""
    for where in places:
        if where.index != ANY and not on_host(where):
            runtime: Any = registry.runtimes[where.kind]
            enter = runtime.visit if where.kind == GPU else runtime.select
            return undoing(enter(where.index))
    return _NOTHING


def current_for(source: Framework, origin: Location, target: Framework, where: Location) -> undoing:
    """Return the block in which an array can go from one place to another.

    Producers export from the current device only, and some libraries leave another current.
    """
    if GPU in (origin.kind, where.kind):
        _refuse_to_spoil_a_capture(origin, where, source.name, target.name)
    return visiting(where, origin)


def _refuse_to_spoil_a_capture(origin: Location, where: Location, *names: str) -> None:
    """While a graph is being captured, only what stays on its GPU and in its streams is safe."""
    gpu = registry.gpu
    for kind, index in {(GPU, gpu.current()), origin, where}:
        if kind != GPU or index == ANY or not (captured := gpu.capturing(index)):
            continue
        if not origin == where == (GPU, index):
            raise ExchangeError(
                f"an array cannot go from {spell(origin)} to {spell(where)} while a graph is being "
                f"captured on {GPU}:{index}. Move it before the capture."
            )
        for name in names:
            if name not in captured:
                raise ExchangeError(
                    f"a graph is being captured, and {name} is not part of it. For a library "
                    "that has streams, open `with devctx.stream():` inside the capture."
                )
