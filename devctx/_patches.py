"""Attributes of other libraries that are wrapped for a while, and then put back exactly."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

#: Takes the original function and returns the one to stand in for it.
Wrap = Callable[[Any], Any]

_IMMUTABLE_TYPE = 1 << 8
_INHERITED = object()


class Patches:
    """A set of wrappers, installed and removed together.

    A stand-in may be kept by whoever looked it up, so it must behave at any later time.
    Raises `AttributeError` at once if an attribute is missing or cannot be replaced.
    """

    def __init__(self, table: Iterable[tuple[Any, str, Wrap]]) -> None:
        self._patches = [
            _Patch(owner, name, wrap) for owner, names, wrap in table for name in names.split()
        ]

    def install(self) -> None:
        for patch in self._patches:
            patch.install()

    def remove(self) -> None:
        for patch in self._patches:
            patch.remove()


class _Patch:
    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self.owner, self.name, self.wrap = owner, name, wrap
        frozen = isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE
        self.flags = _flags_of(owner) if frozen else None
        self.prepare()

    def held(self) -> Any:
        return self.owner.__dict__.get(self.name, _INHERITED)

    def prepare(self) -> None:
        self.stand_in: Any
        self.original, function = self.held(), getattr(self.owner, self.name)
        if not callable(function):  # a property
            self.stand_in = property(self.wrap(function.__get__))
            return
        self.stand_in = self.wrap(function)
        if not isinstance(function, type):
            functools.update_wrapper(self.stand_in, function)
        if self.name == "__new__":
            self.stand_in = staticmethod(self.stand_in)

    def install(self) -> None:
        held = self.held()
        if held is not self.stand_in:
            if held is not self.original:  # someone else has patched it since
                self.prepare()
            self.assign(self.stand_in)

    def remove(self) -> None:
        if self.held() is self.stand_in:
            self.assign(self.original)

    def assign(self, value: Any) -> None:
        if value is _INHERITED:
            delattr(self.owner, self.name)
        elif self.flags is None:
            setattr(self.owner, self.name, value)
        else:
            self.flags.value &= ~_IMMUTABLE_TYPE
            try:
                setattr(self.owner, self.name, value)
            finally:
                self.flags.value |= _IMMUTABLE_TYPE


def _flags_of(cls: type) -> Any:
    """An extension type's ``tp_flags``, as a writable integer.

    One bit there is all that makes CPython refuse ``setattr`` on the type. With it cleared for
    the moment, the interpreter updates the type's slots and caches as it does for any class.
    """
    import ctypes

    if sys.implementation.name == "cpython":
        # ob_size and eighteen pointer-sized members stand between the object header and tp_flags.
        offset = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
        flags = ctypes.c_ulong.from_address(id(cls) + offset)
        if flags.value == cls.__flags__:
            return flags
    raise AttributeError(f"the methods of {cls.__name__} cannot be replaced in this interpreter")
