"""Each thread's current GPU, changed without creating a context.

Making a GPU current creates its context. So a switch to a GPU that has none is only noted, as
*pending*, and the libraries' hooks carry it out just before the first call that needs it. The
same serves on leaving a block, when the earlier GPU was never used.

Two things make that safe beyond the hooks' reach. While a switch is pending in a block, a `Lookout`
watches for work that gets past it. And while a library is imported that changes the GPU as a side
effect, a block's GPU is *held*: the hooks stay, and put it back before each use.

`Switch.go` sets the whole state from its arguments, so it mends whatever an interrupt has left.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ...plugin import Undo, warn
from . import driver
from .lookout import Lookout
from .roster import roster

_hooks, _live = roster.hooks, driver.live
#: After this many blocks that never used a GPU, more are expected, and the hooks stay for them.
_MANY_BLOCKS = 8


class Switch:
    """One thread's state."""

    def __init__(self) -> None:
        #: The GPU that is pending or held. While this is None, the hooks have nothing to do.
        self.wanted: int | None = None
        self.pending = False
        #: Whether a GPU block is open.
        self.in_block = False
        #: Whether the libraries with a GPU of their own know of the pending one.
        self.told = False
        #: What is to be cleared away when the switch is pending no more.
        self.cleanups: set[Undo] = set()
        #: By class, the ways back from the libraries' own guards that were entered through hooks.
        self.guards: dict[type, list[Undo]] = {}
        self.lookout = Lookout()
        self._trusted_calls = self._unused_blocks = 0
        self._holder = weakref.ref(self, _thread_ended)
        hash(self._holder)  # A reference has a hash afterwards only if it was asked for it in time.

    def current(self) -> int:
        """The GPU that this thread's next allocation goes to."""
        if self.wanted is not None and (roster.leaving_contexts or not self.told):
            return self.wanted
        if roster.outdated and self.wanted is None:
            roster.update(start=False)
        return roster.own_gpus[0].get() if roster.own_gpus else driver.current() or 0

    def way_back(self) -> Undo:
        """What brings back the present state, after a switch that is about to be made."""
        if self.wanted is not None:
            return partial(self.go, self.current(), self.in_block)
        bound = driver.current()
        if roster.outdated:
            roster.update(start=bound is not None)
        index = self.current()
        if bound is None or bound == index:
            return partial(self.go, index, self.in_block)
        return partial(self._disagree, bound, index, self.in_block)

    def _disagree(self, bound: int, deferred: int, in_block: bool) -> None:
        """A library's own guard had left it on one GPU, and the driver on another."""
        self.go(bound, in_block)
        if not driver.has_context(deferred):
            self._tell(deferred)
        else:
            self.go(deferred, in_block)

    def go(self, index: int, in_block: bool, linger: bool = False) -> None:
        """Make a GPU current, for real only if it has a context or cannot wait for one.

        With ``linger``, a switch is soon to be pending again, so the hooks stay installed.
        """
        self.in_block = in_block
        if driver.has_context(index):
            return self._arrive(index, linger)
        # With no context current, every runtime takes GPU 0 by itself.
        untouched = not (index or in_block) and driver.current() is None
        if not (untouched or driver.Fork.too_late):
            if roster.broken or (in_block and roster.unhooked):
                return self.activate(index)
            return self._defer(index)
        overtaken = self._stand_down()
        self._unused_blocks += 1
        self._release(linger=self._unused_blocks > _MANY_BLOCKS)
        if untouched and not driver.Fork.too_late:
            self._tell(0)
        return _report(overtaken)

    def activate(self, index: int, linger: bool = False) -> None:
        """Make a GPU current now, creating its context if need be."""
        driver.context(index)
        self._arrive(index, linger, bind=True)

    def settle(self) -> None:
        """See to it that the GPU which should be current really is."""
        if self.wanted is None:
            _hooks.idle()
        elif self.pending:
            self.activate(self.current())
        elif (found := driver.current()) != self.wanted:
            driver.bind(self.wanted)
            _report(self._drift(found))

    def refresh(self) -> None:
        """Take account of new libraries, and of a context that the pending GPU has got."""
        if self.wanted is not None or self.in_block:
            self.go(self.current(), self.in_block)

    def using(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function on the right GPU. It is free to leave a held one for a while."""
        self.settle()
        if (held := self.wanted) is None:
            return function(*args, **kwargs)
        try:
            self.wanted = None
            return function(*args, **kwargs)
        finally:
            self.wanted = held

    def trusting(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that knows of the pending GPU, and may visit others by its own guards."""
        if not (self.lookout.on_duty and self.told):
            return function(*args, **kwargs)
        depth = self._trusted_calls
        try:
            self._trusted_calls = depth + 1
            _report(self.lookout.end(self.current()))
            return function(*args, **kwargs)
        finally:
            self._trusted_calls = depth
            self._watch()

    def as_setter(self, index: int | None, function: Callable[[], Any]) -> Any:
        """Call a library's own setter with no hook in its way, and follow it if it succeeds."""
        target, in_block, pending = self.current(), self.in_block, self.pending
        driver.start(target) if pending else self.settle()
        try:
            _report(self._stand_down())
            if pending:  # A setter may return the earlier GPU, so its library has to know it.
                roster.update(start=True)
                self._tell(target)
            result = function()
            target = self.current() if index is None else index
            return result
        finally:
            self.go(target, in_block)

    def _arrive(self, index: int, linger: bool, bind: bool = False) -> None:
        held = self.wanted is not None and not self.pending
        overtaken = self._stand_down() if self.wanted is not None else None
        if roster.outdated:
            roster.update(start=True)
        if bind or roster.unhooked or not roster.own_gpus:
            driver.bind(index)
        for own in roster.own_gpus:
            own.set(index)
        if self.in_block and roster.leaving_contexts:
            self.wanted = index
            _hooks.hold(self._holder)
        elif self._holder in _hooks.holders or not linger:
            self._release(linger or held)
        _report(overtaken)

    def _defer(self, index: int) -> None:
        overtaken = self._stand_down()
        _hooks.hold(self._holder)
        if self._tell(index):
            self.wanted, self.pending, self.told = index, True, bool(roster.own_gpus)
            self._watch()
        else:
            self.activate(index)
        _report(overtaken)

    def _tell(self, index: int) -> bool:
        """Pass a GPU without a context on to the libraries. Returns whether all could take it."""
        if roster.outdated:  # With no context current, the hooks will see a library start.
            roster.update(start=driver.current() is not None)
        for own in roster.own_gpus:  # noqa: SIM110
            if not own.defer(index):
                return False
        return True

    def _release(self, linger: bool) -> None:
        if not any(self.guards.values()):
            _hooks.release(self._holder, linger=linger)

    def _stand_down(self) -> str | None:
        """Leave the hooks nothing to do. Returns a warning if something got past them."""
        if self.pending:
            problem = self.lookout.end(self.current()) if self.lookout.on_duty else None
        else:
            problem = self._drift(driver.current()) if roster.unhooked else None
        while self.cleanups:
            self.cleanups.pop()()
        self.wanted, self.pending, self.told = None, False, False
        return problem

    def _watch(self) -> None:
        if self.pending and self.in_block and not self._trusted_calls:
            self.lookout.begin()

    def _drift(self, found: int | None) -> str | None:
        followers = [name for name in roster.unhooked if name not in roster.leaving_contexts]
        if self.wanted is None or found in (None, self.wanted) or not followers:
            return None
        return (
            f"{' or '.join(roster.leaving_contexts)} left cuda:{found} current in a block of "
            f"cuda:{self.wanted}, and {' or '.join(followers)}, which devctx has no hooks for, may "
            "have followed. Open a block around its calls, after those of the other."
        )


def _nothing() -> None:
    pass


def _report(problem: str | None) -> None:
    if problem:
        warn(problem)


def _thread_ended(holder: object, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """Hooks that stay are only a cost, so nothing depends on this being called."""
    if not finalizing():
        _hooks.release(holder)


class _Local(threading.local):
    def __init__(self) -> None:
        self.switch = Switch()


local = _Local()


def _in_child() -> None:
    """A child that cannot use CUDA may go on with host work, and no hook must get in its way."""
    if driver.Fork.too_late:
        roster.forget_started()
        local.switch.lookout.on_duty = False
        local.switch.go(0, local.switch.in_block)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)


def select(index: int) -> Undo:
    """Enter a block on a GPU."""
    switch, own = local.switch, roster.sole_gpu
    # Between GPUs that have contexts, with nothing pending, `go` comes to just one call.
    if own and not _hooks.installed and index in _live and (back := own.get()) in _live:
        undo = _quick_way_back(back, switch.in_block)
    else:
        own, undo, switch.lookout.readings = None, switch.way_back(), 0
    try:
        switch.in_block = True
        own.set(index) if own else switch.go(index, True, True)
        return undo
    except BaseException:
        undo()
        raise


@cache
def _quick_way_back(index: int, in_block: bool) -> Undo:
    def undo() -> None:
        if (own := roster.sole_gpu) and not _hooks.installed and index in _live:
            local.switch.in_block = in_block
            own.set(index)
        else:
            local.switch.go(index, in_block)

    return undo


def visit(index: int) -> Undo:
    """Make a GPU current for real, for a moment."""
    switch = local.switch
    if switch.wanted is None and not (roster.outdated or roster.leaving_contexts):
        if driver.bound() == index and switch.current() == index:
            return _nothing
    back, own = switch.way_back(), driver.users_context()

    def undo() -> None:
        back()
        if own is not None:
            driver.synchronize(index)
            driver.call("cuCtxSetCurrent", own)

    try:
        # A context that the user made has default streams of its own, which no event here orders.
        if own is not None:
            driver.call("cuCtxSynchronize")
        switch.activate(index, linger=True)
        return undo
    except BaseException:
        undo()
        raise
