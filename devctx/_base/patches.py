"""The two ways to put a hook in front of a function, such that nobody else can tell.

A function that is written in Python has its body exchanged, and stays the same object. Any other
is replaced by a stand-in, which has its signature and pickles as it does.
"""

from __future__ import annotations

import copyreg
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from . import type_slots

Wrap = Callable[[Any], Any]
_INHERITED = object()
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Patch:
    """One attribute of a module or a class, and whatever is found there when it is installed."""

    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        getattr(owner, name)
        if isinstance(owner, type) and type_slots.is_bypassed(owner, name):
            raise AttributeError(f"{owner.__name__}.{name} is bypassed by a vectorcall")
        self.owner, self.name, self.wrap = owner, name, wrap
        self.way: InPlace | Replacement | None = None
        self.prepare()

    def prepare(self) -> bool:
        """Return whether the function is the library's own, and not somebody's passing patch."""
        found = vars(self.owner).get(self.name, _INHERITED)
        if self.way and self.way.fits(found):
            return self.is_own
        if _is_mock(found):
            return False
        function = found.__func__ if isinstance(found, staticmethod) else found
        in_python = type(function) is FunctionType
        self.is_own: bool = not in_python or _package(function) == _package(self.owner)
        if self.way:
            self.way.remove()
        if in_python and self.is_own and InPlace.is_possible(function):
            self.way = InPlace(found, function, self.wrap)
        else:
            self.way = Replacement(self.owner, self.name, found, self.wrap)
        return self.is_own

    def install(self) -> bool:
        """Return False if this has to be repeated, since somebody may put the original back."""
        is_own = self.prepare()
        if self.way:
            self.way.install()
        aliases = getattr(self.way, "aliases", {}).items()
        return is_own and not any(is_patched(names.get(key), key) for (_, key), names in aliases)

    def remove(self) -> None:
        if self.way:
            self.way.remove()


class InPlace:
    """Hooks a Python function by exchanging its code, so that every reference to it is served."""

    def __init__(self, attribute: object, function: Any, wrap: Wrap) -> None:
        self.attribute, self.function = attribute, function
        self.code, self.defaults = function.__code__, function.__kwdefaults__
        body = FunctionType(self.code, function.__globals__, None, function.__defaults__)
        body.__kwdefaults__ = self.defaults
        functools.update_wrapper(body, function)
        self.body, self.hook = body, wrap(body)
        self.wrapped = vars(function).get("__wrapped__")
        self._note_wrapped(body, self.wrapped)

    @staticmethod
    def is_possible(function: Any) -> bool:
        """The hook's code has no closure and is no generator, and Python requires them to match."""
        return not (function.__closure__ or function.__code__.co_flags & _RESUMABLE)

    @staticmethod
    def _note_wrapped(function: Any, wrapped: object) -> None:
        """`inspect` takes the signature and the source from there."""
        if wrapped is None:
            vars(function).pop("__wrapped__", None)
        else:
            function.__wrapped__ = wrapped

    def fits(self, found: object) -> bool:
        return found is self.attribute

    # Another thread may call it between any two of these lines.

    def install(self) -> None:
        """Give the function the code of `_call_hook`, and the hook as a keyword's default.

        The default comes first, since the new code needs it from its first call.
        """
        self._note_wrapped(self.function, self.body)
        self.function.__kwdefaults__ = {**(self.defaults or {}), "_hook": self.hook}
        self.function.__code__ = _call_hook.__code__

    def remove(self) -> None:
        """Give the function its own code back, and only then its own defaults."""
        self.function.__code__ = self.code
        self.function.__kwdefaults__ = self.defaults
        self._note_wrapped(self.function, self.wrapped)


def _call_hook(*args: Any, _hook: Callable[..., Any], **kwargs: Any) -> Any:
    """Lend its code to each function that is hooked in place."""
    return _hook(*args, **kwargs)


class Replacement:
    """Hooks any other attribute by replacing it, in its owner and wherever it was imported."""

    def __init__(self, owner: Any, name: str, original: Any, wrap: Wrap) -> None:
        self.owner, self.name, self.original = owner, name, original
        #: The other modules that have the function, by their name and its name there.
        self.aliases: dict[tuple[str, str], dict[str, Any]] = {}
        self.put_back_slot: Callable[[], None] | None = None
        function = getattr(owner, name)
        if name == "__new__" and type(function) is BuiltinFunctionType:
            function, self.put_back_slot = type_slots.c_constructor(owner)
        self.stand_in: Any
        if not callable(function):
            self.stand_in = property(wrap(function.__get__), getattr(function, "fset", None))
        elif isinstance(owner, ModuleType):
            self.stand_in = _StandIn.of(function, wrap(function), f"{owner.__name__}:{name}")
        else:
            self.stand_in = functools.update_wrapper(wrap(function), function)
            binds = original is _INHERITED or hasattr(original, "__get__")
            if name == "__new__" or isinstance(original, staticmethod) or not binds:
                self.stand_in = staticmethod(self.stand_in)

    def fits(self, found: object) -> bool:
        return found is self.original or found is self.stand_in

    def install(self) -> None:
        self._exchange(self.original, self.stand_in)

    def remove(self) -> None:
        """Put the original back, and for ``__new__`` the type's C slot too."""
        if self.put_back_slot and vars(self.owner).get(self.name) is self.stand_in:
            self.put_back_slot()
        self._exchange(self.stand_in, self.original)

    def _exchange(self, old: object, new: object) -> None:
        """Put the new value wherever the old one still is."""
        if vars(self.owner).get(self.name, _INHERITED) is old:
            if isinstance(self.owner, type):
                with type_slots.mutable(self.owner):
                    self._put(new)
            else:
                self._put(new)
        for (_, key), namespace in self.aliases.items():
            if namespace.get(key) is old:
                namespace[key] = new

    def _put(self, value: object) -> None:
        """Set the attribute, or delete it if the owner had only inherited the original."""
        if value is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


class _StandIn(functools.partial[Any]):
    """For a module's compiled function. Like that, it does not bind as a method."""

    path: str

    @classmethod
    def of(cls, original: Any, hook: Callable[..., Any], path: str) -> _StandIn:
        """Return a stand-in for the function that ``path`` names.

        Whoever kept the original must still be able to pickle it, though its name now means the
        stand-in. So its type gets a reducer that knows of that.
        """
        self = cls(hook)
        functools.update_wrapper(self, original)
        self.path = path
        if type(original) not in (FunctionType, type):
            _replaced[id(original)] = self
            copyreg.dispatch_table.setdefault(type(original), _reduce_original)
        return self

    def __get__(self, instance: object, owner: object = None) -> _StandIn:
        return self

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (self.path,)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)  # type: ignore[attr-defined]


#: By the id of each original, which its stand-in keeps alive.
_replaced: dict[int, _StandIn] = {}


def _reduce_original(function: Any) -> Any:
    """pickle refuses to write a function by its name while that name means another object."""
    stand_in = _replaced.get(id(function))
    if stand_in and pkgutil.resolve_name(stand_in.path) is not function:
        return stand_in.__reduce__()
    return function.__reduce__()


def _is_mock(value: object) -> bool:
    """Whether a value is one of `unittest.mock`'s. Without that module, there can be none."""
    mock = sys.modules.get("unittest.mock")
    return mock is not None and issubclass(type(value), mock.NonCallableMock)


def is_patched(value: object, name: str) -> bool:
    """Whether what a module has under a name looks like a test's stand-in for something else."""
    return _is_mock(value) or (type(value) is FunctionType and value.__name__ != name)


def _package(x: Any) -> str:
    name = x.__name__ if isinstance(x, ModuleType) else x.__module__
    return str(name).partition(".")[0]
