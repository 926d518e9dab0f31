"""The runtimes and libraries that this process knows, built in or plugged in.

No lock is held while anything is imported. A library's own import ends in a call to `_load`,
and would deadlock with a thread that held the lock and waited for that import.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from . import listings, plugins, simple_runtimes
from .entry_points import EntryPoints, half_imported, when_imported
from .errors import (
    DevctxError,
    MissingFrameworkError,
    OldFrameworkError,
    UnknownFrameworkError,
    shorten,
    suggest,
    warn,
)
from .framework import Framework
from .library import Build, Library
from .listings import Listing
from .loading import loading, part
from .locations import GPU, GPU_ALIASES
from .runtime import Runtime
from .simple_runtimes import Placeholder

if TYPE_CHECKING:
    from .._cuda.runtime import Cuda

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class _Runtimes(dict[str, Runtime]):
    """The runtimes by kind and by alias. That of the GPUs is loaded when it is first looked up."""

    def __missing__(self, kind: str) -> Runtime:
        if kind != GPU:
            raise KeyError(kind)
        with loading:
            gpu: Cuda = part("_cuda.runtime").CUDA
            self.update(dict.fromkeys(plugins.names_of(gpu), gpu))
            gpu.note_imports()
        return gpu


class Registry:
    """A library has a *listing* from the start, and an adapter once it is imported.

    A listing says only which module to look out for. The adapter imports that module, so it is made
    no sooner than the program itself has. Each new adapter, runtime or plug-in moves the
    *generation* on and empties the caches, since any plan may depend on it.
    """

    def __init__(self) -> None:
        self.runtimes = _Runtimes(
            (name, each) for each in simple_runtimes.built_in() for name in plugins.names_of(each)
        )
        #: Every library that has a name, imported or not.
        self.listings = {each.name: each for each in listings.built_in()}
        #: The adapters of those that are imported.
        self.libraries: dict[str, Library] = {}
        self.entry_points = EntryPoints(self.add)
        #: Counts the changes. What was worked out in an earlier generation may be out of date.
        self.generation = 0
        #: Each is called with every library as it is imported. None depends on another.
        self.subscribers: set[Callable[[Library], None]] = set()
        self._lock = threading.RLock()
        self._plugged: dict[str, Library] = {}
        self._watched: set[str] = set()
        self._broken: set[str] = set()
        #: The imported frameworks that are too old, each with the message that says so.
        self.outdated: dict[str, str] = {}
        self._forgetters: list[Callable[[], None]] = []
        #: The answers of `owner` so far.
        self.owners: dict[type, Framework | None] = self.new_cache()
        self._eager: list[Any] = []

    @property
    def gpu(self) -> Cuda:
        """The runtime of the GPUs. Asking for it loads all of devctx's code for CUDA."""
        return self.runtimes[GPU]  # type: ignore[return-value]

    # Adding

    def add(self, plugin: Any) -> None:
        """Check a plug-in, and let it in."""
        new = plugins.checked(plugin)
        with self._lock:
            for name in plugins.names_of(new):
                existing = self._holder(name, new)
                if existing is plugin or type(existing) is plugin:
                    return
                if existing is not None:
                    raise DevctxError(f"{type(new).__name__} is a duplicate: {name!r} is taken")
            if isinstance(new, Runtime):
                self._add_runtime(new)
            else:
                self._add_library(new)
            self.entry_points.states.setdefault(plugins.label(new), "ok")
        self.note_change()
        if self._watched:
            self.watch()

    def _holder(self, name: str, new: Runtime | Library) -> object:
        """Return whatever has this name already, or None if the plug-in may take it."""
        if isinstance(new, Runtime):
            if name in (*plugins.RESOLVED_ON_ENTRY, GPU, *GPU_ALIASES):
                return name
            runtime = self.runtimes.get(name)
            return None if isinstance(runtime, Placeholder) else runtime
        listing = self.listings.get(name)
        if listing is None or listing.replaceable:
            return None
        return self._plugged.get(name, listing)

    def _add_runtime(self, runtime: Runtime) -> None:
        """A runtime that takes a placeholder's kind also takes its spellings and its priority."""
        placeholder = self.runtimes.get(runtime.kind)
        if isinstance(placeholder, Placeholder):
            runtime.aliases = placeholder.aliases
            runtime.bare = placeholder.bare
            runtime.priority = placeholder.priority
        self.runtimes.update(dict.fromkeys(plugins.names_of(runtime), runtime))
        for library in self.libraries.values():
            _add_kind_to(library, runtime)

    def _add_library(self, library: Library) -> None:
        """List a plugged-in library, in place of any replaceable listing of its name or module."""
        new = dict(self.listings)  # Other threads may be reading the old one.
        for old in self.listings.values():
            if old.replaceable and (old.name == library.name or old.module == library.module):
                del new[old.name]
                self.libraries.pop(old.name, None)
                self._watched.discard(old.name)
        has_arrays = isinstance(library, Framework)
        new[library.name] = Listing(
            library.name,
            library.module,
            lambda: library,
            has_arrays,
            replaceable=False,
            packages=(library.module.partition(".")[0],),
        )
        self.listings, self._plugged[library.name] = new, library

    def note_change(self) -> None:
        """Put all that has been worked out from the registry out of date."""
        for forget in self._forgetters:
            forget()
        self.generation += 1

    def new_cache(self) -> dict[Any, Any]:
        """A dict that is emptied at each change."""
        cache: dict[Any, Any] = {}
        self._forgetters.append(cache.clear)
        return cache

    def cached(self, function: F) -> F:
        """Keep a function's results until the next change."""
        keeping = lru_cache(1024)(function)
        self._forgetters.append(keeping.cache_clear)
        return keeping  # type: ignore[return-value]

    # Runtimes

    def all_runtimes(self) -> list[Runtime]:
        """Return each runtime once, after adding those that only an imported framework knows."""
        for framework in self.frameworks():
            for runtime in framework.runtimes():
                with self._lock:
                    existing, kinds = self.runtimes.get(runtime.kind), framework.kinds
                    if existing is None or isinstance(existing, Placeholder):
                        self._add_runtime(runtime)
                    _add_kind_to(framework, runtime)
                if framework.kinds is not kinds:
                    self.note_change()
        return list(dict.fromkeys([self.runtimes["cpu"], self.gpu, *self.runtimes.values()]))

    def kinds(self) -> list[str]:
        """Return every kind and alias that is known so far."""
        return [name for each in self.all_runtimes() for name in plugins.names_of(each)]

    def runtime(self, name: str) -> Runtime | None:
        """The runtime with this kind or alias. If none is known, plug-ins are loaded first."""
        if name == GPU or name in GPU_ALIASES:
            return self.gpu
        if name not in self.runtimes:
            self.all_runtimes()
        if name not in self.runtimes:
            self.entry_points.load_all()
        if name not in self.runtimes and name in self.gpu.other_names:
            return self.gpu
        return self.runtimes.get(name)

    # Libraries

    def imported(self, packages: Collection[str] | None = None) -> list[Library]:
        """The libraries that the program has imported.

        Given some packages, it loads the adapters for those only.
        """
        for name, listing in self.listings.items():
            if name not in self.libraries and sys.modules.get(listing.module):
                is_wanted = packages is None or any(
                    each.partition(".")[0] in packages
                    for each in (listing.module, *listing.packages)
                )
                # If its import is under way and is being watched, that is about to load it.
                if is_wanted and _has_come(listing, whole=name in self._watched):
                    self._load_or_warn(name)
        return list(self.libraries.values())

    def frameworks(self, packages: Collection[str] | None = None) -> list[Framework]:
        """Return the imported libraries that have arrays."""
        return [each for each in self.imported(packages) if isinstance(each, Framework)]

    def watch(self) -> list[Library]:
        """As `imported`, and from now on the subscribers hear of each library's import."""
        for name, listing in self.listings.items():
            if name not in self._watched:
                if _has_come(listing, whole=False):
                    self._load_or_warn(name)
                else:
                    for sign in listing.signs or [listing.module]:
                        when_imported(sign, partial(self._load_or_warn, name))
                self._watched.add(name)
        self.entry_points.watch()
        return self.imported()

    def _load_or_warn(self, name: str) -> None:
        """A library whose adapter fails is left alone from then on."""
        if name in self.listings and name not in self._broken:
            try:
                self._load(name)
            except Exception as error:
                self._broken.add(name)
                if name not in self.outdated:  # That is said by whatever needs the framework.
                    warn(f"devctx cannot drive this {name}, and leaves it alone: {error!r}")

    def _load(self, name: str) -> Library:
        """Import a library, make its adapter, and tell the subscribers."""
        if name in self.libraries:
            return self.libraries[name]
        listing = self.listings[name]
        module = importlib.import_module(listing.module)  # It waits for another thread's import.
        version = str(getattr(module, "__version__", ""))
        if listing.build and (message := listings.too_old(name, version)):
            self.outdated[name] = message
            self.note_change()
            raise OldFrameworkError(message)
        with loading:
            library = listing.load()
        with self._lock:
            if name in self.libraries:
                return self.libraries[name]
            for runtime in self.runtimes.values():
                _add_kind_to(library, runtime)
            for function in self._eager:
                _keep_eager(library, function)
            self.libraries[name] = library
        if GPU in self.runtimes:
            self.gpu.note_imports()
        self.note_change()
        for subscriber in self.subscribers.copy():
            subscriber(library)
        return library

    def eager(self, reason: str) -> Callable[[T], T]:
        """Mark a function that no framework's compiler should trace."""

        def mark(function: Any) -> Any:
            # torch's compiler looks for these, and may see the function before any adapter does.
            function._torchdynamo_disable, function._torchdynamo_disable_msg = True, reason
            self._eager.append(function)
            for library in list(self.libraries.values()):
                _keep_eager(library, function)
            return function

        return mark

    def build(self, name: str) -> Build | None:
        """Return what a built-in framework is installed as, or None if it is not installed.

        The framework is not imported to find out.
        """
        find = self.listings[name].build
        if not find:
            return None
        return find()

    def framework_names(self) -> list[str]:
        return [name for name, listing in self.listings.items() if listing.has_arrays]

    def name_of(self, spec: object, *, has_arrays: bool = True) -> str:
        """The name of a framework, or else of any library, given that name or its module."""
        if isinstance(spec, ModuleType):
            word = spec.__name__
        elif isinstance(spec, str):
            word = spec.strip().lower()
        else:
            raise TypeError(f"a framework is given by its name or module, not by {shorten(spec)}")
        # array-api-compat has a namespace for each framework, and other packages vendor it.
        word = word.rpartition("array_api_compat.")[2]
        for _ in range(2):  # The second time is with all plug-ins loaded.
            for name in self.framework_names() if has_arrays else self.listings:
                if word == name or f"{word}.".startswith(f"{self.listings[name].module}."):
                    return name
            self.entry_points.load_all()
        raise UnknownFrameworkError(
            f"{shorten(word)} is not a framework.{suggest(word, self.framework_names())} "
            f"There are: {', '.join(self.framework_names())}.{self.entry_points.faults()}"
        )

    def framework(self, spec: object) -> Framework:
        """A framework by its name or module, imported if it is not yet."""
        if isinstance(spec, str) and isinstance(found := self.libraries.get(spec), Framework):
            return found
        name = self.name_of(spec)
        try:
            return self._load(name)  # type: ignore[return-value]
        except OldFrameworkError:
            raise
        except ImportError as error:
            raise MissingFrameworkError(
                f"{name} cannot be imported; install it: {error}"
            ) from error

    def dlpack_module(self, spec: object) -> Any:
        """Return a module that has ``from_dlpack``, given it or its name, or else None."""
        if isinstance(spec, str):
            try:
                spec = importlib.import_module(spec.strip())
            except (ImportError, TypeError, ValueError):
                return None
        return spec if callable(getattr(spec, "from_dlpack", None)) else None

    def owner(self, cls: type) -> Framework | None:
        """The framework whose arrays are of this type."""
        try:
            return self.owners[cls]
        except KeyError:
            # Its own package's adapter is asked first, so that as a rule no other is loaded.
            packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
        found = _owner_among(self.frameworks(packages), cls) or _owner_among(self.frameworks(), cls)
        if found is None and (old := packages & self.outdated.keys()):
            raise OldFrameworkError(self.outdated[old.pop()])
        if found is None and cls.__module__ != "builtins" and not self.entry_points.all_loaded:
            self.entry_points.load_all()
            return self.owner(cls)
        if len(self.owners) > 1024:  # Some programs make types without end.
            self.owners.clear()
        self.owners[cls] = found
        return found


def _add_kind_to(library: Library, runtime: Runtime) -> None:
    """Give a framework the name that a plug-in's runtime has for it."""
    if isinstance(library, Framework) and library.name in runtime.names:
        if runtime.kind not in library.kinds:
            library.kinds = {**library.kinds, runtime.kind: runtime.names[library.name]}


def _keep_eager(library: Library, function: Callable[..., Any]) -> None:
    if isinstance(library, Framework):
        library.keep_eager(function)


def _has_come(listing: Listing, *, whole: bool) -> bool:
    """Whether a library's import has begun, or with ``whole``, has ended."""
    signs = filter(sys.modules.get, listing.signs or [listing.module])
    return any(not (whole and half_imported(sign)) for sign in signs)


def _owner_among(frameworks: list[Framework], cls: type) -> Framework | None:
    """Ask each whether a type is its array's. A failing plug-in must not stop the rest."""
    for each in frameworks:
        try:
            if each.owns(cls):
                return each
        except Exception as error:
            warn(f"the plug-in {plugins.label(each)} failed on {cls.__name__}: {error!r}")
    return None


registry = Registry()
if hasattr(os, "register_at_fork"):  # A child may have lost the devices that its parent had.
    os.register_at_fork(after_in_child=registry.note_change)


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
    registry.add(plugin)
    return plugin
