"""The few members of CPython's C struct for a type that a hook on an extension type needs.

CPython refuses to set an attribute of most extension types, and has no switch for that. The
struct's layout is no stable interface, so each member is compared with what Python reports for it
before it is written to. If they differ, the hook fails, and its library's hooks count as broken.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .loading import loading

_IMMUTABLE_TYPE, _BASE_TYPE, _HAVE_VECTORCALL = 1 << 8, 1 << 10, 1 << 11
#: Positions in PyTypeObject, in words after the object's header.
_VECTORCALL_OFFSET, _FLAGS, _NEW = 5, 19, 37
_PY_TP_NEW = 65
_lock = threading.RLock()


def _member(cls: type, position: int) -> int:
    """Return the address of a member of a type's struct. In CPython, an id is an address."""
    return id(cls) + object.__basicsize__ + position * ctypes.sizeof(ctypes.c_void_p)


def flags_of(cls: type) -> ctypes.c_ulong:
    """A type's ``tp_flags``, as a writable integer, once it is seen to be where it should."""
    if sys.implementation.name == "cpython":
        flags = ctypes.c_ulong.from_address(_member(cls, _FLAGS))
        if cls.__flags__ == flags.value:  # The look-up itself can change a flag.
            return flags
    raise AttributeError(f"the methods of {cls.__name__} cannot be replaced in this interpreter")


@contextmanager
def mutable(cls: Any) -> Iterator[None]:
    """Let an extension type be changed and derived from, for the length of a block.

    Two bits of ``tp_flags`` are all that makes CPython refuse. Without them, the interpreter makes
    its usual checks, and updates the type's slots and caches as for any class.
    """
    # All functions have one type, whose flags another thread must not put back.
    with loading, _lock:
        if not (isinstance(cls, type) and cls.__flags__ & _IMMUTABLE_TYPE):
            yield
            return
        flags, base = flags_of(cls), cls.__flags__ & _BASE_TYPE
        try:
            flags.value = flags.value & ~_IMMUTABLE_TYPE | _BASE_TYPE
            yield
        finally:
            flags.value = flags.value & ~_BASE_TYPE | _IMMUTABLE_TYPE | base


def is_bypassed(cls: type, name: str) -> bool:
    """Whether CPython takes a vectorcall in place of this method, even once it is replaced.

    A class with ``tp_vectorcall``, as Cython gives its types from 3.3, is constructed by that
    alone. Before Python 3.12, replacing ``__call__`` did not turn off its objects' vectorcall:
    https://docs.python.org/3/c-api/call.html#the-vectorcall-protocol
    """
    flags = flags_of(cls).value
    if name == "__call__" and not issubclass(cls, type):
        return sys.version_info < (3, 12) and bool(flags & _HAVE_VECTORCALL)
    if name in ("__init__", "__new__") and type(cls).__flags__ & _HAVE_VECTORCALL:
        # The metaclass's tp_vectorcall_offset says where a class keeps its tp_vectorcall.
        offset = ctypes.c_ssize_t.from_address(_member(type(cls), _VECTORCALL_OFFSET)).value
        return ctypes.c_void_p.from_address(id(cls) + offset).value is not None
    return False


def c_constructor(cls: type) -> tuple[Callable[..., Any], Callable[[], None]]:
    """A type's ``tp_new`` as a ``__new__``, and a function that writes it back to its slot.

    The type's own ``__new__`` cannot serve for either. It calls whatever is in the slot, and
    assigning it leaves the slot as it is.
    """
    slot, item = ctypes.c_void_p.from_address(_member(cls, _NEW)), ctypes.py_object
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, item, ctypes.c_int)
    address = get_slot(("PyType_GetSlot", ctypes.pythonapi))(cls, _PY_TP_NEW)
    if slot.value != address:
        raise AttributeError(f"{cls.__name__}.__new__ cannot be replaced in this interpreter")
    construct = ctypes.PYFUNCTYPE(item, item, item, item)(address)

    def new(subtype: type, /, *args: Any, **kwargs: Any) -> Any:
        return construct(subtype, args, kwargs)

    def put_back() -> None:
        slot.value = address

    return new, put_back


def twin(function: Any) -> Any:
    """Return a new object for a function in C. Its ``PyMethodDef`` comes first after the header."""
    item, pointer = ctypes.py_object, ctypes.c_void_p
    new = ctypes.PYFUNCTYPE(item, pointer, item, item)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new(pointer.from_address(_member(function, 0)), function.__self__, function.__module__)
