"""The steps that entering a device takes, worked out once and then reused.

A block does three things, in this order: it creates a context if ``lazy=False`` asks for one, has
the runtime select its current device, and enters each framework's own guard. Which of them apply
depends on the libraries that are imported. So a plan carries the registry's generation, and is
worked out again once that has moved on.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._base import availability
from .._base.errors import warn_once
from .._base.framework import Framework
from .._base.library import Library
from .._base.loading import loading
from .._base.locations import GPU, Location
from .._base.registry import registry
from .._base.runtime import Runtime, selects
from .._base.spelling import spell
from .._base.undo import Step


class Request(NamedTuple):
    """What a block is asked to do."""

    where: Location
    lazy: bool | None = None
    #: The names of the libraries to guard, or None for all.
    only: frozenset[str] | None = None
    #: Gives further steps by name. They follow the choice of the runtime's current device.
    further: Callable[[], dict[str, Step]] | None = None


class Plan:
    """The ``steps`` of a request, in order, with ``names`` that say whom each one is for."""

    __slots__ = (
        "claim",
        "device",
        "generation",
        "is_in_use",
        "names",
        "request",
        "runtime",
        "steps",
    )

    def __init__(self, request: Request, device: Any, *, entering: bool) -> None:
        """A block that is already open is not ``entering``, and gets warnings for errors."""
        self.request, self.device, self.generation = request, device, -1
        #: For the device ``free``, what keeps other jobs off the GPU while this plan is in use.
        self.claim: object = None
        with loading:
            self._work_out(entering)

    def _work_out(self, entering: bool) -> None:
        """Check the device, and list the steps for the libraries that are imported now."""
        request = self.request
        where, only = request.where, request.only
        while self.generation != registry.generation:  # A thread may import a library meanwhile.
            registry.watch()
            if entering:
                runtime = availability.check(where)
            else:
                runtime = registry.runtimes[where.kind]
            self.generation = registry.generation
            availability.refuse_outdated(where.kind, only)
            libraries = [each for each in registry.imported() if only is None or each.name in only]
            frameworks = [each for each in libraries if isinstance(each, Framework)]
            reasons = availability.reasons_unable(where.kind, frameworks)
            if entering and availability.all_unable(where.kind, frameworks, only is not None):
                raise availability.unavailable(spell(where), ", and ".join(reasons))
            for reason in reasons:
                warn_once(f"{reason}, so it does not follow {where.kind} blocks.")
            steps = _steps(request, runtime, libraries)
        #: A device that is in use stays there. One that is not may yet be hidden.
        self.is_in_use = runtime.is_initialized(where.index)
        self.runtime = runtime
        self.names, self.steps = tuple(steps), tuple(steps.values())

    def moved_to(self) -> int | None:
        """Return the device that a library's own setter has chosen inside the block, or None.

        This is meaningful only for the innermost block, since it asks the runtime where the thread
        is now.
        """
        runtime, (kind, named) = self.runtime, self.request.where
        # A plug-in's runtime may choose a device and yet be unable to say which.
        if f"select {kind}" not in self.names or type(runtime).current is Runtime.current:
            return None
        index = runtime.current()
        return index if index != named and runtime.has(index) else None

    def with_claim(self, claim: object) -> Plan:
        """A copy that keeps a GPU claimed for as long as it lives."""
        plan = copy.copy(self)
        plan.claim = claim
        return plan

    def refreshed(self) -> Plan:
        """Return this plan, or a new one if a library has been imported since it was made."""
        if self.generation == registry.generation:
            return self
        return Plan(self.request, self.device, entering=False).with_claim(self.claim)


def _steps(request: Request, runtime: Runtime, libraries: list[Library]) -> dict[str, Step]:
    """The runtime's steps come first, and then each framework's guard."""
    kind, index = request.where
    steps: dict[str, Step] = {}
    if request.lazy is False:
        steps[f"activate {kind}"] = lambda: runtime.activate(index)
    followed = any(kind in each.follows and not each.lacks(kind) for each in libraries)
    if selects(runtime) and (request.only is None or request.further or followed):
        is_promised = request.lazy and kind == GPU
        select = registry.gpu.select_lazily if is_promised else runtime.select
        steps[f"select {kind}"] = partial(select, index)
    for each in libraries:
        able = isinstance(each, Framework) and availability.can_use(each, kind)
        if able and (step := each.guard(request.where)):  # type: ignore[attr-defined]
            steps[each.name] = step
    if request.further:
        steps |= request.further()
    return steps
