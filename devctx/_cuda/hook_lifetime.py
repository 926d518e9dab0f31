"""How long the hooks stay installed: for as long as a switch can wait again for the same reason.

Installing them takes as long as a hundred blocks do, so they cannot come and go with each. Instead,
each reason to wait holds them until it has ended for good, and no thread is still waiting by it.
"""

from __future__ import annotations

import weakref
from functools import cache
from typing import NamedTuple, cast

from .._base.undo import Undo
from . import driver
from .libraries import cuda_libraries

#: The innermost GPU block of a thread: none, one with the default ``lazy``, or one with True.
NO_BLOCK, BLOCK, LAZY_BLOCK = None, "block", "lazy block"


class Reason(NamedTuple):
    """Why the hooks are installed."""

    #: It ends when this GPU gets a context. With None, it ends when any does.
    gpu: int | None
    #: Whether the hooks that are `Hook.only_in_blocks` are needed too.
    all_hooks: bool
    #: Whether it also ends when a library that keeps a GPU of its own has started, and can be told.
    until_libraries_defer: bool = False

    def has_ended(self) -> bool:
        """Whether no switch can ever wait for this reason again."""
        if self.until_libraries_defer and cuda_libraries.own_gpus and not cuda_libraries.outdated:
            return True
        if self.gpu is None:
            return bool(driver.live)
        return self.gpu in driver.live


#: The process has no context yet.
COLD = Reason(None, all_hooks=True)
#: A library that can leave another GPU current is imported. No GPU has this index, so it lasts.
DRIFT = Reason(-1, all_hooks=True)


@cache
def reason(block: str | None, gpu: int, libraries_defer: bool) -> Reason:
    """Return the reason by which a switch to this GPU would wait."""
    if block is BLOCK:
        return COLD
    if block is LAZY_BLOCK:
        return Reason(gpu, all_hooks=True)
    if libraries_defer:
        return Reason(gpu, all_hooks=False)
    return Reason(gpu, all_hooks=True, until_libraries_defer=True)


class OpenGuard(NamedTuple):
    """A library's own guard that was entered through a hook."""

    guard: object
    #: How many GPU blocks the thread had entered or resumed by then.
    after: int
    way_back: Undo


class HookUser:
    """What one thread has under way that needs the hooks, so that no other thread removes them."""

    def __init__(self) -> None:
        #: The GPU that is pending or held, if any.
        self.wanted: int | None = None
        #: While the thread's switch is pending, why it may be.
        self.reason: Reason | None = None
        self.guards: list[OpenGuard] = []
        #: What makes the libraries forget whatever they have filed under the wrong GPU.
        self.cache_cleanups: list[Undo] = []
        _users[id(self)] = self

    def note_caches(self) -> None:
        """Allow for the call under way having read the driver's GPU, and not the pending one."""
        if not self.cache_cleanups and (real := driver.current() or 0) != self.wanted:
            libraries = cuda_libraries.with_method("note_caches")
            self.cache_cleanups = [each.note_caches(real) for each in libraries]

    def clean_caches(self) -> None:
        """Drop what has been filed under the driver's GPU since `note_caches`."""
        while self.cache_cleanups:
            self.cache_cleanups.pop()()


#: That of each live thread, by its id.
_users: weakref.WeakValueDictionary[int, HookUser] = weakref.WeakValueDictionary()


class Reviewed:
    """What there was when `release_ended` last left nothing to do. No reason ends without more."""

    contexts = 0
    own_gpus: object = ()


def hold(why: Reason) -> None:
    """Install the hooks that this reason needs, if they are not installed."""
    cuda_libraries.hooks.hold(why)
    if why.all_hooks:
        cuda_libraries.block_hooks.hold(why)


def release_ended() -> None:
    """Remove the hooks whose reasons have ended, unless some thread still relies on them."""
    contexts, own_gpus = len(driver.live), cuda_libraries.own_gpus
    # A thread sets its reason before it tests it. So the threads have to be read after the test.
    ended = _ended()
    users = [user for each in _users.valuerefs() if (user := each())]
    in_use = [user.reason for user in users]
    guards_in_use = any(user.cache_cleanups or user.guards for user in users)
    for why in ended:
        if why not in in_use:
            cuda_libraries.block_hooks.release(why)
            if not guards_in_use:  # The hooks on the libraries' own guards are in this set.
                cuda_libraries.hooks.release(why)
    if not _ended():
        Reviewed.contexts, Reviewed.own_gpus = contexts, own_gpus


def _ended() -> list[Reason]:
    """Return the reasons that hold the hooks, though they no longer apply."""
    holders = cast("set[Reason]", cuda_libraries.hooks.holders.copy())
    return [why for why in holders if why.has_ended()]
