"""Each thread's current GPU, and when a change of it may wait.

From CUDA 12, making a GPU current creates its context. So a switch to a GPU that has none can be
left *pending*, for the libraries' hooks to carry out at its first use. torch's own guard has put
off the way back like this since https://github.com/pytorch/pytorch/pull/94864.

=========  ======================================================================================
ARRIVED    The right GPU is current in the driver. The hooks have nothing to do.
HELD       The same, in a block, while an imported library such as JAX can leave another GPU
           current. The hooks put the right one back before each use.
WAITING    Pending in a block, while the process has no context on any GPU.
PROMISED   Pending in a block with ``lazy=True``, while other GPUs are in use.
RETURNING  Pending outside every block, on the way back to a GPU that was never used.
=========  ======================================================================================

`Switch.go` makes each move that a block causes. The first row that fits gives the new state.

=============================================================  ===================
The GPU has a context                                          ARRIVED or HELD
Outside blocks, for GPU 0, with no context current             ARRIVED
A library's hooks do not fit                                   Create the context
Outside blocks                                                 RETURNING
A library without hooks is imported                            Create the context
``lazy=True``                                                  WAITING or PROMISED
No GPU has a context, and no unknown CUDA code is loaded       WAITING
Otherwise                                                      Create the context
=============================================================  ===================

A hooked use creates the context, which leads to ARRIVED or HELD. Any other hooked call goes through
the table again. `go` sets the whole state from its arguments, so it mends an interrupted move.
"""

from __future__ import annotations

import threading
from functools import partial

from .._base.errors import DevctxError, warn
from .._base.undo import Undo
from . import driver, hook_lifetime, unseen
from .hook_lifetime import BLOCK, LAZY_BLOCK, NO_BLOCK
from .libraries import cuda_libraries as libraries
from .shared_objects import shared_objects

ARRIVED, HELD, WAITING, PROMISED, RETURNING = "arrived", "held", "waiting", "promised", "returning"


class Switch(hook_lifetime.HookUser):
    """One thread's state. ``wanted`` is None in ARRIVED, and in no other."""

    def __init__(self) -> None:
        super().__init__()
        self.state = ARRIVED
        self.block: str | None = NO_BLOCK
        self.blocks_entered = 0
        #: Whether the libraries that keep a GPU of their own hold the pending one by themselves.
        self.libraries_defer = False
        #: Whether this thread has been given a context.
        self.is_bound = False
        #: What is to be cleared away on leaving the present state.
        self.cleanups: set[Undo] = set()

    def current(self) -> int:
        """Return the GPU that this thread's next allocation goes to."""
        if self.wanted is not None:
            # torch's own guard may have changed a GPU that torch holds, but JAX must not count so.
            if libraries.leaving_contexts or not self.libraries_defer:
                return self.wanted
        elif libraries.outdated:
            libraries.update(start=False)
        if own_gpus := libraries.own_gpus:
            return own_gpus[0].get()
        return driver.current() or 0

    def way_back(self) -> Undo:
        """Return a function that restores the present state, after a switch that is to come."""
        if self.wanted is not None:
            return partial(self.go, self.current(), self.block)
        # A library that is on a GPU with a context has the driver there too.
        if self.is_bound and (own_gpus := libraries.own_gpus):
            if (index := own_gpus[0].get()) in driver.live:
                return partial(self.go, index, self.block)
        bound = driver.current()
        if libraries.outdated:
            libraries.update(start=bound is not None)
        index = self.current()
        if bound is None or bound == index:
            return partial(self.go, index, self.block)
        return partial(self._go_apart, bound, index, self.block)

    def go(self, index: int, block: str | None, *, keep_caches: bool = False) -> None:
        """Switch to a GPU, by the table above."""
        if self.cache_cleanups and not keep_caches:
            self.clean_caches()
        if not (driver.live or driver.started()):
            return self.go_before_the_start(index, block)
        problem = None
        if self.wanted is not None:
            if self.state is WAITING:
                problem = unseen.overtaking(self.wanted)
            elif self.state is HELD and libraries.unhooked:
                problem = unseen.drift(self.wanted, driver.current())
            self.clear()
        self.block = block
        if index in driver.live or driver.is_active(index):
            self._arrive(index)
        elif block is NO_BLOCK and index == 0 and not self.is_bound and driver.current() is None:
            libraries.defer(0)  # With no context current, every runtime takes GPU 0 by itself.
        else:
            self._wait_or_create(index, is_cold=not (driver.live or driver.any_context()))
        if problem:
            warn(problem)

    def go_before_the_start(self, index: int, block: str | None) -> None:
        """Do as `go` does, while the driver has not started and so has no contexts to ask about."""
        self.clear()
        self.block = block
        if not ((block is NO_BLOCK and index == 0) or driver.Fork.too_late):
            self._wait_or_create(index, is_cold=True)

    def activate(self, index: int) -> None:
        """Make a GPU current now, creating its context if need be."""
        driver.context(index)  # This may fail, so it comes before any change of state.
        if self.wanted is None:
            self.clean_caches()
        self.clear()
        self._arrive(index, must_bind=True)

    def settle(self) -> None:
        """Before a use: see to it that the GPU which should be current really is."""
        if self.state is HELD:
            if (found := driver.current()) != self.wanted:
                self.wanted = unseen.take_back(self.wanted, found)
        elif self.state is not ARRIVED:
            problem = self.state is WAITING and unseen.overtaking(self.wanted)
            self.note_caches()
            self.activate(self.current())
            if problem:
                raise DevctxError(problem)

    def review(self) -> None:
        """Before a call that is no use: carry the switch out only if it may wait no longer."""
        if self.state is ARRIVED:
            return
        if self.state is HELD or (self.state is WAITING and unseen.overtaking(self.wanted)):
            self.settle()
            return
        index = self.current()
        state = self._pending_state(is_cold=not driver.any_context())
        if state is not self.state or driver.has_context(index):
            self.note_caches()
            self.go(index, self.block, keep_caches=True)  # The call may yet fill them.
        elif not self.libraries_defer:
            can_start = libraries.outdated and driver.current() is not None
            if libraries.own_gpus or can_start:  # A library can now hold the GPU itself.
                self.go(index, self.block)

    def refresh(self) -> None:
        """Go through the table again, since libraries have been loaded."""
        if self.wanted is not None or self.block is not NO_BLOCK:
            self.go(self.current(), self.block)

    def clear(self) -> None:
        """Go to the state ARRIVED, without touching the driver."""
        while self.cleanups:
            self.cleanups.pop()()
        self.state, self.wanted = ARRIVED, None
        self.reason, self.libraries_defer = None, False

    def _go_apart(self, bound: int, deferred: int, block: str | None) -> None:
        """Restore what a library's own guard had left: it on one GPU, and the driver on another."""
        self.go(bound, block)
        if driver.has_context(deferred):
            self.go(deferred, block)
        else:
            libraries.defer(deferred)

    def _arrive(self, index: int, must_bind: bool = False) -> None:
        """Make a GPU that has a context current, in the driver and in each library."""
        if libraries.outdated:  # Calls that a library has queued are for the earlier GPU.
            libraries.update(start=True)
        # A library's own setter changes the driver's GPU too, if the thread has one already.
        if must_bind or libraries.unhooked or not (self.is_bound and libraries.own_gpus):
            driver.bind(index)
            self.is_bound = True
        for own in libraries.own_gpus:
            own.set(index)
        if libraries.leaving_contexts and self.block is not NO_BLOCK and driver.count() > 1:
            hook_lifetime.hold(hook_lifetime.DRIFT)
            self.state, self.wanted = HELD, index
        if hook_lifetime.Reviewed.contexts != len(driver.live):
            hook_lifetime.release_ended()

    def _pending_state(self, is_cold: bool) -> str | None:
        """Return the state in which a switch may wait now, or None: the table's last six rows."""
        if libraries.broken:
            return None
        if self.block is NO_BLOCK:
            return RETURNING
        if libraries.unhooked:
            return None
        if is_cold and (self.block is LAZY_BLOCK or not shared_objects.unhooked()):
            return WAITING
        if self.block is LAZY_BLOCK:
            return PROMISED
        return None

    def _wait_or_create(self, index: int, is_cold: bool) -> None:
        """Leave the switch to a GPU without a context pending, or else carry it out."""
        if is_cold:  # The hooks will see a library start.
            libraries.examine()
        elif libraries.outdated:
            libraries.update(start=driver.current() is not None)
        libraries_defer = bool(libraries.own_gpus)
        # This comes before the test, so that another thread cannot take the hooks away in between.
        self.reason = hook_lifetime.reason(self.block, index, libraries_defer)
        state = self._pending_state(is_cold and not driver.live)
        if state is None or index in driver.live or not libraries.defer(index):
            self.clear()  # An import while the hooks were being made may have moved the switch too.
            driver.context(index)
            self._arrive(index, must_bind=True)
            return
        if self.block is BLOCK:
            unseen.watch_loading(_after_loading)
        hook_lifetime.hold(self.reason)
        self.state, self.wanted, self.libraries_defer = state, index, libraries_defer
        if libraries_defer and hook_lifetime.Reviewed.own_gpus is not libraries.own_gpus:
            hook_lifetime.release_ended()


class _Local(threading.local):
    def __init__(self) -> None:
        self.switch = Switch()


local = _Local()


def _after_loading() -> None:
    """End a block's waiting, if the object that was just loaded has CUDA code without hooks."""
    if local.switch.reason is hook_lifetime.COLD and shared_objects.unhooked():
        local.switch.refresh()
