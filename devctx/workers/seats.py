"""Numbered seats for the workers on one host, held as locks on files.

The system gives a lock up when its holder ends, however that happens. So a worker that replaces
another finds that one's seat free, which no shared counter could tell it.
"""

from __future__ import annotations

import atexit
import itertools
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterable
from typing import NamedTuple

from .._base.availability import as_list
from .._base.locations import GPU, DeviceLike, Location
from .._base.locks import FileLock
from .._base.registry import registry
from .._blocks.device import Device, device, devices

Choice = DeviceLike | Iterable[DeviceLike] | None


class Seat(NamedTuple):
    """A worker's number, which is its own for as long as it holds the lock."""

    number: int
    lock: FileLock


class Seats:
    """One row of seats. Every copy of it, in any process on the host, means the same row."""

    def __init__(self) -> None:
        self.name = f"devctx-workers-{uuid.uuid4().hex}"
        atexit.register(_remove, self.folder(), os.getpid())

    def folder(self) -> str:
        """Several hosts may share a temporary folder."""
        return os.path.join(tempfile.gettempdir(), f"{self.name}-{socket.gethostname()}")

    def take(self) -> Seat:
        """The free seat with the lowest number."""
        os.makedirs(self.folder(), 0o700, exist_ok=True)
        numbers = itertools.count()
        while True:
            number = next(numbers)
            if lock := FileLock.try_to_take(os.path.join(self.folder(), str(number))):
                return Seat(number, lock)


def _remove(folder: str, maker: int) -> None:
    """Remove the row's folder at exit. A forked worker inherits this handler, and must not."""
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)


def named(choice: Choice) -> list[Device] | None:
    """The devices that the user has given, with their spelling checked."""
    if choice is None:
        return None
    found = list(map(device, as_list(choice)))
    if not found:
        raise ValueError("devices is empty. Pass None for the visible GPUs, or else the CPU.")
    return found


def assign(where: Location) -> None:
    """In a worker's own process, keep the libraries that start on every GPU to this one."""
    if where.kind == GPU:
        registry.gpu.assign(where.index)


def visible() -> list[Device]:
    """Return the devices that workers take by default."""
    return devices("cuda") or [device("cpu")]
