"""The two ways to put a hook in front of a function, such that nobody else can tell.

A module's function stays the same object, and gets a class whose ``__call__`` is the hook. So every
reference to it is served, under any name and from any time. Anything else is replaced in its owner.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from . import type_slots

Wrap = Callable[[Any], Any]
_INHERITED = object()


class Patch:
    """One attribute of a module or a class, and whatever is found there when it is installed."""

    def __init__(self, owner: Any, name: str, wrap: Wrap, level: int = 0) -> None:
        if isinstance(owner, type) and type_slots.is_bypassed(owner, name):
            raise AttributeError(f"{owner.__name__}.{name} is bypassed by a vectorcall")
        self.owner, self.name, self.wrap, self.level = owner, name, wrap, level
        self.way = self._find_a_way()

    def _find_a_way(self) -> InPlace | Replacement:
        found = getattr(self.owner, self.name)
        is_function = inspect.isroutine(found) and not inspect.ismethod(found)
        if isinstance(self.owner, ModuleType) and is_function:
            return InPlace(found, self.wrap)
        return Replacement(self.owner, self.name, self.wrap)

    def install(self) -> bool:
        """Return False if this has to be repeated, since a test's patch has the attribute now."""
        found = vars(self.owner).get(self.name, _INHERITED)
        if found is not self.way.original and found is not self.way.stand_in:
            self.way.remove()
            self.way = self._find_a_way()
        original = self.way.original
        if _package(type(original)) == "unittest":
            return False
        self.way.install()
        return not isinstance(original, FunctionType) or _package(original) == _package(self.owner)


class InPlace:
    """Hooks a function, compiled or not, by giving it a subclass of its class."""

    def __init__(self, function: Any, wrap: Wrap) -> None:
        self.original = self.stand_in = function
        self.plain = plain = type(function)
        # A class has these two of its own, which would hide the function's.
        members = {name: vars(plain).get(name) for name in ("__doc__", "__module__")}
        earlier = vars(plain).get("__call__")  # A hook that it has already stays in force.
        inner = earlier if isinstance(earlier, staticmethod) else unhooked(function)
        members |= {"__slots__": (), "__call__": staticmethod(wrap(inner))}
        if plain is FunctionType:  # pickle knows a function by its exact class.
            members["__reduce__"] = lambda self: self.__qualname__
        # type() would call the metaclass's tp_new, which is null for a function of Cython 3.2.
        new_class, _ = type_slots.c_constructor(type)
        with type_slots.mutable(plain):
            self.hooked = new_class(type(plain), plain.__name__, (plain,), members)

    def install(self) -> None:
        with type_slots.mutable(self.plain):
            self.original.__class__ = self.hooked

    def remove(self) -> None:
        with type_slots.mutable(self.plain):
            self.original.__class__ = self.plain


def unhooked(function: Any) -> Any:
    """Return what calls a module's function past any hook that it has, now or later."""
    plain = type(function).__mro__[-2]
    if plain is BuiltinFunctionType and type(function).__name__ != "builtin_method":
        return type_slots.twin(function)
    return functools.partial(plain.__call__, function)


class Replacement:
    """Hooks a method, a property or any other attribute by replacing it."""

    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self.owner, self.name = owner, name
        self.original = vars(owner).get(name, _INHERITED)
        self.put_back_slot: Callable[[], None] | None = None
        function = getattr(owner, name)
        if name == "__new__" and type(function) is BuiltinFunctionType:
            function, self.put_back_slot = type_slots.c_constructor(owner)
        self.stand_in: Any
        if not callable(function):
            self.stand_in = property(wrap(function.__get__), getattr(function, "fset", None))
            return
        self.stand_in = functools.update_wrapper(wrap(function), function)
        if isinstance(owner, type):
            self.stand_in.__module__ = owner.__module__  # pickle looks it up by these two.
            self.stand_in.__qualname__ = f"{owner.__qualname__}.{name}"
            binds = self.original is _INHERITED or hasattr(self.original, "__get__")
            if name == "__new__" or isinstance(self.original, staticmethod) or not binds:
                self.stand_in = staticmethod(self.stand_in)

    def install(self) -> None:
        self._put(self.stand_in)

    def remove(self) -> None:
        """Put the original back, and for ``__new__`` the type's C slot too."""
        if vars(self.owner).get(self.name) is self.stand_in:
            if self.put_back_slot:
                self.put_back_slot()
            self._put(self.original)

    def _put(self, value: object) -> None:
        """Set the attribute, or delete it if the owner had only inherited the original."""
        with type_slots.mutable(self.owner):
            if value is _INHERITED:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, value)


def _package(x: Any) -> str:
    name = x.__name__ if isinstance(x, ModuleType) else x.__module__
    return str(name).partition(".")[0]


class _Reached(BaseException):
    """It stops a trial call at the hook, past any handler of the library's."""


def try_out(owner: Any, name: str, call: Callable[[], object]) -> None:
    """Raise unless the call goes through the attribute. The call is stopped there."""
    thread = threading.get_ident()

    def trap(original: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise _Reached
            return original(*args, **kwargs)

        return stand_in

    patch = Patch(owner, name, trap)
    try:
        if not patch.install():  # It is mocked, so the call would show nothing.
            return
        call()
    except _Reached:
        return
    finally:
        patch.way.remove()
    raise RuntimeError(f"a call got past the hook on {owner.__name__}.{name}")
