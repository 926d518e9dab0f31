"""The values that a block writes, worked out once and then reused.

They depend on the libraries that are imported. So a plan carries the registry's generation, and is
worked out again once that has moved on.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import cache, partial
from typing import Any, NamedTuple

from .._base import availability
from .._base.errors import warn_once
from .._base.framework import Framework
from .._base.library import Library
from .._base.loading import loading, part
from .._base.locations import GPU, Location
from .._base.registry import registry
from .._base.runtime import Runtime
from .._base.settings import Entry, Setting, State, stepwise
from .._base.spelling import spell
from .._base.undo import Undo


class Request(NamedTuple):
    """What a block is asked to do."""

    where: Location
    lazy: bool | None = None
    #: The names of the libraries to guard, or None for all.
    only: frozenset[str] | None = None
    #: Gives further values, which are written after the runtime's current device.
    further: Callable[[], State] | None = None


class Plan:
    """The ``values`` that a request comes to."""

    def __init__(self, request: Request, device: Any, result: Any) -> None:
        """``device`` is None for a block that names none. ``with`` gives the ``result``."""
        self.request, self.device, self.result, self.generation = request, device, result, -1
        #: Called as the block ends, to give back a stream or a claim on a GPU.
        self.release: Undo | None = None
        self.work_out(entering=True)

    def work_out(self, entering: bool) -> None:
        """A block that is already open is not ``entering``, and gets warnings for errors."""
        where, lazy, only, further = self.request
        kind = where.kind
        with loading:
            while self.generation != registry.generation:  # A thread may import a library.
                registry.watch()
                registry.subscribers.add(_on_import)
                runtime = availability.check(where) if entering else registry.runtimes[kind]
                self.generation = registry.generation
                availability.refuse_outdated(kind, only)
                libraries = [x for x in registry.watch() if only is None or x.name in only]
                frameworks = [each for each in libraries if isinstance(each, Framework)]
                reasons = availability.reasons_unable(kind, frameworks)
                if entering and availability.all_unable(kind, frameworks, only is not None):
                    raise availability.unavailable(spell(where), ", and ".join(reasons))
                for reason in reasons:
                    warn_once(f"{reason}, so it does not follow {kind} blocks.")
                state: State = {}
                if lazy is False:
                    state[stepwise("activate")] = partial(runtime.activate, where.index)
                followed = any(kind in each.follows and not each.lacks(kind) for each in libraries)
                selection: State = {}
                if only is None or further or followed:
                    selection = _selection(runtime, self.request)
                state |= selection
                for each in frameworks:
                    if availability.can_use(each, kind) and (guard := each.guard(where)):
                        state |= {stepwise(each.name): guard} if callable(guard) else guard
                self.values = list((state | (further() if further else {})).items())
        self.runtime: Runtime = runtime
        self.index = where.index
        #: Whether a library's own setter can choose another device of the kind in the block.
        self.can_move = bool(selection) and type(runtime).current is not Runtime.current
        #: A device that is in use stays there. One that is not may yet be hidden.
        self.in_use: Container[int] = [where.index] if runtime.is_initialized(where.index) else []
        entry = Entry()
        if kind == GPU:
            self.in_use, entry = registry.gpu.live, registry.gpu.entry(where.index, self.values)
        self.enter_directly, self.is_on_a_side_stream = entry
        if only is not None and "cupy" not in only:
            self.is_on_a_side_stream = bool
        #: The values that `enter_directly` leaves.
        self.rest = self.values[2:]

    def adding(self, further: Callable[[], State], result: Any, release: Undo | None) -> Plan:
        """Return a copy with further values, which is quicker than to work a new plan out."""
        plan = object.__new__(Plan)
        plan.__dict__ = vars(self) | {"result": result, "release": release}
        plan.request = Request(*self.request[:3], further)
        plan.values = [*self.values, *further().items()]
        return plan


def _on_import(library: Library) -> None:
    part("_blocks.late_imports").on_import(library)


def _selection(runtime: Runtime, request: Request) -> State:
    """Return the values that make a device its runtime's current one, if that has such a notion."""
    (kind, index), lazy, _, _ = request
    if kind == GPU:
        return registry.gpu.state(index, lazy)
    if type(runtime).select is Runtime.select:
        return {}
    state: State = {stepwise(f"select {kind}"): partial(runtime.select, index)}
    if type(runtime).current is not Runtime.current:
        state[_choice(runtime)] = None
    return state


@cache
def _choice(runtime: Runtime) -> Setting:
    """With this, a block resumes on any device that a library's own setter has chosen in it."""

    def put(index: int | None) -> None:
        if index is not None and index != runtime.current():
            runtime.select(index)

    return Setting(runtime.current, put)
