"""Each thread's GPU, which is either current or *wanted*.

From CUDA 12, making a GPU current creates its context. So a GPU that has none can be left wanted,
for the libraries' hooks to make current at its first use. torch's own guard has put off the way
back like this since https://github.com/pytorch/pytorch/pull/94864.

For a GPU without a context, the first row that fits decides.

=============================================================  ==================
Outside blocks, for GPU 0, with no context current             Nothing to do
A library's hooks do not fit                                   Create the context
Outside blocks                                                 Wanted
A library without hooks is imported                            Create the context
``lazy=True``                                                  Wanted
No GPU has a context, and no unknown CUDA code is loaded       Wanted
Otherwise                                                      Create the context
=============================================================  ==================

A block's GPU that has a context is *held* while a library such as JAX is imported, which can leave
another one current. It then stays wanted, so that the hooks put it back before each use.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from functools import partial
from importlib.machinery import ExtensionFileLoader
from typing import Any

from .._base.errors import DevctxError, warn
from .._base.hooks import ALL, NONE, SOME, Hook
from .._base.loading import at_fork
from .._base.settings import Setting, ThreadLocal
from .._base.undo import Undo
from . import driver
from .driver import live
from .libraries import cuda_libraries as libraries
from .shared_objects import shared_objects

#: The innermost GPU block of a thread: none, one with the default ``lazy``, or one with True.
NO_BLOCK, BLOCK, LAZY_BLOCK = None, "block", "lazy block"
#: A thread's GPU, its block, and its state from before any library's own guard that is open.
#: After its own guard, torch can be on a GPU that has no context, and the driver on another. That
#: other one comes last.
GpuState = tuple[int, str | None, Any, int | None]


class Switch:
    """One thread's state."""

    def __init__(self) -> None:
        #: The GPU that the hooks have to make current, if any, and how many of them that takes.
        self.wanted: int | None = None
        self.level = NONE
        self.block: str | None = NO_BLOCK
        self.before_guard: GpuState | None = None
        #: Whether the wanted GPU is held; whether the process had no context when it was wanted;
        #: and whether the libraries that keep a GPU of their own know of it.
        self.is_held = self.is_cold = self.is_told = False
        #: Whether libraries may have gates in this thread. A block leaves them for its way back.
        self.has_gates = False
        #: Whether devctx has given this thread a context.
        self.is_bound = False
        #: What makes the libraries forget whatever they have filed under the wrong GPU.
        self.cleanups: list[Undo] = []
        _switches[id(self)] = self

    def current(self) -> int:
        """Return the GPU that this thread's next allocation goes to."""
        if self.wanted is not None and not self.is_told:
            return self.wanted
        if libraries.outdated or not libraries.own_gpus:
            if (bound := driver.current()) is None:
                return 0
            libraries.update(start=False)
            if not libraries.own_gpus:
                return bound
        return libraries.own_gpus[0].get()

    def go(self, index: int, block: str | None) -> None:
        """Switch to a GPU, by the table above. This mends an interrupted switch too."""
        while self.cleanups:
            self.cleanups.pop()()
        self.block, problem = block, None
        if self.is_cold or (self.is_held and libraries.unhooked):
            problem = self._problem()
        self._decide(index)
        if problem:
            warn(problem)

    def _decide(self, index: int) -> None:
        if index in live:
            return self._arrive(index)
        block, has_a_context = self.block, driver.current() is not None
        is_cold = not (has_a_context or driver.any_context())
        if not is_cold and driver.is_active(index):
            return self._arrive(index)
        if driver.Fork.too_late:
            return self.clear()
        if is_cold:  # The hooks will see a library start.
            libraries.examine()
        elif libraries.outdated:
            self.clear()
            libraries.update(start=has_a_context)
        if block is NO_BLOCK and not (index or self.is_bound or has_a_context):
            libraries.defer(0)  # With no context current, every runtime takes GPU 0 by itself.
            return self.clear()
        can_wait = block is NO_BLOCK or not libraries.unhooked
        if block is BLOCK:
            can_wait = can_wait and is_cold and not shared_objects.unhooked()
        is_told = bool(libraries.own_gpus)  # One that another thread starts next may be missed.
        if libraries.broken or not (can_wait and libraries.defer(index)):
            return self.activate(index)
        self.is_cold, self.is_held = is_cold and block is not NO_BLOCK, False
        self.is_told = is_told and not libraries.leaving_contexts
        if block is not BLOCK:
            _awaited[index] = _awaited.get(index) or block is LAZY_BLOCK
        self.want(index, SOME if block is NO_BLOCK and is_told else ALL)

    def want(self, index: int, level: int) -> None:
        self.level, self.wanted = level, index  # No thread takes the hooks away after this.
        if libraries.hooks.level < level or libraries.hooks.unsure:
            libraries.hooks.install(level)
        self.has_gates = True
        for gate in libraries.gates:
            gate(self.is_bound and not self.is_held)

    def clear(self) -> None:
        """Want no GPU, without touching the driver."""
        if self.has_gates:
            for gate in libraries.gates:
                gate(None)
            self.has_gates = False
        self.is_held = self.is_cold = self.is_told = False
        self.wanted, self.level = None, NONE

    def activate(self, index: int) -> None:
        """Make a GPU current now, creating its context if need be."""
        driver.context(index)  # This may fail, so it comes before any change of state.
        self.is_bound = False
        self._arrive(index)

    def _arrive(self, index: int) -> None:
        """Make a GPU that has a context current, in the driver and in each library."""
        self.clear()
        if libraries.outdated:  # Calls that a library has queued are for the earlier GPU.
            libraries.update(start=True)
        # A library's own setter changes the driver's GPU too, if the thread has one already.
        if libraries.unhooked or not (self.is_bound and libraries.own_gpus):
            driver.bind(index)
            self.is_bound = True
        for own in libraries.own_gpus:
            own.set(index)
        self.arrived(index)

    def arrived(self, index: int) -> None:
        """Take note that a GPU is current. The hooks stay only if it has to be held."""
        self.is_held = self.is_cold = self.is_told = False
        self.wanted, self.level = None, NONE
        if libraries.leaving_contexts and self.block is not NO_BLOCK and driver.count() > 1:
            _awaited[_ANY_TIME] = self.is_held = True
            self.want(index, ALL)
        elif libraries.hooks.level and _Tidied.contexts != len(live):
            self.clear()
            _remove_hooks()

    def settle(self) -> None:
        """Before a use: see to it that the wanted GPU is really current."""
        if self.wanted is None or (self.is_held and driver.current() == self.wanted):
            return
        problem = self._problem()
        if not self.is_held:
            self.note_caches()
            self.activate(self.current())
            if problem:
                raise DevctxError(problem)
            return
        found = driver.current()
        if found is not None and not libraries.movers():
            self.wanted = found  # The program has chosen it.
        else:
            driver.bind(self.wanted)
        if problem:
            warn(problem)

    def review(self) -> None:
        """Before a call that is no use: make the wanted GPU current if it may wait no longer."""
        if self.is_held or (self.is_cold and self._problem()):
            self.settle()
        elif self.wanted is not None:
            self.note_caches()  # The call may yet fill them.
            self._decide(self.current())

    def refresh(self) -> None:
        """Go through the table again, since libraries have been loaded."""
        if self.wanted is not None or self.block is not NO_BLOCK:
            self.go(self.current(), self.block)
        _Tidied.contexts = 0

    def note_caches(self) -> None:
        """Allow for the call under way having read the driver's GPU, and not the wanted one."""
        if not self.cleanups and (real := driver.current() or 0) != self.wanted:
            noted = [each.note_caches(real) for each in libraries.with_method("note_caches")]
            self.cleanups = list(filter(None, noted))

    def _problem(self) -> str | None:
        """Return a message if the driver's GPU shows that code without hooks has gone astray."""
        found = driver.current()
        if found in (None, self.wanted):
            return None
        movers = libraries.movers()
        followers = [name for name in libraries.unhooked if name not in movers]
        if self.is_cold and not movers:
            return (
                f"something that devctx has no hook for used cuda:{found}, while the switch to "
                f"cuda:{self.wanted} was still pending. Open the block with "
                f"devctx.device_guard('cuda:{self.wanted}', lazy=False)."
            )
        if self.is_held and movers and followers:
            return (
                f"{' or '.join(movers)} left cuda:{found} current in a block of cuda:{self.wanted}"
                f", and {' or '.join(followers)}, which devctx has no hooks for, may have "
                "followed. Open a block around its calls, after those of the other."
            )
        return None


_switches: weakref.WeakValueDictionary[int, Switch] = weakref.WeakValueDictionary()
#: The GPUs that may be wanted again until they have a context, each with whether in a block.
#: Installing the hooks takes as long as a hundred blocks, so they cannot come and go with each.
_awaited: dict[int, bool] = {}
#: No GPU has this index, so it is awaited for good.
_ANY_TIME = -1
#: The states that a library's own guard is going to go back to. Its exit needs its hook.
open_guards: list[GpuState] = []


class _Tidied:
    """How many GPUs had a context when `_remove_hooks` last left nothing to do."""

    contexts = 0


def _remove_hooks() -> None:
    """Remove those that no thread is relying on, and that no GPU is awaited for."""
    contexts, lasting = len(live), NONE
    for index, in_a_block in tuple(_awaited.items()):
        if index not in live:
            is_told = libraries.own_gpus and not libraries.outdated
            lasting = max(lasting, SOME if is_told and not in_a_block else ALL)

    def needed() -> int:
        switches = [switch for each in _switches.valuerefs() if (switch := each())]
        is_in_use = open_guards or any(switch.cleanups or switch.has_gates for switch in switches)
        return max(lasting, SOME if is_in_use else NONE, *(x.level for x in switches))

    if needed() < libraries.hooks.level:
        libraries.hooks.reduce(needed)
    _Tidied.contexts = contexts if libraries.hooks.level <= lasting else 0


class _Local(ThreadLocal):
    def __init__(self) -> None:
        self.switch = Switch()


local = _Local()


def _read() -> GpuState:
    switch = local.switch
    if libraries.outdated and not switch.level and driver.current() is not None:
        libraries.update(start=True)
    index, apart = switch.current(), None
    if index not in live and libraries.own_gpus and not switch.level:
        apart = driver.current()
    return index, switch.block, switch.before_guard, apart


def _write(state: GpuState) -> None:
    """The three commonest ways out of a block come first, and do as `Switch.go` would."""
    switch = local.switch
    index, block, switch.before_guard, apart = state
    switch.block = block
    if switch.cleanups:
        pass
    elif (own := libraries.sole) and switch.is_bound:
        if index in live:
            own.set(index)
            if switch.level or libraries.hooks.level or libraries.leaving_contexts:
                switch.arrived(index)
            return
        if block is NO_BLOCK and index in _awaited and apart is None:
            if own.defer(index):  # It asks the driver, and goes there if it can by now.
                switch.is_held, switch.is_told = False, not libraries.leaving_contexts
                switch.want(index, SOME)
                return
    elif not (block or index or libraries.own_gpus) and driver.status_check()():
        switch.clear()
        return
    if apart is not None and not driver.has_context(index):
        switch.go(apart, block)
        libraries.defer(index)
    else:
        switch.go(index, block)


#: The thread's GPU, as blocks save and set it.
GPU = Setting(_read, _write)


def visit(index: int) -> Undo | None:
    """Make a GPU current for real, for the length of one call."""
    switch = local.switch
    if switch.is_held or not (switch.level or libraries.outdated or libraries.leaving_contexts):
        if driver.bound() == index == switch.current():
            return None
    if switch.is_cold:
        switch.review()
    undo: Undo = partial(_write, _read())
    if (users_context := driver.users_context()) is not None:
        # A context that the user made has default streams of its own, which no event here orders.
        driver.call("cuCtxSynchronize")
        undo = partial(_back_to_the_users, undo, index, users_context)
    try:
        switch.activate(index)
        return undo
    except BaseException:
        undo()
        raise


def _back_to_the_users(undo: Undo, index: int, context: object) -> None:
    undo()
    driver.synchronize(index)
    driver.call("cuCtxSetCurrent", context)


def _then_look(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a loader of shared objects. One with CUDA code ends a block's waiting."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if local.switch.is_cold and local.switch.block is BLOCK and shared_objects.unhooked():
            local.switch.refresh()
        return result

    return hook


def _leave_the_gpus_in_child() -> None:
    """A child that cannot use CUDA may go on with host work, and no hook must get in its way."""
    if driver.Fork.too_late:
        libraries.forget_started()
        local.switch.clear()


_LOADERS = (ctypes.CDLL, "__init__"), (ExtensionFileLoader, "create_module")
libraries.hooks.add(Hook(cls, name, _then_look, only_in_blocks=True) for cls, name in _LOADERS)
at_fork(after_in_child=_leave_the_gpus_in_child)
