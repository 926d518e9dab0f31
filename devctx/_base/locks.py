"""A lock on a file, which the system gives up when its holder ends, however that happens."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from .loading import load


class FileLock:
    """It is held until it is given up, or is dropped, or its process ends."""

    def __init__(self, descriptor: int) -> None:
        self._open, self._holder = [descriptor], os.getpid()

    @classmethod
    def try_to_take(cls, path: str) -> FileLock | None:
        """Return the lock, or None if somebody else has it.

        The file is empty, and may be another user's. So it is opened for reading only, no link is
        followed, and opening a pipe of that name does not block.
        """
        flags = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
        try:
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
            os.chmod(path, 0o644)
        except FileExistsError:
            descriptor = os.open(path, flags)
        try:
            _lock(descriptor)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, (BlockingIOError, PermissionError)):
                return None
            raise
        return cls(descriptor)

    def give_up(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Release the lock, once. At the interpreter's exit, that is left to the system."""
        while self._open and not finalizing():
            descriptor = self._open.pop()
            if os.getpid() == self._holder:  # A forked child's copy would keep it locked.
                _lock(descriptor, unlock=True)
            os.close(descriptor)

    __del__ = give_up


def _lock(descriptor: int, unlock: bool = False) -> None:
    """Take the lock without waiting, or release it. Raises `OSError` if it is taken."""
    if sys.platform == "win32":
        msvcrt = load("msvcrt")
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK if unlock else msvcrt.LK_NBLCK, 1)
    else:
        fcntl = load("fcntl")
        fcntl.flock(descriptor, fcntl.LOCK_UN if unlock else fcntl.LOCK_EX | fcntl.LOCK_NB)
