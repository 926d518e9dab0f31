"""Numbered seats for the workers on one host, held as locks on files.

The system gives a lock up when its holder ends, however that happens. So a worker that replaces
another finds that one's seat free, which no shared counter could tell it.
"""

from __future__ import annotations

import atexit
import itertools
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable

from .._blocks.device import Device, device, devices
from ..plugin import DeviceLike

Choice = DeviceLike | Iterable[DeviceLike] | None


class Seat:
    """It is held until it is given up, or is dropped, or its process ends."""

    def __init__(self, number: int, descriptor: int) -> None:
        self.number, self._open = number, [descriptor]

    def give_up(self, close: object = os.close) -> None:
        while self._open:
            close(self._open.pop())  # type: ignore[operator]

    __del__ = give_up


class Seats:
    """One row of seats. Every copy of it, in any process on the host, means the same row."""

    def __init__(self) -> None:
        self.name = f"devctx-workers-{uuid.uuid4().hex}"
        atexit.register(_remove, self.folder(), os.getpid())

    def folder(self) -> str:
        return os.path.join(tempfile.gettempdir(), self.name)

    def take(self) -> Seat:
        """The free seat with the lowest number."""
        os.makedirs(self.folder(), 0o700, exist_ok=True)
        for number in itertools.count():
            path = os.path.join(self.folder(), str(number))
            seat = Seat(number, descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            try:
                _lock(descriptor)
                break
            except (BlockingIOError, PermissionError):
                seat.give_up()
        return seat


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(folder: str, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)


def named(choice: Choice) -> list[Device] | None:
    """The devices that the user has given, with their spelling checked."""
    if choice is None:
        return None
    several = isinstance(choice, Iterable) and not isinstance(choice, (str, bytes))
    found = list(map(device, choice if several else [choice]))  # type: ignore[arg-type]
    if not found:
        raise ValueError("devices is empty. Pass None for the visible GPUs, or else the CPU.")
    return found


def visible() -> list[Device]:
    return devices("cuda") or [device("cpu")]
