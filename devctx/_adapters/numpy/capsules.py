"""NumPy takes a DLPack producer, and not the bare capsule that the fast paths have."""

from __future__ import annotations

from typing import Any

from numpy import empty, from_dlpack

#: Before NumPy 2.2.5, ``from_dlpack`` made every array read-only:
#: https://github.com/numpy/numpy/issues/28599
KEEPS_WRITABLE = from_dlpack(empty(1)).flags.writeable


class _Producer:
    """Hands NumPy a capsule that has been made already."""

    __slots__ = ("capsule",)
    capsule: Any

    def __dlpack__(self, dl_device: None = None, copy: None = None, max_version: Any = None) -> Any:
        return self.capsule


def to_numpy(capsule: Any) -> Any:
    """Return an array over a capsule's memory. It is read-only unless the capsule is versioned."""
    producer = _Producer()
    producer.capsule = capsule
    return from_dlpack(producer)
