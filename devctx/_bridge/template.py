"""The structure of a bridge's arguments and results, apart from their arrays.

A framework's autodiff takes flat lists of arrays. So a call's arguments are split into such a list
and a *template*, in which a `Slot` stands for each array. A container without arrays is not taken
apart, and so reaches the function as the very same object.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._base.capabilities import Branch
from .._base.errors import DevctxError
from .._exchange.containers.walk import Walk
from .interface import Slot


class Tree:
    """A container that has a `Slot` somewhere in it. In its branch, the children are templates."""

    __slots__ = ("branch",)

    def __init__(self, branch: Branch) -> None:
        self.branch = branch


class Unavailable:
    """Stands in a compiled call's result for an object that each run makes anew."""

    def __init__(self, name: str) -> None:
        self.__dict__["_name"] = name

    def __getattr__(self, attribute: str) -> Any:
        """Raise on any use. Probes for an array or a protocol get the usual `AttributeError`."""
        if attribute.startswith("_") or attribute in ("shape", "dtype"):
            raise AttributeError(attribute)
        raise DevctxError(
            f"a bridge's function returned a {self._name}, which compiled code cannot have. "
            "Return the arrays in it, or describe it with devctx.register_container."
        )


class Flattening(Walk):
    """One pass that makes a template, in which ``take`` has replaced the arrays with slots.

    ``take`` gets each leaf, and this walk for its path. It must keep no reference to the walk:
    that would be a cycle, in which the arrays would live until the collector ran.
    """

    #: Each occurrence of an array gets a gradient of its own.
    reuses_results = False
    max_repeats = 10_000

    def __init__(self, take: Callable[[Any, Walk], Any]) -> None:
        super().__init__()
        self.take = take
        #: By its id, each container that has slots, with its template.
        self.trees: dict[int, tuple[object, Tree]] = {}

    def template(self, node: Any) -> Any:
        """Return the template of an object, which is the object itself if it has no arrays."""
        if id(node) in self.done:
            return node
        return self.visit(node)

    def leaf(self, node: Any) -> Any:
        return self.take(node, self)

    def combine(self, node: Any, branch: Branch, results: list[Any]) -> Any:
        if all(map(operator.is_, branch.children, results)):
            return node
        tree = Tree(branch._replace(children=results))
        self.trees[id(node)] = node, tree
        return tree


def slots(template: Any) -> Iterator[Slot]:
    """A template's slots, from left to right."""
    if type(template) is Slot:
        yield template
    elif type(template) is Tree:
        for child in template.branch.children:
            yield from slots(child)


def fill(template: Any, arrays: Sequence[Any], without: tuple[type, ...] = ()) -> Any:
    """The template with its slots' arrays, and with None for its values of some types."""
    if type(template) is Slot:
        return arrays[template.position]
    if type(template) is Tree:
        branch = template.branch
        return branch.rebuild([fill(child, arrays, without) for child in branch.children])
    return None if isinstance(template, without) else template
