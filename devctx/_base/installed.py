"""The device that ``auto`` stands for, unless DEVCTX_DEVICE names one."""

from __future__ import annotations

from .availability import all_unable, anyone_can_use, runtime_of
from .loading import part
from .locations import CPU, GPU, Location
from .registry import registry


def best() -> Location:
    """Return a device of the best kind that a framework can use."""
    for _ in range(2):  # The second time is with all plug-ins loaded.
        for runtime in sorted(registry.all_runtimes(), key=lambda each: -each.priority):
            kind = runtime.kind
            present = runtime.priority > 0 and runtime_of(kind).count()
            if present and anyone_can_use(kind) and not all_unable(kind, registry.frameworks()):
                if kind != GPU:
                    return Location(kind, runtime.default_index)
                if willing := part("_cuda.choosing").willing():
                    current = runtime.current()
                    return Location(kind, current if current in willing else willing[0])
        registry.entry_points.load_all()
    return CPU
