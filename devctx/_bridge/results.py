"""Taking the arrays out of what a bridge's function returns.

The first result sets a template, and each later one has to match it. So a compiled program always
finds the arrays in the places that it was promised.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._base.capabilities import Branch
from .._base.errors import DevctxError, ExchangeError, shorten
from .._base.framework import Framework
from .._base.registry import registry
from .._exchange.containers.kinds import branch_of
from .._exchange.leaves import ATOMS
from . import template
from .interface import Slot, Spec
from .template import Tree, Unavailable

if TYPE_CHECKING:
    from .bridge import Bridge

_ONLY = Slot(0)


class Results:
    """What one call returns. Its copies for compiled programs share this."""

    template: Any = None
    #: What the arrays are like for one example, once a compiler has asked.
    specs: list[Spec] | None = None

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge

    def pack(self, arrays: Sequence[Any]) -> Any:
        return template.fill(self.template, arrays)

    def unpack(self, result: Any, callee: Framework) -> list[Any]:
        """Return the arrays in a result, in the order of the template."""
        if self.template in (None, _ONLY) and registry.owners.get(type(result)) is callee:
            self.template = _ONLY
            return [result]
        arrays: list[Any] = []

        def take(leaf: Any, _: object = None) -> Any:
            array = callee.adopt(leaf)
            if not is_array(array):
                return leaf
            arrays.append(array)
            return Slot(len(arrays) - 1)

        if self.template is None:
            self.template = template.Flattening(take).template(result)
            if self.bridge.is_linear and type(self.template) is not Slot:
                raise self.not_one_array(result)
            if self.bridge.backward and not arrays:  # Its gradient would be lost in silence.
                raise self.error(f"with backward=, it returns an array, not {shorten(result)}")
            return arrays
        source = "out_like" if self.bridge.out_like else "its first run"
        for place, slot, leaf in self.pairs(self.template, result, source, "the result"):
            if (slot is None) != (leaf is None):
                raise self.error(f"{source} and fn disagree on whether {place} is None")
            if type(slot) is Slot:
                take(self.array(leaf, callee, place))
            elif is_array(leaf) or (type(slot) in ATOMS and slot != leaf):
                raise self.error(
                    f"{place} was {shorten(slot)} when the call was traced, and is now "
                    f"{shorten(leaf)}. Compiled code can only get a changing value as an array"
                )
        return arrays

    def check(self, expected: Sequence[Spec], outputs: Sequence[Any]) -> None:
        """Raise unless the outputs are what a compiler has been promised."""
        source = "out_like's"
        if not self.bridge.out_like:  # Autocast, for one, leaves abstract arrays alone.
            source = "it needs out_like, since without data its"
        for n, (spec, y) in enumerate(zip(expected, outputs, strict=True)):
            self.compare(spec, f"{source} array {n}", Spec.of(y), "the output")

    def pairs(self, own: Any, tree: Any, first: str, second: str) -> list[tuple[str, Any, Any]]:
        """Return each leaf of a template, with the name of its place and what the tree has there.

        Children are matched by key, or else by position. None matches any container, since a
        backward function may give one None for a whole argument. Messages call the template
        ``first``, and the tree ``second``.
        """
        branch = branch_of(tree)
        if type(own) is not Tree and not (type(own) is Slot and branch):
            return [(second, own, tree)]
        expected = _children(own.branch) if type(own) is Tree else {0: own}
        found = _children(branch) if branch else {}
        for key, child in expected.items():
            # A Hugging Face model has a cache in a dry run, and none under gradient checkpointing.
            if type(child) is Unavailable:
                found.setdefault(key, child)
        if type(own) is not Tree or (tree is not None and len(found) != len(expected)):
            problem = (
                f"count: {len(found) if branch else 'a single value'}, against {len(expected)}"
            )
            raise self.error(f"{second} has the wrong {problem} for {first}")
        if tree is not None and found.keys() != expected.keys():
            problem = f"keys: {[*found]}, against {[*expected]}"
            raise self.error(f"{second} has the wrong {problem} for {first}")
        pairs = []
        for position, (key, child) in enumerate(expected.items()):
            pairs += self.pairs(child, found.get(key), first, second + own.branch.step(position))
        return pairs

    def array(self, leaf: Any, callee: Framework, what: str) -> Any:
        """Return a leaf of what one of the user's functions gave as an array, or raise."""
        leaf = callee.adopt(leaf)
        if not is_array(leaf):
            raise self.error(f"{what} holds {shorten(leaf)}, which is not an array")
        return leaf

    def compare(self, found: Spec, what: str, right: Spec, whose: str) -> None:
        """Raise if a shape or a dtype is not the right one, and say which of the two it is."""
        for field, mine, theirs in zip(Spec._fields, found, right, strict=True):
            if mine != theirs:
                problem = f"{what} has the wrong {field}: {mine}, where {whose} has {theirs}"
                raise self.error(problem)

    def not_one_array(self, result: object) -> DevctxError:
        return self.error(f"with adjoint=, it returns one array, not {shorten(result)}")

    def error(self, problem: str) -> DevctxError:
        return DevctxError(f"the bridge to {self.bridge.__name__}: {problem}.")


def _children(branch: Branch) -> dict[Any, Any]:
    return dict(zip(branch.keys or itertools.count(), branch.children, strict=False))


def uncut(result: Any, callee: Framework) -> Any:
    """Return one of the function's results, unless the bridge would cut it from a graph."""
    owner = registry.owner(type(result))
    if owner and owner is not callee and owner.requires_grad(result):
        if owner._is_recording(result):
            raise ExchangeError(
                f"a bridge to {callee.name} returned a {owner.name} array that requires "
                "gradients, which would be lost. Pass its parameters as arguments, or detach it."
            )
    return result


def is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, (type, str, bytes))
