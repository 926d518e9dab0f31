"""The runtimes and frameworks that this process knows, built in or plugged in.

No lock is held while anything is imported: a framework's own import ends in a call to `_load`,
and would deadlock with a thread that held the lock and waited for that import.
"""

from __future__ import annotations

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from . import _plugins
from . import frameworks as built_in_frameworks
from ._errors import (
    DevctxError,
    MissingFrameworkError,
    UnknownFrameworkError,
    shorten,
    suggest,
    warn,
)
from ._interfaces import Build, Framework, Runtime
from .runtimes import built_in
from .runtimes.simple import Placeholder

T = TypeVar("T")


class _Known(NamedTuple):
    module: str
    plugin: Framework | None = None  # None for a built-in, whose adapter is imported late


#: By kind and by alias.
runtimes = {name: runtime for runtime in built_in() for name in _plugins.names_of(runtime)}
#: The frameworks whose module has been imported.
frameworks: dict[str, Framework] = {}
#: Each plug-in's label, with "ok" or what is wrong with it.
plugins: dict[str, str] = {}
#: Called after any change, with the framework if the change is that one was imported.
listeners: list[Callable[[Framework | None], None]] = []

_lock = threading.RLock()
_watched: set[str] = set()
_hooked: set[str] = set()
_broken: set[str] = set()
_owners: dict[type, Framework | None] = {}
_eager: list[Any] = []
_plugged: dict[str, _Known] = {}
_entry_points_read = False


@functools.cache
def _built_in() -> dict[str, _Known]:
    return {name: _Known(name) for name in built_in_frameworks.names()}


def known() -> dict[str, _Known]:
    """Every framework that has a name, imported or not."""
    return _built_in() | _plugged


def register(plugin: T) -> T:
    """Add a `Runtime` or a `Framework`, given as a class or an instance. Returns it.

    Raises `DevctxError` if it is incomplete, of another interface version, or takes a name
    that is in use. Registering the same plug-in again does nothing.
    """
    instance = _add(plugin)
    plugins.setdefault(_label(instance), "ok")
    return plugin


def _label(plugin: Runtime | Framework) -> str:
    return f"{_plugins.names_of(plugin)[0]} ({type(plugin).__module__}:{type(plugin).__name__})"


def _add(plugin: object) -> Runtime | Framework:
    new, names = _plugins.checked(plugin), known()
    with _lock:
        taken: dict[str, Any]
        if isinstance(new, Runtime):
            taken = runtimes | dict.fromkeys(_plugins.RESOLVED_ON_ENTRY)
        else:
            taken = {name: entry.plugin for name, entry in (names | _plugged).items()}
        for name in _plugins.names_of(new):
            if name in taken and not isinstance(taken[name], Placeholder):
                if taken[name] is plugin or type(taken[name]) is plugin:
                    return new
                raise DevctxError(f"{type(new).__name__} is a duplicate: {name!r} is taken")
        if isinstance(new, Runtime):
            _add_runtime(new)
        else:
            _plugged[new.name] = _Known(new.module, new)
    _changed(None)
    if _watched:
        watch()
    return new


def _add_runtime(runtime: Runtime) -> None:
    held = runtimes.get(runtime.kind)
    if isinstance(held, Placeholder):
        runtime.aliases, runtime.bare, runtime.priority = held.aliases, held.bare, held.priority
    runtimes.update(dict.fromkeys(_plugins.names_of(runtime), runtime))
    for framework in frameworks.values():
        _teach(framework, runtime)


def _teach(framework: Framework, runtime: Runtime) -> None:
    if framework.name in runtime.names and runtime.kind not in framework.kinds:
        framework.kinds = {**framework.kinds, runtime.kind: runtime.names[framework.name]}


def _changed(framework: Framework | None) -> None:
    _owners.clear()
    for listener in tuple(listeners):
        listener(framework)


def read_entry_points() -> None:
    """Once. A faulty plug-in is reported, and left out."""
    global _entry_points_read
    if _entry_points_read:
        return
    faults = []
    for label, load in _plugins.entry_points():
        if plugins.get(label, "ok") == "ok":
            try:
                register(load())
            except Exception as error:
                plugins[label] = f"{type(error).__name__}: {error}"
                faults.append(label)
    _entry_points_read = True
    for label in faults:
        warn(f"the plug-in {label} is left out: {plugins[label]}")


def all_runtimes() -> list[Runtime]:
    """Each runtime once, with those that only an imported framework knows about."""
    for framework in loaded():
        for runtime in framework.runtimes():
            with _lock:
                held, kinds = runtimes.get(runtime.kind), framework.kinds
                if held is None or isinstance(held, Placeholder):
                    _add_runtime(runtime)
                _teach(framework, runtime)
            if framework.kinds is not kinds:
                _changed(None)
    return list(dict.fromkeys(runtimes.values()))


def runtime(name: str) -> Runtime | None:
    if name not in runtimes:
        all_runtimes()
    if name not in runtimes:
        read_entry_points()
    return runtimes.get(name)


def loaded() -> list[Framework]:
    """The frameworks that the program has imported."""
    for name, entry in known().items():
        module = sys.modules.get(entry.module)
        if module and name not in frameworks:
            half_done = getattr(module.__spec__, "_initializing", False)
            if not (half_done and name in _hooked):  # or else its hook is about to load it
                _load_or_warn(name)
    return list(frameworks.values())


def watch() -> list[Framework]:
    """As `loaded`, and from now on the listeners hear of each framework as it is imported."""
    for name, entry in known().items():
        if name not in _watched:
            _watched.add(name)
            if not sys.modules.get(entry.module):
                import wrapt

                _hooked.add(name)
                hook = functools.partial(_load_or_warn, name)
                wrapt.register_post_import_hook(hook, entry.module)
    return loaded()


def _load_or_warn(name: str, _module: object = None) -> None:
    if name not in _broken:
        try:
            _load(name)
        except Exception as error:
            _broken.add(name)
            warn(f"devctx cannot drive this {name}, and leaves it alone: {error!r}")


def _load(name: str) -> Framework:
    entry = known()[name]
    importlib.import_module(entry.module)  # waits, if another thread is half-way through it
    adapter = None if entry.plugin else _package(name, ".adapter")
    with _lock:
        if name in frameworks:
            return frameworks[name]
        framework: Framework = adapter.Adapter() if adapter else entry.plugin  # type: ignore[assignment]
        for runtime in runtimes.values():
            _teach(framework, runtime)
        for function in _eager:
            framework.keep_eager(function)
        frameworks[name] = framework
    _changed(framework)
    return framework


def eager(reason: str) -> Callable[[T], T]:
    """Mark a function that no framework's compiler should trace."""

    def mark(function: Any) -> Any:
        # What torch's compiler looks for. It may see the function before an adapter is loaded.
        function._torchdynamo_disable, function._torchdynamo_disable_msg = True, reason
        _eager.append(function)
        for each in list(frameworks.values()):
            each.keep_eager(function)
        return function

    return mark


def _package(name: str, module: str = "") -> ModuleType:
    return importlib.import_module(f"{built_in_frameworks.__name__}.{name}{module}")


@functools.cache
def build(name: str) -> Build | None:
    """What a built-in framework is installed as, or None if it is not. Does not import it."""
    found: Build | None = _package(name).build() if name in _built_in() else None
    return found


def framework_name(spec: object) -> str:
    """The name of a framework, given it or its module."""
    if isinstance(spec, ModuleType):
        word = spec.__name__
    elif isinstance(spec, str):
        word = spec.strip().lower()
    else:
        raise TypeError(f"a framework is given by its name or module, not by {shorten(spec)}")
    for _ in range(2):
        for name, entry in known().items():
            if word == name or f"{word}.".startswith(f"{entry.module}."):
                return name
        read_entry_points()
    raise UnknownFrameworkError(
        f"{shorten(word)} is not a framework.{suggest(word, known())} "
        f"There are: {', '.join(known())}.{faults()}"
    )


def framework(spec: object) -> Framework:
    """A framework by its name or module, imported if it is not yet."""
    if isinstance(spec, str) and spec in frameworks:
        return frameworks[spec]
    name = framework_name(spec)
    try:
        return frameworks.get(name) or _load(name)
    except ImportError as error:
        raise MissingFrameworkError(f"{name} cannot be imported; install it: {error}") from error


def owner(cls: type) -> Framework | None:
    """The framework whose arrays are of this type."""
    try:
        return _owners[cls]
    except KeyError:
        found = next((each for each in loaded() if _owns(each, cls)), None)
    if found is None and cls.__module__ != "builtins" and not _entry_points_read:
        read_entry_points()
        return owner(cls)
    if len(_owners) > 1024:  # some programs make types without end
        _owners.clear()
    _owners[cls] = found
    return found


def _owns(framework: Framework, cls: type) -> bool:
    try:
        return framework.owns(cls)
    except Exception as error:
        warn(f"the plug-in {_label(framework)} failed on {cls.__name__}: {error!r}")
        return False


def faults() -> str:
    """A sentence on the plug-ins that were left out, for errors that they might explain."""
    left_out = [f"{label}: {state}" for label, state in plugins.items() if state != "ok"]
    return f" Plug-ins left out: {'; '.join(left_out)}." if left_out else ""
