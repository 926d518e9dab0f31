"""Keeping a fork out of the moments in which another thread is loading a part of devctx.

The child would inherit that thread's import locks, and hang at its first block. So each function
that imports does it in ``with loading``, which a fork waits for, and which waits for a fork.

A fork has to wait before other modules' handlers for forks run, since those take locks that loading
may need, as ``logging``'s does. So while something is loading, ``os.fork`` itself is wrapped.
"""

import os
import time
from _thread import RLock, get_ident
from importlib import import_module

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from typing import Any

_modules: "dict[str, Any]" = {}
_parts: "dict[str, Any]" = {}
#: After this many seconds a fork goes ahead, since the loading thread may be waiting for it.
_LONGEST_WAIT = 10
_fork = getattr(os, "fork", None)
#: Windows has no forks.
at_fork = getattr(os, "register_at_fork", lambda **_: None)


class _Loading:
    """A block around imports, or around changes that a child must not see half made."""

    def __init__(self) -> None:
        self.gate = RLock()
        #: The thread of each of these blocks that is open.
        self.threads: list[int] = []

    def __enter__(self) -> None:
        with self.gate:
            self.threads.append(get_ident())
            if _fork and os.fork is _fork:
                os.fork = _fork_when_loaded

    def __exit__(self, *_: object) -> None:
        self.threads.remove(get_ident())
        if _fork and not self.threads and os.fork is _fork_when_loaded:
            os.fork = _fork

    def before_fork(self) -> None:
        """Wait until no other thread is loading, and keep any from starting.

        The gate stays held until the fork has been made, and is then released in both processes.
        """
        deadline = time.monotonic() + _LONGEST_WAIT
        while self.gate.acquire() and time.monotonic() < deadline:
            if set(self.threads) <= {get_ident()}:
                return
            self.gate.release()  # An import that is under way may need to pass it.
            time.sleep(0.001)


def _fork_when_loaded() -> int:
    """Stand in for ``os.fork``, so that the wait comes before any module's handlers for forks."""
    loading.before_fork()
    try:
        return _fork()  # type: ignore[misc, no-any-return]
    finally:
        loading.gate.release()


loading = _Loading()
at_fork(
    before=loading.before_fork,
    after_in_parent=loading.gate.release,
    after_in_child=loading.gate.release,
)


def brief_lock() -> RLock:
    """A lock for code that imports nothing, and runs too often to be in ``with loading``.

    A child finds it free, by the call that ``logging`` makes for its own locks.
    """
    lock = RLock()
    at_fork(after_in_child=lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    return lock


def load(name: str) -> "Any":
    """Return a module, for code that runs often. Only the first call has to wait for a fork."""
    if name not in _modules:
        with loading:
            _modules[name] = import_module(name)
    return _modules[name]


def part(name: str) -> "Any":
    """Return a module of devctx's that few programs need. It is imported the first time."""
    if name not in _parts:
        _parts[name] = load(f"devctx.{name}")
    return _parts[name]
