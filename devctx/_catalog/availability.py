"""Which devices there are, which one a name stands for now, and why one cannot be used."""

from __future__ import annotations

import os

from . import _registry
from ._errors import DeviceUnavailableError, InvalidDeviceError, shorten, warn
from ._interfaces import ANY, CPU, Framework, Location, Runtime
from ._spelling import parse, spell
from .runtimes import cuda

# The first belongs to torchrun, which may itself run under one of the other two.
_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def runtime_of(kind: str, *, counted: bool = True) -> Runtime:
    """The runtime of a kind. To be ``counted``, it may have to bring in a framework."""
    runtime = _registry.runtime(kind)
    if runtime is None:
        raise InvalidDeviceError(f"devctx has no runtime for {kind!r} devices; a plug-in adds one.")
    if counted and runtime.count() is None:
        for name in _built_for(kind):
            _registry.framework(name)
        _registry.all_runtimes()
    return _registry.runtimes[kind]


def _built_for(kind: str) -> list[str]:
    builds = {name: _registry.build(name) for name in _registry.known()}
    return [name for name, build in builds.items() if build and kind in build.accelerators]


def locations() -> list[Location]:
    """Every device of the runtimes known so far that can hold data."""
    found = []
    for kind in [runtime.kind for runtime in _registry.all_runtimes() if runtime.kind != "meta"]:
        try:
            found += [Location(kind, index) for index in range(runtime_of(kind).count() or 0)]
        except Exception as error:
            warn(f"the runtime {kind!r} failed to count its devices: {error!r}")
    return found


def unavailable(name: str, reason: str) -> DeviceUnavailableError:
    available = ", ".join(map(spell, locations()))
    return DeviceUnavailableError(f"{name} is unavailable: {reason}. Available: {available}.")


def resolve(where: Location) -> Location:
    """What ``auto``, ``local`` or a kind without an index stands for now."""
    if where.index != ANY:
        return where
    if where.kind == "auto":
        return resolve(_auto())
    if where.kind == "local":
        return _local()
    _registry.loaded()  # a framework may have chosen the current device
    return Location(where.kind, _registry.runtimes[where.kind].current())


def check(where: Location) -> Runtime:
    """The device's runtime, or an error that says why the device is not there."""
    runtime = _registry.runtimes.get(where.kind)
    if runtime and runtime.has(where.index):
        return runtime
    runtime = runtime_of(where.kind)
    if runtime.has(where.index):
        return runtime
    reasons = [runtime.why_missing(where.index)]
    if not runtime.count():
        reasons += lacking(where.kind, _registry.loaded())
    raise unavailable(spell(where), ", and ".join(reasons))


def lacking(kind: str, frameworks: list[Framework]) -> list[str]:
    """What is wrong with those of the frameworks that could have this kind but cannot use it."""
    return [reason for each in frameworks if kind in each.kinds and (reason := each.lacks(kind))]


def useless(kind: str, frameworks: list[Framework], named: bool = False) -> bool:
    """Whether every framework that would use this kind is a build that cannot.

    One that is `incidental` is excused, unless it was ``named`` by the user.
    """
    concerned = [each for each in frameworks if kind in each.kinds]
    if not concerned or len(lacking(kind, concerned)) < len(concerned):
        return False
    return named or not (all(each.incidental for each in concerned) and _usable(kind))


def _usable(kind: str) -> bool:
    """Whether an installed framework can use this kind."""
    imported = {each.name: each for each in _registry.loaded()}
    if any(kind in each.kinds and not each.lacks(kind) for each in imported.values()):
        return True
    builds = [(name, _registry.build(name)) for name in _built_for(kind) if name not in imported]
    return any(kind != "cuda" or not cuda.too_new(name, b and b.cuda) for name, b in builds)


def _auto() -> Location:
    if setting := os.environ.get("DEVCTX_DEVICE", "").strip():
        try:
            where = parse(setting)
        except InvalidDeviceError as error:
            raise InvalidDeviceError(f"DEVCTX_DEVICE is wrong: {error}") from None
        if where.kind != "auto":
            return where
    for _ in range(2):
        for runtime in sorted(_registry.all_runtimes(), key=lambda each: -each.priority):
            kind = runtime.kind
            present = runtime.priority > 0 and runtime_of(kind).count()
            if present and _usable(kind) and not useless(kind, _registry.loaded()):
                return Location(kind, runtime.default_index)
        _registry.read_entry_points()
    return CPU


def _local() -> Location:
    variable = next((name for name in _RANK_VARIABLES if name in os.environ), None)
    if variable is None:
        raise unavailable("local", f"none of {', '.join(_RANK_VARIABLES)} is set by a launcher")
    rank = os.environ[variable].strip()
    if not (rank.isascii() and rank.isdigit() and len(rank) < 7):
        raise unavailable("local", f"{variable} is {shorten(rank)}, which is not a rank")
    # A scheduler that binds GPUs to tasks shows each rank its own GPU only.
    bound = variable != "LOCAL_RANK" and "CUDA_VISIBLE_DEVICES" in os.environ
    return Location("cuda", 0 if bound and runtime_of("cuda").count() == 1 else int(rank))
