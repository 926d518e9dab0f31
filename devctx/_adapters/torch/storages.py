"""Keeping ``resize_`` from freeing memory that another framework has a view of.

It would give the storage new memory in place, so holding the storage is not enough. torch's own
answer, in ``Tensor.numpy``, is to mark the storage as not resizable. ``resize_`` then raises.
It may leave the tensor with the new shape: https://github.com/pytorch/pytorch/issues/170298
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..._base.loading import brief_lock
from ..._base.private import confirm, private_api

#: The flag is among the first fields of ``c10::StorageImpl``, which is longer than this.
_HEAD = 72
#: The process's bytes, by their addresses.
_memory = (ctypes.c_bool * sys.maxsize).from_address(0)


def fix_on_host(array: Any) -> None:
    """For good, as ``Tensor.numpy`` does, since no count would know of that method's views."""
    if array.is_cpu and (storage := array.untyped_storage()).resizable():
        with suppress(RuntimeError):  # NumPy is not installed.
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


@private_api(
    "torch's flag for a resizable storage",
    fallback="resize_ can free a GPU tensor's memory under another framework's view",
)
def _flag_offset() -> int:
    """Python can clear the flag only on the host. It is the one byte that changes then."""
    storage = torch.UntypedStorage(1, device="cpu")
    tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    before = ctypes.string_at(storage._cdata, _HEAD)
    tensor.numpy()
    after = ctypes.string_at(storage._cdata, _HEAD)
    (offset,) = [n for n in range(_HEAD) if before[n] != after[n]]
    confirm((before[offset], after[offset]) == (1, 0), "it is not a flag")
    _memory[storage._cdata + offset] = True
    confirm(storage.resizable(), "setting it has no effect")
    return offset


#: By the address of each flag that devctx has cleared, how many holds need it so.
_counts: dict[int, int] = {}
_lock = brief_lock()


class Hold:
    """Keeps a device's storage alive, and its flag cleared. The last to be freed sets it again."""

    __slots__ = ("address", "storage")

    def __init__(self, storage: Any) -> None:
        self.storage, self.address = storage, 0
        if (offset := _flag_offset.value or _flag_offset()) is not None:
            address = storage._cdata + offset
            with _lock:
                if address in _counts or storage.resizable():
                    _counts[address] = _counts.get(address, 0) + 1
                    _memory[address] = False
                    self.address = address

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not finalizing():
            with _lock:
                if others := _counts.pop(self.address) - 1:
                    _counts[self.address] = others
                else:
                    _memory[self.address] = True
