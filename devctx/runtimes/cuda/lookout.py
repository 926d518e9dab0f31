"""Noticing work that got past a pending switch, by the traces that it leaves in the driver."""

from __future__ import annotations

import weakref

from . import driver
from .interface import Library
from .roster import roster

#: Asking for a GPU's free memory is slow, so a block does it only this often.
_READINGS = 100


class Lookout:
    """One thread's. Unseen work gives the thread a context, or takes memory in the one it has."""

    def __init__(self) -> None:
        self.on_duty = False
        self.readings = 0
        self._gpu: int | None = None
        self._free: int | None = None
        _all[id(self)] = self

    def begin(self) -> None:
        self._gpu, self.readings = driver.current(), self.readings + 1
        worthwhile = self._gpu is not None and self.readings <= _READINGS
        self._free = driver.free_memory() if worthwhile else None
        self.on_duty = True

    def end(self, wanted: int) -> str | None:
        """A warning, if there are traces on a GPU other than the one that is wanted."""
        on_duty, self.on_duty = self.on_duty, False
        found = driver.current() if on_duty else None
        if found is None or found == wanted:
            return None
        leaving = [x for x in roster.libraries if isinstance(x, Library) and x.leaves_context]
        if any(each.has_started() for each in leaving):
            return None  # The traces are then most likely theirs.
        if self._gpu is not None:
            # Memory says nothing of this thread while others are at work on the GPUs.
            alone = len(_all) == 1 and found == self._gpu
            if not (alone and self._free and (driver.free_memory() or self._free) < self._free):
                return None
        return (
            f"something that devctx has no hook for used cuda:{found}, while the switch to "
            f"cuda:{wanted} was still pending. If it was meant for cuda:{wanted}, open the block "
            f"with devctx.device_guard('cuda:{wanted}', lazy=False)."
        )


#: The lookout of each live thread that has opened a GPU block or has passed a hook.
_all: weakref.WeakValueDictionary[int, Lookout] = weakref.WeakValueDictionary()
