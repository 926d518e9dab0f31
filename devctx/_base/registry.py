"""The runtimes and libraries that this process knows, built in or plugged in.

No lock is held while anything is imported. A library's own import ends in a call to `_load`,
and would deadlock with a thread that held the lock and waited for that import. So a thread that
finds another's work half done does that work too, and each step has to bear being repeated.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import listings, simple_runtimes
from .entry_points import EntryPoints, half_imported, when_imported
from .errors import (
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
from .loading import at_fork, load, loading, part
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
            self.add(gpu)
            gpu.note_imports()
        return gpu

    def is_free(self, name: str) -> bool:
        return name not in self or isinstance(self[name], Placeholder)

    def add(self, runtime: Runtime) -> None:
        """A runtime that takes a placeholder's kind also takes its spellings and its priority."""
        placeholder = self.get(runtime.kind)
        if isinstance(placeholder, Placeholder):
            runtime.aliases = placeholder.aliases
            runtime.bare = placeholder.bare
            runtime.priority = placeholder.priority
        self.update(dict.fromkeys((runtime.kind, *runtime.aliases), runtime))


class Registry:
    """A library has a *listing* from the start, and an adapter once it is imported.

    A listing says only which module to look out for. The adapter imports that module, so it is made
    no sooner than the program itself has. Each new adapter, runtime or plug-in moves the
    *generation* on and empties the caches, since any plan may depend on it.
    """

    def __init__(self) -> None:
        self.runtimes = _Runtimes()
        for runtime in simple_runtimes.built_in():
            self.runtimes.add(runtime)
        #: Every library that has a name, imported or not. It is replaced, and never changed.
        self.listings = listings.BUILT_IN
        #: The adapters of those that are imported. It too is replaced, so its identity dates it.
        self.libraries: dict[str, Library] = {}
        self.entry_points = EntryPoints()
        #: Counts the changes. What was worked out in an earlier generation may be out of date.
        self.generation = 0
        #: Each is called with every library as it is imported. None depends on another.
        self.subscribers: set[Callable[[Library], None]] = set()
        self.lock = threading.RLock()
        #: The libraries whose import is being looked out for.
        self.watched: set[str] = set()
        self._broken: set[str] = set()
        #: The imported frameworks that are too old, each with the message that says so.
        self.outdated: dict[str, str] = {}
        self._forgetters: list[Callable[[], None]] = []
        #: The answers of `owner` so far.
        self.owners: dict[type, Framework | None] = self.new_cache()
        self._eager: list[Any] = []

    @property
    def gpu(self) -> Cuda:
        """The runtime of the GPUs. Asking for it loads devctx's code for CUDA."""
        return self.runtimes[GPU]  # type: ignore[return-value]

    def note_change(self) -> None:
        """Put all that has been worked out from the registry out of date."""
        for runtime in list(self.runtimes.values()):
            self._teach(runtime)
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

    def _teach(self, runtime: Runtime) -> None:
        """Give each imported framework the name that a runtime has for it."""
        for name, own in runtime.names.items():
            framework = self.libraries.get(name)
            if isinstance(framework, Framework) and runtime.kind not in framework.kinds:
                framework.kinds = {**framework.kinds, runtime.kind: own}
                self.note_change()

    def all_runtimes(self) -> list[Runtime]:
        """Return each runtime once, after adding those that only an imported framework knows."""
        for framework in self.frameworks():
            for runtime in framework.runtimes():
                if self.runtimes.is_free(runtime.kind):
                    with loading, self.lock:
                        if self.runtimes.is_free(runtime.kind):
                            self.runtimes.add(runtime)
                self._teach(runtime)
        return list(dict.fromkeys([self.runtimes["cpu"], self.gpu, *self.runtimes.values()]))

    def kinds(self) -> list[str]:
        """Return every kind and alias that is known so far."""
        return [name for each in self.all_runtimes() for name in (each.kind, *each.aliases)]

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

    def whole(self) -> dict[str, Library]:
        """Return `libraries`, once no other thread is still ending the import of a core one.

        Their adapters have parts, and to load one before then could deadlock with that thread.
        """
        libraries = self.libraries
        for name in filter(half_imported, libraries.keys() & listings.CORE):
            with loading:
                __import__(name)  # Unlike import_module, this gives way in a deadlock.
        return libraries

    def imported(self, packages: set[str] | None = None) -> list[Library]:
        """The libraries that the program has imported.

        Given some packages, it loads the adapters for those only.
        """
        for name, listing in self.listings.items():
            if packages is None or packages.intersection(listing.packages):
                self._load_if_imported(name, listing)
        return list(self.whole().values())

    def frameworks(self, packages: set[str] | None = None) -> list[Framework]:
        """Return the imported libraries that have arrays."""
        return [each for each in self.imported(packages) if isinstance(each, Framework)]

    def watch(self) -> list[Library]:
        """As `imported`, and from now on the subscribers hear of each library's import.

        It leaves NumPy's adapter until that is needed, since NumPy has no device and no compiler.
        """
        self.entry_points.watch()
        for name, listing in self.listings.items():
            if name != "numpy":
                if name not in self.watched:
                    for sign in listing.signs or [listing.module]:
                        when_imported(sign, partial(self._load_or_warn, name))
                    self.watched.add(name)
                self._load_if_imported(name, listing)
        if GPU in self.runtimes:  # Another thread may have loaded one, and be yet to say so.
            self.gpu.note_imports()
        return list(self.whole().values())

    def _load_if_imported(self, name: str, listing: Listing) -> None:
        if name not in self.libraries and sys.modules.get(listing.module):
            for sign in filter(sys.modules.get, listing.signs or [listing.module]):
                # If its import is under way and is watched, that is about to load it.
                if not (name in self.watched and half_imported(sign)):
                    self._load_or_warn(name)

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
        path, library, _, _ = self.listings[name]
        with loading:
            module = importlib.import_module(path)  # It waits for another thread's import.
            if isinstance(library, str):
                if message := listings.too_old(name, str(getattr(module, "__version__", ""))):
                    self.outdated[name] = message
                    self.note_change()
                    raise OldFrameworkError(message)
                library = cast(Library, part(f"_adapters.{library}").Adapter())
            elif library is None:  # All that is known of it is that it follows the current GPU.
                library = Library()
                library.name, library.module, library.follows = name, name, (GPU,)
            with self.lock:
                if name in self.libraries:
                    return self.libraries[name]
                if isinstance(library, Framework):
                    for function in self._eager:
                        library.keep_eager(function)
                self.libraries = self.libraries | {name: library}
            if GPU in self.runtimes:
                self.gpu.note_imports()
            self.note_change()
            for subscriber in self.subscribers.copy():
                subscriber(library)
        return library

    def expect_a_compiler(self) -> None:
        """Load torch's adapter with its compiler, to mark each function before that meets it."""
        when_imported("torch._dynamo", partial(self.imported, {"torch"}))

    def eager(self, reason: str) -> Callable[[T], T]:
        """Mark a function that no framework's compiler should trace."""
        if "torch" in sys.modules:
            self.expect_a_compiler()

        def mark(function: Any) -> Any:
            # torch's compiler looks for these, and may see the function before any adapter does.
            function._torchdynamo_disable, function._torchdynamo_disable_msg = True, reason
            self._eager.append(function)
            for library in self.libraries.values():
                if isinstance(library, Framework):
                    library.keep_eager(function)
            return function

        return mark

    def is_built_in(self, name: str) -> bool:
        """Whether a name is that of one of devctx's own frameworks, which no plug-in has taken."""
        return self.listings[name] is listings.FRAMEWORKS.get(name)

    def build(self, name: str) -> Build | None:
        """Return what a built-in framework is installed as, or None if it is not installed.

        The framework is not imported to find out.
        """
        return getattr(part("_adapters.builds"), name)() if self.is_built_in(name) else None

    def framework_names(self) -> list[str]:
        return [
            name
            for name, listing in self.listings.items()
            if self.is_built_in(name) or isinstance(listing.adapter, Framework)
        ]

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
                spec = load(spec.strip())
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


def _owner_among(frameworks: list[Framework], cls: type) -> Framework | None:
    """Ask each whether a type is its array's. A failing plug-in must not stop the rest."""
    for each in frameworks:
        try:
            if each.owns(cls):
                return each
        except Exception as error:
            warn(f"the plug-in {each.name} failed on {cls.__name__}: {error!r}")
    return None


registry = Registry()
at_fork(after_in_child=registry.note_change)  # A child may have lost the devices of its parent.
