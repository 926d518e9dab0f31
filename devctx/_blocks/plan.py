"""The steps that entering a device takes, worked out once and then reused."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, NamedTuple

from . import _availability, _registry
from ._errors import warn_once
from ._interfaces import Framework, Location, Runtime, Step
from ._spelling import spell

#: Counts the registry's changes. A plan from an earlier generation may lack a framework.
generation = 0
#: By guard. Holds only plans that need no checking again.
cache: dict[Any, Plan] = {}
#: In `Request.only`, asks for the runtime's current device whichever frameworks are named.
SELECT = ""


class Request(NamedTuple):
    where: Location
    lazy: bool = True
    only: frozenset[str] | None = None


class Plan:
    """``steps`` in order, and ``names`` for whom each one is."""

    __slots__ = ("device", "generation", "lasting", "names", "request", "steps")

    def __init__(self, request: Request, device: Any, *, entering: bool) -> None:
        """A block that is already open is not ``entering``: it gets warnings, not errors."""
        self.request, self.device, where = request, device, request.where
        while True:  # another thread may import a framework meanwhile
            _registry.watch()
            runtime = _availability.check(where) if entering else _registry.runtimes[where.kind]
            self.generation = generation
            frameworks = [
                each
                for each in _registry.loaded()
                if where.kind in each.kinds and (request.only is None or each.name in request.only)
            ]
            lacking = _availability.lacking(where.kind, frameworks)
            if entering and _availability.useless(where.kind, frameworks, request.only is not None):
                raise _availability.unavailable(spell(where), ", and ".join(lacking))
            for reason in lacking:
                warn_once(f"{reason}, so it does not follow {where.kind} blocks.")
            steps = _steps(request, runtime, [f for f in frameworks if not f.lacks(where.kind)])
            if self.generation == generation:
                break
        self.names, self.steps = tuple(steps), tuple(steps.values())
        # A device that is in use stays there. One that is not may yet be hidden.
        self.lasting = entering and runtime.is_initialized(where.index)


def _steps(request: Request, runtime: Runtime, frameworks: list[Framework]) -> dict[str, Step]:
    kind, index = request.where
    guards = {each.name: step for each in frameworks if (step := each.guard(request.where))}
    steps: dict[str, Step] = {}
    if not request.lazy:
        steps["activate " + kind] = partial(runtime.activate, index)
    selects = type(runtime).select is not Runtime.select
    only = request.only
    if selects and (only is None or SELECT in only or any(kind in f.follows for f in frameworks)):
        steps["select " + kind] = partial(runtime.select, index)
    return steps | guards


def forget(_framework: object = None) -> None:
    global generation
    generation += 1
    cache.clear()


_registry.listeners.append(forget)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)
