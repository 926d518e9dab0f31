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


def decline(x: Any) -> None:
    """The route where there is none."""


@registry.cached
def sharing(source: Framework, target: Framework, is_promised: bool) -> Shortcut:
    """Return the route over the same memory. ``is_promised`` says that nobody will write to it."""
    if target.immutable and not is_promised:
        return decline
    if direct := source.exporter(target.name) or target.importer(source.name):
        return direct
    # A capsule cannot say whether its memory may be written to.
    if (target.keeps_readonly or source.immutable) and not (is_promised or target.immutable):
        return decline
    export = source.exporter(CAPSULE)
    if not (wrap := export and target.importer(CAPSULE)):
        return decline

    def by_capsule(x: Any) -> Any:
        capsule = export(x)
        try:
            result = None if capsule is None else wrap(capsule)
        except (RuntimeError, BufferError, ValueError):  # `transfer` will say what is wrong.
            return None
        if result is not None:
            source._note_shared(x)
        return result

    return by_capsule


@registry.cached
def copying(source: Framework, origin: Location, target: Framework, where: Location) -> Shortcut:
    """Return the route to a copy, on one device or between the host and a GPU."""
    gpus = {origin, where} - {CPU}
    if len(gpus) > 1 or any(each.kind != GPU or each.index < 0 for each in gpus):
        return decline
    is_download = gpus and target.name == "numpy"
    copy = source._downloader() if is_download else target.copier(source.name, origin, where)
    if not (copy and gpus):
        return copy or decline
    is_ready = registry.gpu.ready_check(gpus.pop().index)
    return lambda x: copy(x) if is_ready() else None
