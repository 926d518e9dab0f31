"""Each thread's current GPU, and when a change of it may wait.

From CUDA 12, making a GPU current creates its context. So a switch to a GPU that has none can be
left *pending*, for the libraries' hooks to carry out at its first use. torch's own guard has put
off the way back like this since https://github.com/pytorch/pytorch/pull/94864.

A thread is in one of five states.

=========  ======================================================================================
ARRIVED    The right GPU is current in the driver. The hooks have nothing to do.
HELD       The same, in a block, while an imported library such as JAX can leave another GPU
           current. The hooks put the right one back before each use.
WAITING    Pending in a block, while the process has no context on any GPU.
PROMISED   Pending in a block with ``lazy=True``, while other GPUs are in use.
RETURNING  Pending outside every block, on the way back to a GPU that was never used.
=========  ======================================================================================

`Switch.go` makes each move that a block causes. The first row that fits gives the new state.

=============================================================  =================
The GPU has a context                                          ARRIVED or HELD
Outside blocks, for GPU 0, with no context current             ARRIVED
A library's hooks do not fit                                   Create the context
Outside blocks                                                 RETURNING
A library without hooks is imported                            Create the context
``lazy=True``                                                  WAITING or PROMISED
No GPU has a context, and no unknown CUDA code is loaded       WAITING
Otherwise                                                      Create the context
=============================================================  =================

A hooked use creates the context, which leads to ARRIVED or HELD. Any other hooked call goes through
the table again. `go` sets the whole state from its arguments, so it mends an interrupted move.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ...plugin import DevctxError, Hook, Undo, warn
from . import driver, hook_lifetime
from .hook_lifetime import COLD, DRIFT, Reason, reason
from .libraries import cuda_libraries
from .shared_objects import shared_objects

ARRIVED, HELD, WAITING, PROMISED, RETURNING = "arrived", "held", "waiting", "promised", "returning"
#: The innermost GPU block of a thread: none, one with the default ``lazy``, or one with True.
NO_BLOCK, BLOCK, LAZY_BLOCK = None, "block", "lazy block"


class Switch:
    """One thread's state."""

    def __init__(self) -> None:
        self.state = ARRIVED
        self.block: str | None = NO_BLOCK
        #: The GPU that is pending or held. It is None in the state ARRIVED.
        self.wanted: int | None = None
        #: While the switch is pending, why it may be.
        self.reason: Reason | None = None
        #: Whether the libraries that keep a GPU of their own hold the pending one by themselves.
        self.libraries_defer = False
        #: Whether this thread has been given a context.
        self.is_bound = False
        #: What is to be cleared away when the switch is pending no more.
        self.cleanups: set[Undo] = set()
        #: What makes the libraries forget whatever they have filed under the wrong GPU.
        self.cache_cleanups: list[Undo] = []
        #: By class, the ways back from the libraries' own guards that were entered through hooks.
        self.guards: dict[type, list[Undo]] = {}
        _switches[id(self)] = self

    def current(self) -> int:
        """The GPU that this thread's next allocation goes to."""
        own_gpus = cuda_libraries.own_gpus
        if self.wanted is not None:
            # torch's own guard may have changed a GPU that torch holds, but JAX must not count so.
            if cuda_libraries.leaving_contexts or not self.libraries_defer:
                return self.wanted
        elif cuda_libraries.outdated:
            cuda_libraries.update(start=False)
            own_gpus = cuda_libraries.own_gpus
        if own_gpus:
            return own_gpus[0].get()
        return driver.current() or 0

    def way_back(self) -> Undo:
        """What brings back the present state, after a switch that is about to be made."""
        if self.wanted is not None:
            return partial(self.go, self.current(), self.block)
        # A library that is on a GPU with a context has the driver there too.
        if (
            self.is_bound
            and cuda_libraries.own_gpus
            and (index := cuda_libraries.own_gpus[0].get()) in driver.live
        ):
            return partial(self.go, index, self.block)
        bound = driver.current()
        if cuda_libraries.outdated:
            cuda_libraries.update(start=bound is not None)
        index = cuda_libraries.own_gpus[0].get() if cuda_libraries.own_gpus else bound or 0
        if bound is None or bound == index:
            return partial(self.go, index, self.block)
        return partial(self._disagree, bound, index, self.block)

    def _disagree(self, bound: int, deferred: int, block: str | None) -> None:
        """A library's own guard had left it on one GPU, and the driver on another."""
        self.go(bound, block)
        if driver.has_context(deferred):
            self.go(deferred, block)
        else:
            self._defer_in_libraries(deferred)

    def go(self, index: int, block: str | None) -> None:
        """Switch to a GPU, by the table above."""
        if self.cache_cleanups:
            self._clean_caches()
        if not (driver.live or driver.started()):
            return self.go_before_the_start(index, block)
        problem = None
        if self.wanted is not None:
            problem = self._end_deferral()
        self.block = block
        if index in driver.live or driver.is_active(index):
            self._arrive(index)
        elif block is NO_BLOCK and index == 0 and not self.is_bound and driver.current() is None:
            # With no context current, every runtime takes GPU 0 by itself.
            self._defer_in_libraries(0)
        elif not self._wait(index, is_cold=not driver.any_context()):
            self.activate(index)
        if problem:
            warn(problem)

    def go_before_the_start(self, index: int, block: str | None) -> None:
        """The same, while the driver has not started, and so need not be asked about contexts."""
        self._clear()
        self.block = block
        if (block is NO_BLOCK and index == 0) or driver.Fork.too_late:
            return
        if not self._wait(index, is_cold=True):
            self.activate(index)

    def activate(self, index: int) -> None:
        """Make a GPU current now, creating its context if need be."""
        driver.context(index)
        if self.cache_cleanups and self.wanted is None:
            self._clean_caches()
        self._end_deferral()
        self.is_bound = False
        self._arrive(index)

    def settle(self) -> None:
        """Before a use: see to it that the GPU which should be current really is."""
        if self.state is HELD:
            if (found := driver.current()) != self.wanted:
                self._take_back(found)
        elif self.state is not ARRIVED:
            overtaken = self._overtaken()
            self.note_caches()
            self.activate(self.current())
            if overtaken:
                raise DevctxError(overtaken)

    def review(self) -> None:
        """Before a call that is no use: carry the switch out only if it may wait no longer."""
        if self.state is ARRIVED:
            return
        if self.state is HELD or self._overtaken():
            self.settle()
            return
        index = self.current()
        state = self._state_for_waiting(is_cold=not driver.any_context())
        if state is not self.state or driver.has_context(index):
            self.note_caches()
            # `go` would clean the caches now, but the call that may fill them is yet to end.
            cleanups, self.cache_cleanups = self.cache_cleanups, []
            self.go(index, self.block)
            self.cache_cleanups = cleanups
        elif not self.libraries_defer:
            can_start = cuda_libraries.outdated and driver.current() is not None
            if cuda_libraries.own_gpus or can_start:  # A library can now hold the GPU itself.
                self.go(index, self.block)

    def refresh(self) -> None:
        """Take account of new libraries."""
        if self.wanted is not None or self.block is not NO_BLOCK:
            self.go(self.current(), self.block)

    def accept_context(self) -> None:
        """After a hooked call that may have visited a GPU of its own, which is no fault."""
        if self.state is WAITING and driver.current() is not None:
            self.state = PROMISED
            self.refresh()

    def note_caches(self) -> None:
        """The call that is under way may have read the driver's GPU, and not the pending one."""
        if not self.cache_cleanups:
            real = driver.current() or 0
            if real != self.wanted:
                libraries = cuda_libraries.with_method("note_caches")
                self.cache_cleanups = [each.note_caches(real) for each in libraries]

    def using(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function on the right GPU. It is free to leave a held one for a while."""
        self.settle()
        if (held := self.wanted) is None:
            return function(*args, **kwargs)
        try:
            self.state, self.wanted = ARRIVED, None
            return function(*args, **kwargs)
        finally:
            self.state, self.wanted = HELD, held

    def as_setter(self, index: int | None, function: Callable[[], Any]) -> Any:
        """Call a library's own setter with no hook in its way, and follow it if it succeeds."""
        self.review()
        target, block = self.current(), self.block
        is_pending = self.reason is not None
        if is_pending:
            driver.start(target)
        try:
            self._end_deferral()
            if is_pending:  # A setter may return the earlier GPU, so its library has to know it.
                cuda_libraries.update(start=True)
                self._defer_in_libraries(target)
            result = function()
            target = self.current() if index is None else index
            return result
        finally:
            self.go(target, block)

    def _arrive(self, index: int) -> None:
        """Make a GPU that has a context current, in the driver and in each library."""
        if cuda_libraries.outdated:  # Calls that a library has queued are for the earlier GPU.
            cuda_libraries.update(start=True)
        library_binds = self.is_bound and cuda_libraries.own_gpus
        if not library_binds or cuda_libraries.unhooked:
            driver.bind(index)
            self.is_bound = True
        for own in cuda_libraries.own_gpus:
            own.set(index)
        if cuda_libraries.leaving_contexts and self.block is not NO_BLOCK and driver.count() > 1:
            hook_lifetime.hold(DRIFT)
            self.state, self.wanted = HELD, index
        if _LastRelease.contexts != len(driver.live):
            _release_hooks()

    def _state_for_waiting(self, is_cold: bool) -> str | None:
        """The state in which a switch to a GPU without a context may wait now, if there is one."""
        if cuda_libraries.broken:
            return None
        if self.block is NO_BLOCK:
            return RETURNING
        if cuda_libraries.unhooked:
            return None
        if self.block is LAZY_BLOCK:
            return WAITING if is_cold else PROMISED
        return WAITING if is_cold and not shared_objects.unhooked() else None

    def _wait(self, index: int, is_cold: bool) -> bool:
        """Leave the switch pending, if it may be."""
        if is_cold:  # The hooks will see a library start.
            cuda_libraries.examine()
        elif cuda_libraries.outdated:
            cuda_libraries.update(start=driver.current() is not None)
        libraries_defer = bool(cuda_libraries.own_gpus)
        # This comes before the test, so that another thread cannot take the hooks away in between.
        if self.block is BLOCK:
            self.reason = COLD
        elif self.block is LAZY_BLOCK:
            self.reason = reason(index, all_hooks=True)
        else:
            needs_all = not libraries_defer
            self.reason = reason(index, all_hooks=needs_all, until_libraries_defer=needs_all)
        state = self._state_for_waiting(is_cold and not driver.live)
        if state is None or index in driver.live or not self._defer_in_libraries(index):
            self.reason = None
            return False
        if self.reason is COLD:
            _watch_loading()
        hook_lifetime.hold(self.reason)
        self.state, self.wanted, self.libraries_defer = state, index, libraries_defer
        if libraries_defer and _LastRelease.libraries is not cuda_libraries.own_gpus:
            _release_hooks()
        return True

    def _defer_in_libraries(self, index: int) -> bool:
        """Pass a GPU without a context on to the libraries. Returns whether all could take it."""
        for own in cuda_libraries.own_gpus:  # noqa: SIM110
            if not own.defer(index):
                return False
        return True

    def _end_deferral(self) -> str | None:
        """Leave the hooks nothing to do. Returns a message if something got past them."""
        problem = None
        if self.state is WAITING:
            problem = self._overtaken()
        elif self.state is HELD and cuda_libraries.unhooked:
            problem = self._drifted(driver.current())
        self._clear()
        return problem

    def _clear(self) -> None:
        """Go to the state ARRIVED, without touching the driver."""
        while self.cleanups:
            self.cleanups.pop()()
        self.state, self.wanted = ARRIVED, None
        self.reason, self.libraries_defer = None, False

    def _clean_caches(self) -> None:
        while self.cache_cleanups:
            self.cache_cleanups.pop()()

    def _overtaken(self) -> str | None:
        """A waiting thread has no context. If it has gained one, something unseen has used it."""
        found = driver.current() if self.state is WAITING else None
        if found is None or found == self.wanted or cuda_libraries.may_have_left_a_context():
            return None
        return (
            f"something that devctx has no hook for used cuda:{found}, while the switch to "
            f"cuda:{self.wanted} was still pending. Open the block with "
            f"devctx.device_guard('cuda:{self.wanted}', lazy=False)."
        )

    def _take_back(self, found: int | None) -> None:
        """Another GPU than the held one is current. Go back, unless the user has chosen it."""
        assert self.wanted is not None
        if found is not None and not cuda_libraries.may_have_left_a_context():
            self.wanted = found
            return
        driver.bind(self.wanted)
        if problem := self._drifted(found):
            warn(problem)

    def _drifted(self, found: int | None) -> str | None:
        """A warning, if a library without hooks may have followed another one off the held GPU."""
        movers = [each.name for each in cuda_libraries.leaving_contexts if each.has_started()]
        followers = [name for name in cuda_libraries.unhooked if name not in movers]
        if found in (None, self.wanted) or not (movers and followers):
            return None
        return (
            f"{' or '.join(movers)} left cuda:{found} current in a block of cuda:{self.wanted}, "
            f"and {' or '.join(followers)}, which devctx has no hooks for, may have followed. "
            "Open a block around its calls, after those of the other."
        )


#: The switch of each live thread, by its id.
_switches: weakref.WeakValueDictionary[int, Switch] = weakref.WeakValueDictionary()


class _Local(threading.local):
    def __init__(self) -> None:
        self.switch = Switch()


local = _Local()


class _LastRelease:
    """What there was when the last needless hooks were removed."""

    contexts = 0
    libraries: object = ()


def _release_hooks() -> None:
    """Remove the hooks whose reasons have ended, unless some thread still relies on them."""
    contexts, libraries = len(driver.live), cuda_libraries.own_gpus
    ended = hook_lifetime.ended()
    switches = [switch for each in _switches.valuerefs() if (switch := each())]
    need_guards = any(each.cache_cleanups or any(each.guards.copy().values()) for each in switches)
    hook_lifetime.release(ended, [each.reason for each in switches], but_guards=need_guards)
    if not hook_lifetime.ended():
        _LastRelease.contexts, _LastRelease.libraries = contexts, libraries


@cache
def _watch_loading() -> None:
    """A waiting block has to hear of CUDA code that is loaded inside it."""
    import ctypes
    from importlib.machinery import ExtensionFileLoader

    def then_look(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if local.switch.reason is COLD and shared_objects.unhooked():
                local.switch.refresh()
            return result

        return hook

    loaders = (ctypes.CDLL, "__init__"), (ExtensionFileLoader, "create_module")
    cuda_libraries.block_hooks.add([Hook(owner, name, then_look) for owner, name in loaders])


def _in_child() -> None:
    """A child that cannot use CUDA may go on with host work, and no hook must get in its way."""
    if driver.Fork.too_late:
        cuda_libraries.forget_started()
        local.switch.is_bound = False
        local.switch.go(0, local.switch.block)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)


def select(index: int, block: str = BLOCK) -> Undo:
    """Enter a block on a GPU."""
    switch = local.switch
    if switch.state is ARRIVED and not (driver.live or driver.started()):
        move, undo = switch.go_before_the_start, partial(switch.go, 0, switch.block)
    else:
        move, undo = switch.go, switch.way_back()  # type: ignore[assignment]
    try:
        move(index, block)
        return undo
    except BaseException:
        undo()
        raise


def visit(index: int) -> Undo:
    """Make a GPU current for real, for a moment."""
    switch = local.switch
    if switch.state is ARRIVED and not (cuda_libraries.outdated or cuda_libraries.leaving_contexts):
        if driver.bound() == index and switch.current() == index:
            return _nothing
    if switch.state is HELD and switch.wanted == index == driver.bound():
        return _nothing  # If a library leaves another GPU current, the hooks put this one back.
    if switch.state is WAITING:
        switch.review()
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
        switch.activate(index)
        return undo
    except BaseException:
        undo()
        raise


def _nothing() -> None:
    pass
