"""Functions of other libraries that are wrapped for a while, and then put back exactly.

A `Hook` describes what is to be wrapped, and `patches` does the wrapping. A `Hooks` set installs
its hooks while anybody holds it. It also replaces the *aliases* of a hooked function, which are the
names that other modules have imported it under.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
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


def patches_for(hooks: Iterable[Hook]) -> list[Patch]:
    """Return a patch for each attribute that the hooks name. None is installed yet.

    Raises if an attribute is missing, or if a hook on it would have no effect.
    """
    from .patches import Patch

    found = []
    for hook in hooks:
        found += [Patch(hook.owner, name, hook.wrap) for name in hook.names.split()]
        if hook.reached_by:
            _try_out(hook.owner, hook.names.split()[0], hook.reached_by)
    return found


class Hooks:
    """A set of hooks, which is installed for as long as anybody holds it.

    Every method may be interrupted at any point. The next call finishes what was left.
    """

    def __init__(self) -> None:
        self._patches: dict[tuple[int, str], Patch] = {}
        #: While this is empty, no hook has anything to do.
        self.holders: set[object] = set()
        self._searched: set[str] = set()
        #: Whether any hook may be in place, and whether all are.
        self._any_installed = self._all_installed = False
        #: Those whose function somebody else has patched, and may put back at any time.
        self._unsure: list[Patch] = []
        self._lock = threading.RLock()

    def add(self, hooks: Iterable[Hook]) -> None:
        """Add all or none. Of two hooks on one attribute, the first counts."""
        self.add_patches(patches_for(hooks))

    def add_patches(self, patches: Iterable[Patch]) -> None:
        """As `add`, for hooks that `patches_for` has checked."""
        with loading, self._lock:
            self._all_installed = False
            for patch in patches:
                self._patches.setdefault((id(patch.owner), patch.name), patch)
            self._searched.clear()
            if self.holders:
                self._install()

    def hold(self, holder: object) -> None:
        """Have the hooks installed until ``holder`` is released."""
        self.holders.add(holder)
        if self._unsure or not self._all_installed:
            with loading, self._lock:
                self._install()

    def release(self, holder: object) -> None:
        """Give up a hold. The originals are put back when the last one is given up."""
        self.holders.discard(holder)
        if self._any_installed and not self.holders:
            with loading, self._lock:
                self._remove()

    def _install(self) -> None:
        """Put every hook in place, or only those that somebody else may have displaced."""
        if self._all_installed:
            patches = self._unsure
        else:
            patches = list(self._patches.values())
        self._any_installed = True
        for patch in patches:
            patch.prepare()
        if not self._all_installed:
            self._find_aliases()
        self._unsure = [patch for patch in patches if not patch.install()]
        self._all_installed = True

    def _remove(self) -> None:
        """Put every original back, unless a holder has come meanwhile."""
        # Cleared before the holders are read, so that a thread that joins now takes the lock.
        all_installed, self._all_installed = self._all_installed, False
        if self.holders:
            self._all_installed = all_installed
            return
        self._find_aliases()
        for patch in self._patches.values():
            patch.remove()
        self._any_installed = False

    def _find_aliases(self) -> None:
        """Search each module once, and ``__main__``, which a notebook goes on adding to, always."""
        from .patches import Replacement, is_patched

        replaced: dict[int, Replacement] = {}
        for patch in self._patches.values():
            if isinstance(patch.owner, ModuleType) and isinstance(way := patch.way, Replacement):
                replaced[id(way.original)] = replaced[id(way.stand_in)] = way
        if not replaced:
            return
        by_name = {way.name: way for way in replaced.values()}
        for name in sys.modules.copy().keys() - self._searched:
            module = sys.modules.get(name)
            if issubclass(type(module), ModuleType) and name.partition(".")[0] != "devctx":
                # A lazy module would load itself at an ordinary look-up.
                namespace = object.__getattribute__(module, "__dict__")
                items = namespace.copy()
                if not replaced.keys().isdisjoint(map(id, items.values())):
                    for key, value in items.items():
                        if id(value) in replaced:
                            replaced[id(value)].aliases[name, key] = namespace
                for key in by_name.keys() & items.keys():
                    if is_patched(items[key], key):  # It may be an alias again later.
                        by_name[key].aliases[name, key] = namespace
                if getattr(items.get("__spec__"), "_initializing", False) or name == "__main__":
                    continue
            self._searched.add(name)


class _Reached(BaseException):
    """It stops a trial call at the hook, past any handler of the library's."""


def _try_out(owner: Any, name: str, call: Callable[[], object]) -> None:
    """Raise unless the call goes through the attribute. The call is stopped there."""
    from .patches import Patch

    thread = threading.get_ident()

    def trap(original: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                raise _Reached
            return original(*args, **kwargs)

        return stand_in

    patch = Patch(owner, name, trap)
    try:
        if not patch.install():  # It is mocked, so the call would show nothing.
            return
        call()
    except _Reached:
        return
    finally:
        patch.remove()
    raise RuntimeError(f"a call got past the hook on {owner.__name__}.{name}")
