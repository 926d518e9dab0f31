"""Checking plug-ins before they are let in."""

from __future__ import annotations

from typing import Any

from .errors import DevctxError, shorten
from .framework import Framework
from .library import API_VERSION, Library
from .runtime import Runtime

RESOLVED_ON_ENTRY = ("auto", "local", "free")


def checked(plugin: Any) -> Runtime | Library:
    """An instance of a complete plug-in of this interface version, given it or its class."""
    if isinstance(plugin, type):
        cls = plugin
    else:
        cls = type(plugin)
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
    instance: Runtime | Library = plugin
    for name in names_of(instance):
        if not (isinstance(name, str) and name.isidentifier() and name == name.lower()):
            raise DevctxError(f"{cls.__name__}'s name {shorten(name)} is not a lower-case word")
    return instance


def names_of(plugin: Runtime | Library) -> tuple[str, ...]:
    """Return the names that a plug-in takes: a runtime's kind and aliases, or a library's name."""
    if not isinstance(plugin, Runtime):
        return (plugin.name,)
    return (plugin.kind, *plugin.aliases)


def label(plugin: Runtime | Library) -> str:
    """Return the name by which the report lists a plug-in. Its entry point has the same label."""
    return f"{names_of(plugin)[0]} ({type(plugin).__module__}:{type(plugin).__name__})"
