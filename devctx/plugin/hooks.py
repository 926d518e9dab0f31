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
        self._thawed = _Thawed(patch.owner for patch in self._patches)

    def install(self) -> None:
        with self._thawed:
            for patch in self._patches:
                held = patch.attributes.get(patch.name, _INHERITED)
                if held is not patch.stand_in:
                    if held is not patch.original:  # someone else has patched it since
                        patch.prepare()
                    setattr(patch.owner, patch.name, patch.stand_in)

    def remove(self) -> None:
        with self._thawed:
            for patch in self._patches:
                if patch.attributes.get(patch.name) is not patch.stand_in:
                    continue
                if patch.original is _INHERITED:
                    delattr(patch.owner, patch.name)
                else:
                    setattr(patch.owner, patch.name, patch.original)


class _Patch:
    def __init__(self, owner: Any, name: str, wrap: Wrap) -> None:
        self.owner, self.attributes, self.name, self.wrap = owner, vars(owner), name, wrap
        self.prepare()

    def prepare(self) -> None:
        self.stand_in: Any
        self.original = self.attributes.get(self.name, _INHERITED)
        function = getattr(self.owner, self.name)
        if not callable(function):  # a property
            self.stand_in = property(self.wrap(function.__get__))
            return
        self.stand_in = self.wrap(function)
        if not isinstance(function, type):
            functools.update_wrapper(self.stand_in, function)
        if self.name == "__new__":  # one written in Python: CPython cannot put back one in C
            self.stand_in = staticmethod(self.stand_in)


class _Thawed:
    """Lets ``setattr`` work on extension types, for the length of a block.

    One bit of ``tp_flags`` is all that makes CPython refuse. With it cleared, the interpreter
    updates the type's slots and caches as it does for any class.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        frozen = {o for o in owners if isinstance(o, type) and o.__flags__ & _IMMUTABLE_TYPE}
        self.flags = list(map(_flags_of, frozen))

    def __enter__(self) -> None:
        for flags in self.flags:
            flags.value &= ~_IMMUTABLE_TYPE

    def __exit__(self, *_: object) -> None:
        for flags in self.flags:
            flags.value |= _IMMUTABLE_TYPE


def _flags_of(cls: type) -> Any:
    """A type's ``tp_flags``, as a writable integer, once it is seen to be where it should."""
    import ctypes

    if sys.implementation.name == "cpython":
        # ob_size and eighteen pointer-sized members stand between the object header and tp_flags.
        offset = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
        flags = ctypes.c_ulong.from_address(id(cls) + offset)
        if flags.value == cls.__flags__:
            return flags
    raise AttributeError(f"the methods of {cls.__name__} cannot be replaced in this interpreter")
