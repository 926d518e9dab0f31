"""Checking plug-ins, and letting them in."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .entry_points import LIBRARIES, half_imported, when_imported
from .errors import DevctxError, shorten, warn
from .framework import Framework
from .library import API_VERSION, Library
from .listings import CORE, Listing
from .loading import loading
from .locations import GPU, GPU_ALIASES
from .registry import registry
from .runtime import Runtime
from .spelling import RESOLVED_ON_ENTRY

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")

_registered: list[Runtime | Library] = []


def register(plugin: T) -> T:
    """Add a plug-in. It creates no context, and registering the same one again does nothing.

    Args:
        plugin: A `Runtime`, a `Framework` or a `devctx.cuda.Library`, as a class or an instance.

    Returns:
        The argument, so that this can decorate a class.

    Raises:
        DevctxError: If it is incomplete, of another interface version, or takes a name in use.

    Example:
        >>> @devctx.register
        ... class Extension(devctx.cuda.Library):
        ...     api_version, name, module = 1, "extension", "my_extension"
    """
    new = _checked(plugin)
    cls, names = type(new), (new.kind, *new.aliases) if isinstance(new, Runtime) else (new.name,)
    with loading, registry.lock:
        if any(plugin is each or plugin is type(each) for each in _registered):
            return plugin
        for name in names:
            if not (isinstance(name, str) and name.isidentifier() and name == name.lower()):
                raise DevctxError(f"{cls.__name__}'s name {shorten(name)} is not a lower-case word")
            if _is_taken(name, new):
                raise DevctxError(f"{cls.__name__} is a duplicate: {name!r} is taken")
        if isinstance(new, Runtime):
            registry.runtimes.add(new)
        else:
            _list(new)
        _registered.append(new)
    # Its entry point has the same label.
    registry.entry_points.states.setdefault(f"{names[0]} ({cls.__module__}:{cls.__name__})", "ok")
    registry.note_change()
    if registry.watched:
        registry.watch()
    return plugin


def _is_taken(name: str, new: Runtime | Library) -> bool:
    if isinstance(new, Library):
        return name in registry.listings and not _gives_way(name)
    return name in (*RESOLVED_ON_ENTRY, GPU, *GPU_ALIASES) or not registry.runtimes.is_free(name)


def _gives_way(name: str) -> bool:
    """Whether a plug-in of the same name or module takes the place of a listed library."""
    return name not in CORE and not isinstance(registry.listings[name].adapter, Library)


def _list(library: Library) -> None:
    listings = dict(registry.listings)
    for name, old in registry.listings.items():
        if _gives_way(name) and (name == library.name or old.module == library.module):
            del listings[name]
            registry.libraries = {key: x for key, x in registry.libraries.items() if key != name}
            registry.watched.discard(name)
    listings[library.name] = Listing(library.module, library, (library.module.partition(".")[0],))
    registry.listings = listings


def _checked(plugin: Any) -> Runtime | Library:
    """An instance of a complete plug-in of this interface version, given it or its class."""
    cls = plugin if isinstance(plugin, type) else type(plugin)
    if not issubclass(cls, (Runtime, Library)):
        raise DevctxError(
            "a plug-in derives from devctx.Runtime, devctx.Framework or devctx.cuda.Library, "
            f"not {cls.__name__ if plugin is cls else shorten(plugin)}"
        )
    version = getattr(plugin, "api_version", API_VERSION)
    if version != API_VERSION:
        raise DevctxError(
            f"{cls.__name__} is written for version {version!r} of the plug-in interface, "
            f"and this devctx has version {API_VERSION}"
        )
    missing = sorted(getattr(cls, "__abstractmethods__", ()))
    if not missing:
        if plugin is cls:
            plugin = cls()
        required = ["kind"] if isinstance(plugin, Runtime) else ["name", "module"]
        if isinstance(plugin, Framework):
            required.append("kinds")
        missing = [name for name in ("api_version", *required) if not getattr(plugin, name, None)]
    if missing:
        raise DevctxError(f"{cls.__name__} is incomplete: it lacks {', '.join(missing)}")
    return plugin  # type: ignore[no-any-return]


def load(points: list[EntryPoint]) -> None:
    """Register installed plug-ins. Warnings come last, since a filter may turn them into errors."""
    states, faults = registry.entry_points.states, []
    for point in points:
        label = f"{point.name} ({point.value})"
        if states.get(label, "ok") == "ok":
            try:
                with loading:
                    register(point.load())
            except Exception as error:
                states[label] = f"{type(error).__name__}: {error}"
                faults.append(label)
    for label in faults:
        warn(f"the plug-in {label} is left out: {states[label]}")


def watch(points: list[EntryPoint]) -> None:
    """Load a package's plug-ins when it, or the module that one is named for, is imported."""
    for point in points:
        if point.group == LIBRARIES:
            package = point.module.partition(".")[0]
            own = [each for each in points if each.module.partition(".")[0] == package]
            for module in {point.name, package, point.module}:
                when_imported(module, partial(_on_import, own, module))


def _on_import(points: list[EntryPoint], module: str) -> None:
    """A plug-in that is itself importing the module is left until its own import ends."""
    load([each for each in points if each.module == module or not half_imported(each.module)])
