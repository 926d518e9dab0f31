"""What the installed frameworks can use, and so what ``auto`` stands for.

What a built-in framework can do is read from its installed `Build`, so asking does not import it.
"""

from __future__ import annotations

import os

from .availability import all_unable, can_use, resolve, runtime_of
from .errors import InvalidDeviceError, MissingFrameworkError, UnknownFrameworkError
from .listings import too_old
from .loading import part
from .locations import CPU, GPU, Location
from .registry import registry
from .spelling import parse


def can_use_as_installed(name: str, kind: str) -> bool:
    """As `can_use`, for a framework that need not be imported."""
    if not registry.is_built_in(name) or name in registry.libraries:
        return can_use(registry.framework(name), kind)
    build = registry.build(name)
    if build is None or too_old(name, build.version):
        return False
    if not (kind in build.kinds or name in registry.runtimes[kind].names):
        return False
    return kind != GPU or not registry.gpu.cannot_run(name, build.kinds[kind])


def supports(framework: object, where: Location) -> bool:
    """Whether a device is there, and a framework, as installed, can hold arrays on it."""
    try:
        name = registry.name_of(framework)
        registry.all_runtimes()
        runtime = registry.runtimes[where.kind]
        is_present = runtime.count() is None or runtime.has(where.index)
        return is_present and can_use_as_installed(name, where.kind)
    except UnknownFrameworkError:
        if registry.dlpack_module(framework):  # All that is known of it is that `to` takes it.
            return where.kind == CPU.kind
        raise
    except MissingFrameworkError:
        return False


def anyone_can_use(kind: str) -> bool:
    """Whether any framework that is imported, or built in and installed, can use a kind."""
    for name in registry.framework_names():
        build = registry.build(name)
        if name in registry.libraries or (build and build.counts_for_auto):
            if can_use_as_installed(name, kind):
                return True
    return False


def chosen_for_auto() -> Location | None:
    """The device that DEVCTX_DEVICE names, if it is set to anything but ``auto``."""
    setting = os.environ.get("DEVCTX_DEVICE", "").strip() or "auto"
    try:
        where = parse(setting)
    except InvalidDeviceError as error:
        raise InvalidDeviceError(f"DEVCTX_DEVICE is wrong: {error}") from None
    return None if where.kind == "auto" else where


def auto() -> Location:
    """DEVCTX_DEVICE if it is set, or else a device of the best kind that a framework can use."""
    if chosen := chosen_for_auto():
        return resolve(chosen)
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
