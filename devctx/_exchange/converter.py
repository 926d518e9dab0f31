"""Applying one set of options to arrays, with the plans that have been worked out for them.

A plan depends on the array only through its type, its device and, for a cast, its dtype. It can
also depend on the current GPU, if the target cannot live on the host. Those four are the key under
which it is kept.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from .._base.capabilities import Shortcut
from .._base.framework import Framework
from .._base.registry import registry
from . import places as plan
from . import routes as fast
from . import transfer
from .foreign import FOREIGN, read, xp_of
from .options import Options, Step

#: Some programs make types without end.
_MOST_TYPES = 1024
#: Each step, with what may stand in for it.
Plan = list[tuple[Step, list[Shortcut]]]


def apply(steps: Plan, x: Any) -> Any:
    """Take each step, by the first stand-in that does not decline, or else by the reference."""
    for step, stand_ins in steps:
        for stand_in in stand_ins:
            result = stand_in(x)
            if result is not None:
                break
        else:
            result = transfer.take(step, x)
        x = result
    return x


class Converter:
    """One set of options, with a plan for each type, device and dtype that it has met."""

    __slots__ = ("current", "is_idle", "options", "plans", "shortcuts")

    def __init__(self, options: Options) -> None:
        self.options = options
        #: Whether nothing is asked for, but perhaps a framework.
        self.is_idle = not (options.where or options.copy or options.casts or options.detach)
        self.plans: dict[tuple[object, ...], Plan] = {}
        #: By an array's type, a stand-in for its whole plan. It needs no look-up.
        self.shortcuts: dict[type, Shortcut] = {}
        #: If arrays go to the target's current device, what says which that is.
        self.current = None
        if options.target and not options.where:
            if kind := plan.lands_on_current(options.target):
                self.current = partial(_current, kind)

    def convert(self, x: Any) -> Any:
        """Anything that has an array protocol."""
        shortcut = self.shortcuts.get(type(x))
        if shortcut is not None and (result := shortcut(x)) is not None:
            return result
        if source := registry.owners.get(type(x)):
            return self.array(x, source)
        found = read(x, self.options.copy)
        assert found is not None
        return self.array(*found)

    def array(self, x: Any, source: Framework) -> Any:
        """Convert an array whose framework is known."""
        options = self.options
        if self.is_idle and options.target in (None, source):
            self._note(type(x), _itself)
            return x  # It may be traced, and so be nowhere.
        if source.is_sparse(x):
            from . import sparse

            if not sparse.stays_whole(x, source, options):
                return sparse.convert(x, source, options, converter_for)
        if source is FOREIGN and options.casts:
            # Only an export would tell its dtype, and some can be exported only once.
            xp = xp_of(source.locate(x))
            first = Options(xp, readonly=options.readonly, detach=options.detach)
            if options.copy is False:
                first = first._replace(copy=False)
            x, source = converter_for(first).array(x, source), xp
        origin = source.locate(x)
        dtype = ""
        if options.casts:
            dtype = source.dtype_of(x)
        current_gpu = None
        if self.current:
            current_gpu = self.current()
        key = type(x), origin, dtype, current_gpu
        steps = self.plans.get(key)
        if steps is None:
            steps = self._plan(key, plan.steps_for(source, origin, dtype, options))
        return apply(steps, x)

    def _plan(self, key: Any, steps: list[Step]) -> Plan:
        """Find the stand-ins for a new plan, and keep it."""
        if len(self.plans) > _MOST_TYPES:
            self.plans.clear()
        made = self.plans[key] = [(step, fast.stand_ins(step)) for step in steps]
        if not self.options.casts and (shortcut := fast.whole_plan(steps)):
            self._note(key[0], shortcut)
        return made

    def _note(self, cls: type, shortcut: Shortcut) -> None:
        """Keep a stand-in for the whole plan of every array of a type."""
        if len(self.shortcuts) > _MOST_TYPES:
            self.shortcuts.clear()
        if registry.owner(cls):  # Only then is every object of the type an array.
            self.shortcuts[cls] = shortcut


def _itself(x: Any) -> Any:
    return x


def _current(kind: str) -> int:
    return registry.runtimes[kind].current()


_converters: dict[Options, Converter] = registry.new_cache()


def converter_for(options: Options) -> Converter:
    """The one converter for these options."""
    if (found := _converters.get(options)) is None:
        found = _converters[options] = Converter(options)
    return found
