"""Functions of other libraries that are wrapped for a while, and then put back exactly.

A `Hook` describes what is to be wrapped, `patches` does the wrapping, and `Hooks` is a set of them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from .loading import loading

if TYPE_CHECKING:
    from .patches import Patch


class Hook(NamedTuple):
    """Functions, methods or properties to be wrapped in one way.

    The hook also serves every module that has imported the function by name. A stand-in may be
    kept by whoever looked it up, so it must behave at any later time.
    """

    #: A module or a class.
    owner: Any
    #: The attributes, separated by spaces.
    names: str
    #: Takes the original function, and returns the one to stand in for it.
    wrap: Callable[[Any], Any]
    #: A call that has to go through the first of ``names``. It is tried once, and is stopped there.
    reached_by: Callable[[], object] | None = None
    #: For a library with a current GPU of its own: whether, once it has been told of the GPU to go
    #: back to after a block, it gets this call right by itself.
    only_in_blocks: bool = False


#: How many of a set are in place: none, all but those that are `Hook.only_in_blocks`, or all.
NONE, SOME, ALL = 0, 1, 2


class Hooks:
    """A set of hooks. Every method may be interrupted, and the next call finishes what was left."""

    def __init__(self) -> None:
        self.patches: dict[tuple[int, str], Patch] = {}
        self.level = NONE
        #: Those that are new, or whose place somebody else's patch has.
        self.unsure: list[Patch] = []
        self._lock = threading.RLock()

    def add(self, hooks: Iterable[Hook]) -> None:
        """Add all or none. Raises if an attribute is missing, or a hook on it would have no effect.

        Of two hooks on one attribute, the first counts.
        """
        with loading:
            from .patches import Patch, try_out

            hooks = list(hooks)  # Making them may import a module, which no lock is held for.
        with loading, self._lock:
            patches = self.patches.copy()
            for owner, names, wrap, reached_by, only_in_blocks in hooks:
                for name in names.split():
                    if (key := (id(owner), name)) not in patches:
                        patches[key] = Patch(owner, name, wrap, ALL if only_in_blocks else SOME)
                if reached_by:
                    try_out(owner, names.split()[0], reached_by)
            self.unsure += list(patches.values())[len(self.patches) :]
            self.patches = patches
            self.install(self.level)

    def install(self, level: int = ALL) -> None:
        """Have at least this many in place, also of those that are added later."""
        if level > self.level or self.unsure:
            with loading, self._lock:
                patches = self.patches.values() if level > self.level else self.unsure
                level = max(level, self.level)
                self.unsure = [x for x in patches if x.level <= level and not x.install()]
                self.level = level

    def reduce(self, needed: Callable[[], int]) -> None:
        """Put back the originals that are not needed. A thread has to say so before it installs."""
        with loading, self._lock:
            level, self.level = self.level, NONE  # From here on, `install` waits for the lock.
            level = min(level, needed())
            for patch in self.patches.values():
                if patch.level > level:
                    patch.way.remove()
            self.level = level


#: Those that stay for the rest of the process.
lasting = Hooks()
lasting.level = ALL
