"""Functions of other libraries that are wrapped for a while, and then put back exactly."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple

_IMMUTABLE_TYPE = 1 << 8
_HAVE_VECTORCALL = 1 << 11
_INHERITED = object()
#: Removing and installing the hooks costs about as much as this many needless calls of them.
_PATIENCE = 500


class Hook(NamedTuple):
    """Functions, methods or properties to be wrapped in one way.

    A module's function is also replaced wherever another module has imported it by name.
    A ``__new__`` must be written in Python, since CPython cannot put back one that is in C.
    A stand-in may be kept by whoever looked it up, so it must behave at any later time.
    """

    #: A module or a class.
    owner: Any
    #: The attributes, separated by spaces.
    names: str
    #: Takes the original function, and returns the one to stand in for it.
    wrap: Callable[[Any], Any]
    #: Asked each time that the hooks are installed. While it says no, this one is left out.
    needed: Callable[[], bool] = lambda: True
    #: A call that has to go through the first of ``names``. It is tried once, and is stopped there.
    reached_by: Callable[[], object] | None = None


class Hooks:
    """A set of hooks, which is installed for as long as anybody holds it.

    Every method may be interrupted at any point. The next call finishes what was left.
    """

    def __init__(self) -> None:
        self._patches: dict[tuple[int, str], _Patch] = {}
        #: While this is empty, no hook has anything to do.
        self.holders: set[object] = set()
        self._searched: set[str] = set()
        #: Whether any hook may be in place, and whether all are.
        self.installed = self._complete = False
        self._needless_calls = 0
        self._lock = lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )

    def add(self, hooks: Iterable[Hook]) -> None:
        """Add all or none. Of two hooks on one attribute, the first counts.

        Raises if an attribute is missing, or if replacing it would have no effect.
        """
        hooks = list(hooks)
        patches = [_Patch(hook, name) for hook in hooks for name in hook.names.split()]
        with self._lock:
            for hook in hooks:
                _try_out(hook)
            for patch in patches:
                self._patches.setdefault((id(patch.hook.owner), patch.name), patch)
            self._searched.clear()
            self.reinstall()

    def hold(self, holder: object) -> None:
        """Have the hooks installed until ``holder`` is released."""
        self.holders.add(holder)
        if not self._complete:
            with self._lock:
                self._install()

    def release(self, holder: object, *, linger: bool = False) -> None:
        """With ``linger``, the hooks will soon be needed again, and stay until `idle` objects."""
        self.holders.discard(holder)
        self._needless_calls = 0
        if self.installed and not linger:
            with self._lock:
                self._remove_if_unheld()

    def idle(self) -> None:
        """For a hook to call when it finds that it has nothing to do."""
        self._needless_calls += 1
        if self._needless_calls > _PATIENCE:
            self.release(None)

    def reinstall(self) -> None:
        """Take account of a change in what is `Hook.needed`."""
        with self._lock:
            self._complete = False
            self._install() if self.holders else self._remove_if_unheld()

    def _install(self) -> None:
        if not self._complete:
            self.installed = True
            self._find_other_names()
            for patch in self._patches.values():
                patch.install() if patch.hook.needed() else patch.remove()
            self._complete = True

    def _remove_if_unheld(self) -> None:
        # Cleared before the holders are read, so that a thread that joins now takes the lock.
        complete, self._complete = self._complete, False
        if self.holders:
            self._complete = complete
            return
        for patch in self._patches.values():
            patch.remove()
        self.installed = False

    def _find_other_names(self) -> None:
        """Search each module once, and ``__main__``, which a notebook goes on adding to, always."""
        functions = {key: each for each in self._patches.values() for key in each.identities()}
        for name in sys.modules.copy().keys() - self._searched:
            module = sys.modules.get(name)
            if issubclass(type(module), ModuleType) and name.partition(".")[0] != "devctx":
                # A lazy module would load itself at an ordinary look-up.
                namespace = object.__getattribute__(module, "__dict__")
                items = namespace.copy()
                if not functions.keys().isdisjoint(map(id, items.values())):
                    for key, value in items.items():
                        if id(value) in functions:
                            functions[id(value)].add_alias(name, key, namespace)
                if getattr(items.get("__spec__"), "_initializing", False) or name == "__main__":
                    continue
            self._searched.add(name)


class _Patch:
    """One attribute, with its original and its stand-in."""

    def __init__(self, hook: Hook, name: str) -> None:
        self.hook, self.name, self.attributes = hook, name, vars(hook.owner)
        #: The namespaces that have the function too, by their module's name and its name there.
        self.aliases: dict[tuple[str, str], dict[str, Any]] = {}
        frozen = isinstance(hook.owner, type) and hook.owner.__flags__ & _IMMUTABLE_TYPE
        self.flags = _flags_of(hook.owner) if frozen else None
        if isinstance(hook.owner, type) and _is_bypassed(hook.owner, name):
            raise AttributeError(f"{hook.owner.__name__}.{name} is bypassed by a vectorcall")
        self.prepare()

    def prepare(self) -> None:
        original = self.attributes.get(self.name, _INHERITED)
        function = getattr(self.hook.owner, self.name)
        stand_in: Any
        if not callable(function):
            stand_in = property(self.hook.wrap(function.__get__), getattr(function, "fset", None))
        else:
            stand_in = self.hook.wrap(function)
            if not isinstance(function, type):
                functools.update_wrapper(stand_in, function)
            in_class = isinstance(self.hook.owner, type) and original is not _INHERITED
            static = isinstance(original, staticmethod) or not hasattr(original, "__get__")
            if self.name == "__new__" or (in_class and static):
                stand_in = staticmethod(stand_in)
        self.original, self.stand_in = original, stand_in

    def identities(self) -> tuple[int, ...]:
        """What to look for in other modules."""
        in_module = isinstance(self.hook.owner, ModuleType)
        return (id(self.original), id(self.stand_in)) if in_module else ()

    def add_alias(self, module: str, key: str, namespace: dict[str, Any]) -> None:
        """A library's own modules keep the true class, since they subclass it and test for it."""
        own = module.partition(".")[0] == self.hook.owner.__name__.partition(".")[0]
        if not (own and isinstance(self.original, type)):
            self.aliases[module, key] = namespace

    def install(self) -> None:
        held = self.attributes.get(self.name, _INHERITED)
        if held is not self.stand_in:
            if held is not self.original:  # Someone else has patched it since.
                self.prepare()
            self.put(self.stand_in)
        self.rename(self.original, self.stand_in)

    def remove(self) -> None:
        if self.attributes.get(self.name) is self.stand_in:
            self.put(self.original)
        self.rename(self.stand_in, self.original)

    def rename(self, old: object, new: object) -> None:
        for (_, key), namespace in self.aliases.items():
            if namespace.get(key) is old:
                namespace[key] = new

    def put(self, value: object) -> None:
        """One bit of ``tp_flags`` is all that makes CPython refuse to change an extension type.

        With it cleared, the interpreter updates the type's slots and caches as for any class.
        """
        try:
            if self.flags is not None:
                self.flags.value &= ~_IMMUTABLE_TYPE
            if value is _INHERITED:
                delattr(self.hook.owner, self.name)
            else:
                setattr(self.hook.owner, self.name, value)
        finally:
            if self.flags is not None:
                self.flags.value |= _IMMUTABLE_TYPE


class _Reached(BaseException):
    """It stops a trial call at the hook, past any handler of the library's."""


def _try_out(hook: Hook) -> None:
    """Raise unless the hook's ``reached_by`` arrives at it."""
    if hook.reached_by is None:
        return
    thread, name = threading.get_ident(), hook.names.split()[0]

    def trap(original: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise _Reached
            return original(*args, **kwargs)

        return stand_in

    patch = _Patch(hook._replace(wrap=trap), name)
    try:
        patch.install()
        hook.reached_by()
    except _Reached:
        return
    finally:
        patch.remove()
    raise RuntimeError(f"a call got past the hook on {hook.owner.__name__}.{name}")


def _is_bypassed(cls: type, name: str) -> bool:
    """Whether CPython takes a vectorcall in place of this method, even once it is replaced.

    A class with ``tp_vectorcall``, as Cython gives its types from 3.3, is constructed by that
    alone. Before Python 3.12, replacing ``__call__`` did not turn off its objects' vectorcall:
    https://docs.python.org/3/c-api/call.html#the-vectorcall-protocol
    """
    if name == "__call__" and not issubclass(cls, type):
        return sys.version_info < (3, 12) and bool(cls.__flags__ & _HAVE_VECTORCALL)
    if name in ("__init__", "__new__") and type(cls).__flags__ & _HAVE_VECTORCALL:
        import ctypes

        _flags_of(cls)  # This raises if types are not laid out as is assumed here.
        # The metaclass's tp_vectorcall_offset says where a class keeps its tp_vectorcall.
        offset = ctypes.c_ssize_t.from_address(_member(type(cls), 5)).value
        return ctypes.c_void_p.from_address(id(cls) + offset).value is not None
    return False


def _member(cls: type, position: int) -> int:
    """The address of a member of the type's C struct. Up to ``tp_flags``, each is one word."""
    import ctypes

    return id(cls) + object.__basicsize__ + position * ctypes.sizeof(ctypes.c_void_p)


def _flags_of(cls: type) -> Any:
    """A type's ``tp_flags``, as a writable integer, once it is seen to be where it should."""
    import ctypes

    if sys.implementation.name == "cpython":
        flags = ctypes.c_ulong.from_address(_member(cls, 19))
        if flags.value == cls.__flags__:
            return flags
    raise AttributeError(f"the methods of {cls.__name__} cannot be replaced in this interpreter")
