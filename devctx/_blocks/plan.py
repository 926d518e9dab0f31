"""The steps that entering a device takes, worked out once and then reused."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._catalog import availability
from .._catalog.registry import registry
from .._catalog.spelling import spell
from .._errors import warn_once
from ..plugin import Framework, Library, Location, Runtime, Step
from ..plugin.runtime import selects


class Request(NamedTuple):
    """What a block is asked to do."""

    where: Location
    lazy: bool = True
    #: The names of the libraries to guard, or None for all.
    only: frozenset[str] | None = None
    #: Gives further steps by name. They follow the choice of the runtime's current device.
    further: Callable[[], dict[str, Step]] | None = None


class Plan:
    """The ``steps`` of a request, in order, with ``names`` that say whom each one is for."""

    __slots__ = ("device", "generation", "names", "request", "steps")

    def __init__(self, request: Request, device: Any, *, entering: bool) -> None:
        """A block that is already open is not ``entering``, and gets warnings for errors."""
        self.request, self.device, self.generation = request, device, -1
        where, only = request.where, request.only
        while self.generation != registry.generation:  # A thread may import a library meanwhile.
            registry.watch()
            runtime = availability.check(where) if entering else registry.runtimes[where.kind]
            self.generation = registry.generation
            libraries = [each for each in registry.imported() if only is None or each.name in only]
            frameworks = [each for each in libraries if isinstance(each, Framework)]
            reasons = availability.reasons_unable(where.kind, frameworks)
            if entering and availability.all_unable(where.kind, frameworks, only is not None):
                raise availability.unavailable(spell(where), ", and ".join(reasons))
            for reason in reasons:
                warn_once(f"{reason}, so it does not follow {where.kind} blocks.")
            steps = _steps(request, runtime, libraries)
        self.names, self.steps = tuple(steps), tuple(steps.values())

    def selects(self, kind: str) -> bool:
        """Whether the plan sets this runtime's current device."""
        return f"select {kind}" in self.names

    def refreshed(self) -> Plan:
        if self.generation == registry.generation:
            return self
        return Plan(self.request, self.device, entering=False)


def _steps(request: Request, runtime: Runtime, libraries: list[Library]) -> dict[str, Step]:
    kind, index = request.where
    steps: dict[str, Step] = {}
    if not request.lazy:
        steps[f"activate {kind}"] = lambda: runtime.activate(index)
    followed = any(kind in each.follows and not each.lacks(kind) for each in libraries)
    if selects(runtime) and (request.only is None or request.further or followed):
        steps[f"select {kind}"] = partial(runtime.select, index)
    for each in libraries:
        able = isinstance(each, Framework) and availability.can_use(each, kind)
        if able and (step := each.guard(request.where)):  # type: ignore[attr-defined]
            steps[each.name] = step
    return steps | (request.further() if request.further else {})
