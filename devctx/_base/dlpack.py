"""DLPack's C structures, to look inside a capsule without consuming it."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

from .errors import ExchangeError, shorten

# Prototypes of our own: the ones in ctypes.pythonapi are shared, and other packages retype them.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_address = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """``DLTensor``, with its device and dtype members spelled out."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    """``DLManagedTensorVersioned``."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def read(capsule: object, flags: int = 0) -> tuple[Tensor, bool | None]:
    """The tensor, valid while the capsule lives, and whether it is read-only, if it says.

    ``flags`` are set in the capsule first, if its version has any.
    """
    if _is_valid(capsule, b"dltensor"):
        return Tensor.from_address(_address(capsule, b"dltensor")), None
    if not _is_valid(capsule, b"dltensor_versioned"):
        raise ExchangeError(f"__dlpack__ returned {shorten(capsule)}, not an unused DLPack capsule")
    managed = _Versioned.from_address(_address(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise ExchangeError(f"the producer speaks DLPack {managed.major}, and devctx version 1")
    managed.flags |= flags
    return managed.tensor, bool(managed.flags & 1)
