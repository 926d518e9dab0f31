"""The direct routes: what NumPy, torch, CuPy or a plug-in offer for plain arrays.

A route checks what differs from one array to the next, and declines with None. `transfer` then does
the work. Both have to give the same values, strides, sharing, type and writability.
"""

from __future__ import annotations

from typing import Any

from .._base.capabilities import CAPSULE, Shortcut
from .._base.framework import Framework
from .._base.locations import CPU, GPU, Location
from .._base.registry import registry
from .options import XP, Options
from .places import destination


def decline(x: Any) -> None:
    """The route where there is none."""


class Table(dict[type, Shortcut]):
    """By an array's type, the route that does all that the options ask."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def __missing__(self, cls: type) -> Shortcut:
        if len(self) > 1024:  # Some programs make types without end.
            self.clear()
        source = registry.owner(cls)
        return self.setdefault(cls, _direct(source, self.options) if source else decline)


table = registry.cached(Table)


def _direct(source: Framework, options: Options) -> Shortcut:
    target = options.target or source
    if target is source:
        return (lambda x: x) if options.is_idle() else decline
    if options.casts or target is XP or source.kinds.keys().isdisjoint(target.kinds):
        return decline
    # A route leaves an array where it is. Only what NumPy shares is sure to be on the host.
    if options.where and not (options.where == CPU and "numpy" in (source.name, target.name)):
        return decline
    if not options.copy:
        return sharing(source, target, options.readonly)
    if source.name != "numpy":
        return decline
    share, copy = sharing(source, target, True), copying(target, CPU, target, CPU)
    return lambda x: None if (view := share(x)) is None else copy(view)


@registry.cached
def sharing(source: Framework, target: Framework, is_promised: bool) -> Shortcut:
    """Return the route over the same memory. ``is_promised`` says that nobody will write to it."""
    if target.immutable and not is_promised:
        return decline
    if direct := source.exporter(target.name) or target.importer(source.name):
        return direct
    # A capsule cannot say whether its memory may be written to.
    if (target.keeps_readonly or source.immutable) and not is_promised:
        return decline
    if not ((wrap := target.importer(CAPSULE)) and (export := source.exporter(CAPSULE))):
        return decline

    def by_capsule(x: Any) -> Any:
        capsule = export(x)
        try:
            return capsule and wrap(capsule)
        except (RuntimeError, BufferError, ValueError):  # `transfer` will say what is wrong.
            return None

    return by_capsule


@registry.cached
def plan(
    source: Framework, origin: Location, options: Options
) -> tuple[Framework, Location | None, Shortcut | None]:
    """Return the target, the device if that is always the same, and any route to move there."""
    target, where = destination(source, origin, options)
    if not (options.where or where in (origin, CPU)):
        return target, None, None
    if where == origin or options.casts or options.non_blocking or options.copy is False:
        return target, where, None
    return target, where, copying(source, origin, target, where)


@registry.cached
def copying(source: Framework, origin: Location, target: Framework, where: Location) -> Shortcut:
    """Return the route to a copy, on one device or between the host and a GPU."""
    if origin == where == CPU:
        return target.copier(source.name, origin, where) or decline
    gpu = where if origin == CPU else origin
    if where not in (CPU, gpu) or gpu.kind != GPU or gpu.index < 0:
        return decline
    if target.name == "numpy":
        copy = source._downloader()
    else:
        copy = target.copier(source.name, origin, where)
    if copy is None:
        return decline
    is_ready = registry.gpu.ready_check(gpu.index)
    return lambda x: copy(x) if is_ready() else None
