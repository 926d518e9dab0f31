"""One call of a bridge: the user's function on a flat list of the callee's arrays.

Unless the bridge is ``readonly``, the function gets *protected* inputs: a read-only view where its
framework has those, and otherwise a copy, which is looked at for writes afterwards.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._base.errors import DevctxError
from .._base.framework import Framework
from .._base.locations import CPU, Location
from .._base.registry import registry
from .._exchange.containers.kinds import PLAIN
from .._exchange.foreign import source_of
from .._exchange.places import landing_place, one_device, xp_of
from . import template, writes
from .autodiffs import autodiff_of
from .crossing import Crossing, crossing, widths_between
from .results import Results, uncut
from .template import Tree

if TYPE_CHECKING:
    from .bridge import Bridge


@registry.cached
def callee_of(name: str, where: Location = CPU) -> Framework:
    """The framework that a bridge's function is given arrays of, for arguments on a device."""
    if name == "xp":
        return xp_of(where)
    return registry.framework(name)


class Call:
    """In ``inputs``, the caller's arrays come first. Constants come last, and count from -1."""

    #: Set by `cross`, before the first pass.
    crossing: Crossing = None  # type: ignore[assignment]
    #: Whether a compiler has made the call. It reuses the memory of its arrays.
    is_compiled = False
    _has_copied_constants = False

    def __init__(
        self,
        bridge: Bridge,
        caller: Framework,
        args: list[Any],
        kwargs: dict[str, Any],
        constants: Sequence[Any],
    ) -> None:
        self.bridge, self.caller, self.constants = bridge, caller, constants
        #: The templates of the arguments.
        self.args, self.kwargs = args, kwargs
        self.callee = callee_of(bridge.framework)
        self.widths = widths_between(caller, self.callee)
        self.results = Results(bridge)
        self.autodiff = autodiff_of(self.callee)
        #: Whether its derivatives come from the callee's graph.
        self.has_graph = bool(self.autodiff) and not bridge.is_by_hand

    def cross(self, arrays: Sequence[Any]) -> Crossing:
        """Take the way across from the first device among the arrays' that is not the CPU."""
        origin = CPU
        for x in arrays:
            if (where := self.caller.locate(x)) != CPU:
                origin = one_device(where)
                break
        return self._cross(None, origin, origin)

    def relayed(self, relay: Framework, origin: Location, where: Location) -> Call:
        """The same call in a program on ``where``, which hands it another framework's arrays."""
        call = copy.copy(self)
        call._cross(relay, origin, where)
        return call

    def _cross(self, relay: Framework | None, origin: Location, where: Location) -> Crossing:
        self.callee = callee_of(self.bridge.framework, where)
        site = landing_place(self.callee, where)
        self.crossing = crossing(self.caller, relay, self.callee, origin, site, self.widths)
        return self.crossing

    def lend(self, arrays: Sequence[Any], records: bool, is_kept: bool) -> list[Any]:
        """Return the inputs. With ``records``, a graph will read them after the call.

        Nothing watches the constants, so they are copied if the call ``is_kept`` for later.
        """
        way = self.crossing
        if not way.relay:  # No direct route takes an array that is being recorded.
            arrays = [*map(self.caller.detach, arrays)]
        inputs = [*map(way.lend_copy if records and self._could_change() else way.lend, arrays)]
        if not self.constants:
            return inputs
        if is_kept and not self._has_copied_constants:
            self.constants = [*map(self._keep, self.constants)]
            self._has_copied_constants = True
        return [*inputs, *map(way.lend, self.constants)]

    def _keep(self, constant: Any) -> Any:
        if getattr(source_of(constant), "immutable", False):
            return constant
        return self.crossing.lend_copy(constant)

    def _could_change(self) -> bool:
        """Whether a graph would read the caller's own memory, and that could be written to."""
        if not (self.callee.immutable or self.bridge.readonly):
            return False  # The function is given copies.
        return self.is_compiled or not (self.caller.immutable or self.bridge.readonly)

    def protect(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.bridge.readonly and not self.callee.keeps_readonly:
            return inputs
        return [*map(self.callee._protect, inputs)]

    def run(self, batched: Sequence[bool], *inputs: Any) -> list[Any]:
        """Call the function on protected inputs, and return the arrays in its result."""
        given = self.protect(inputs)
        outputs = self.over(batched, self._function, given)
        if not (self.bridge.readonly or self.callee.immutable):
            writes.check(self, given, inputs)
        return [uncut(y, self.callee) for y in outputs]

    def over(
        self, batched: Sequence[bool], function: Callable[..., list[Any]], inputs: Sequence[Any]
    ) -> list[Any]:
        """Call on inputs of which these have a leading batch axis, which each result needs too."""
        if not batched:
            return function(*inputs)
        if self.autodiff:
            outputs = self.autodiff.vmap(function, inputs, batched)
        else:
            outputs = function(*inputs)
        size = inputs[batched.index(True)].shape[0]
        for y in outputs:
            if y is not None and tuple(y.shape[:1]) != (size,):
                raise self.error(
                    f"with vectorize=True, each output needs the batch's {size} examples along its "
                    f"first axis, and one has the shape {tuple(y.shape)}"
                )
        return outputs

    def _function(self, *inputs: Any) -> list[Any]:
        """The function's containers are rebuilt ones, so an array that it puts there is lost."""
        args, kwargs = self.arguments(inputs)
        templates = (*self.args, *self.kwargs.values())
        if self.bridge.readonly or Tree not in map(type, templates):
            return self.results.unpack(self.bridge.fn(*args, **kwargs), self.callee)
        both = zip((*args, *kwargs.values()), templates, strict=True)
        rebuilt = [x for x, each in both if type(each) is Tree]
        before = _arrays_in_plain(rebuilt)
        result = self.bridge.fn(*args, **kwargs)
        if _arrays_in_plain(rebuilt).keys() - before.keys():
            raise self.error(
                "it put an array into a dict or a list that it was given, and the caller would not "
                "see that. Return the array, or change a copy of the container"
            )
        return self.results.unpack(result, self.callee)

    def arguments(self, inputs: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The function's ``args`` and ``kwargs``, with the inputs in their places."""
        args = [template.fill(x, inputs) for x in self.args]
        if not self.kwargs:
            return args, self.kwargs
        return args, {key: template.fill(x, inputs) for key, x in self.kwargs.items()}

    def error(self, problem: str) -> DevctxError:
        return self.results.error(problem)


def _arrays_in_plain(containers: list[Any]) -> dict[int, Any]:
    """Return by their ids the arrays in nested dicts, lists and tuples."""
    arrays, waiting, seen = {}, list(containers), set()
    while waiting:
        node = waiting.pop()
        if registry.owner(type(node)):
            arrays[id(node)] = node
        elif isinstance(node, PLAIN) and id(node) not in seen:
            seen.add(id(node))
            waiting += node.values() if isinstance(node, dict) else node
    return arrays
