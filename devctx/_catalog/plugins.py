"""Finding plug-ins, and checking them before they are let in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ._errors import DevctxError, shorten
from ._interfaces import API_VERSION, Framework, Runtime

_GROUPS = ("devctx.runtimes", "devctx.frameworks")
RESOLVED_ON_ENTRY = ("auto", "local")


def entry_points() -> Iterator[tuple[str, Callable[[], Any]]]:
    """A label and a loader for each installed plug-in, runtimes first."""
    from importlib import metadata

    for group in _GROUPS:
        for point in metadata.entry_points(group=group):
            yield f"{point.name} ({point.value})", point.load


def checked(plugin: Any) -> Runtime | Framework:
    """An instance of a complete plug-in of this interface version, given it or its class."""
    cls = plugin if isinstance(plugin, type) else type(plugin)
    if not issubclass(cls, (Runtime, Framework)):
        given = cls.__name__ if plugin is cls else shorten(plugin)
        raise DevctxError(f"a plug-in derives from devctx.Runtime or devctx.Framework, not {given}")
    version = getattr(plugin, "api_version", API_VERSION)
    if version != API_VERSION:
        raise DevctxError(
            f"{cls.__name__} is written for version {version!r} of the plug-in interface, "
            f"and this devctx has version {API_VERSION}"
        )
    missing = sorted(cls.__abstractmethods__)
    if not missing:
        plugin = cls() if plugin is cls else plugin
        required = ("kind",) if isinstance(plugin, Runtime) else ("name", "module", "kinds")
        missing = [name for name in ("api_version", *required) if not getattr(plugin, name, None)]
    if missing:
        raise DevctxError(f"{cls.__name__} is incomplete: it lacks {', '.join(missing)}")
    instance: Runtime | Framework = plugin
    for name in names_of(instance):
        if not (isinstance(name, str) and name.isidentifier() and name == name.lower()):
            raise DevctxError(f"{cls.__name__}'s name {shorten(name)} is not a lower-case word")
    return instance


def names_of(plugin: Runtime | Framework) -> tuple[str, ...]:
    return (plugin.kind, *plugin.aliases) if isinstance(plugin, Runtime) else (plugin.name,)
