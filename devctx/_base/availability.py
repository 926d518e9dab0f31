"""Which devices there are, which one a name stands for now, and why one cannot be used.

Nothing here creates a context.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from .errors import DeviceUnavailableError, InvalidDeviceError, OldFrameworkError, warn
from .framework import Framework
from .loading import part
from .locations import ANY, GPU, DeviceLike, Location
from .registry import registry
from .runtime import Runtime
from .spelling import parse, spell


def runtime_of(kind: str, *, counted: bool = True) -> Runtime:
    """The runtime of a kind. To be ``counted``, it may have to bring in a framework."""
    runtime = registry.runtime(kind)
    if runtime is None:
        raise InvalidDeviceError(f"devctx has no runtime for {kind!r} devices; a plug-in adds one.")
    if counted and runtime.count() is None:
        for name in registry.framework_names():
            if (build := registry.build(name)) and kind in build.enumerates:
                registry.framework(name)
        registry.all_runtimes()
    return registry.runtimes[runtime.kind]


def locations(kinds: Iterable[str] | None = None) -> list[Location]:
    """Every device of these kinds, or else of all that are known so far and can hold data."""
    if kinds is None:
        kinds = [runtime.kind for runtime in registry.all_runtimes() if runtime.kind != "meta"]
    found = []
    for kind in kinds:
        try:
            found += [Location(kind, index) for index in range(runtime_of(kind).count() or 0)]
        except Exception as error:
            warn(f"the runtime {kind!r} failed to count its devices: {error!r}")
    return found


def unavailable(name: str, reason: str) -> DeviceUnavailableError:
    """Return the error for a device that is not there. It lists the devices that are."""
    available = ", ".join(map(spell, locations()))
    return DeviceUnavailableError(f"{name} is unavailable: {reason}. Available: {available}.")


def locate(spec: DeviceLike) -> Location:
    """Return the location that a device's name stands for now."""
    return resolve(parse(spec))


def as_list(given: Any) -> list[Any]:
    """Return the items of an argument that takes one value or several, such as devices."""
    is_one = isinstance(given, (str, bytes)) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def resolve(where: Location) -> Location:
    """Return the device that ``auto``, ``local``, ``free`` or a bare kind stands for now."""
    if where.index != ANY:
        return where
    if where.kind == "auto":
        return part("_base.installed").auto()  # type: ignore[no-any-return]
    if where.kind == "local":
        return part("_cuda.choosing").local()  # type: ignore[no-any-return]
    if where.kind == "free":
        return part("_cuda.choosing").claim_free()[0]  # type: ignore[no-any-return]
    registry.imported()  # A library may have chosen the current device.
    return Location(where.kind, registry.runtimes[where.kind].current())


def check(where: Location) -> Runtime:
    """The device's runtime, or an error that says why the device is not there."""
    runtime = registry.runtimes.get(where.kind)
    if runtime and runtime.has(where.index):
        return runtime
    runtime = runtime_of(where.kind)
    if runtime.has(where.index):
        return runtime
    reasons = [runtime.why_missing(where.index)]
    if not runtime.count():
        reasons += reasons_unable(where.kind, registry.frameworks())
    raise unavailable(spell(where), ", and ".join(reasons))


def refuse_outdated(kind: str, only: Collection[str] | None = None) -> None:
    """Raise if an imported framework that would use this kind of device is too old to be driven."""
    for name, message in registry.outdated.items():
        build = registry.build(name)
        is_concerned = name != "numpy" and (build is None or kind in build.kinds)
        if is_concerned and (only is None or name in only):
            raise OldFrameworkError(message)


def can_use(framework: Framework, kind: str) -> bool:
    """Whether this build of an imported framework can have arrays on a kind of device."""
    return kind in framework.kinds and not framework.lacks(kind)


@registry.cached
def xp_of(kind: str) -> Framework | None:
    """Return the NumPy-like framework of a kind of device, which is imported if need be.

    On a GPU that is CuPy, or else torch if only that can use it.
    """
    name = registry.runtimes[kind].array_framework
    if kind == GPU:
        is_able = part("_base.installed").can_use_as_installed
        if not is_able("cupy", kind) and is_able("torch", kind):
            name = "torch"
    return registry.framework(name) if name else None


def reasons_unable(kind: str, frameworks: list[Framework]) -> list[str]:
    """Return a clause for each framework that knows this kind, but whose build cannot use it."""
    return [reason for each in frameworks if kind in each.kinds and (reason := each.lacks(kind))]


def all_unable(kind: str, frameworks: list[Framework], named: bool = False) -> bool:
    """Whether every framework that would use this kind is a build that cannot.

    One that is `incidental` is excused, unless it was ``named`` by the user.
    """
    concerned = [each for each in frameworks if kind in each.kinds]
    if not concerned or any(can_use(each, kind) for each in concerned):
        return False
    is_excused = not named and all(each.incidental for each in concerned)
    return not (is_excused and part("_base.installed").anyone_can_use(kind))
