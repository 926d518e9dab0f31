"""Walking through nested containers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import DevctxError, ExchangeError
from ..plugin import Branch, Location
from .containers import ATOMS, PLAIN, CannotRebuild, branch_of
from .foreign import source_of
from .leftovers import Leftovers

MAX_DEPTH = 100


class Trail:
    """The containers that a walk is in, each with the results for its children so far."""

    def __init__(self) -> None:
        self.open: dict[int, tuple[Branch, list[Any]]] = {}

    def enter(self, node: object, branch: Branch) -> list[Any]:
        if id(node) in self.open:
            raise ExchangeError(f"the {type(node).__name__} is cyclic: it contains itself.")
        if len(self.open) == MAX_DEPTH:
            raise ExchangeError(f"containers are nested more than {MAX_DEPTH} deep.")
        results: list[Any] = []
        self.open[id(node)] = branch, results
        return results

    def path(self) -> str:
        """Where the walk is, as Python would write it."""
        steps = [branch.step(len(results)) for branch, results in self.open.values()]
        return "".join(steps if len(steps) < 12 else [*steps[:8], "...", *steps[-3:]])


class Walk(Trail):
    """One pass that replaces each array. An object that occurs twice is visited once.

    Args:
        quick: By a child's type, what to try first. It gives the child's result, or None.
        learn: Gives that for a type that is missing.
        array: Takes an array and its framework, and gives the result.
        index: The same for one of a `Branch`'s ``indices``, given also whose it is and its place.
    """

    def __init__(
        self,
        quick: Mapping[type, Callable[[Any], Any]],
        learn: Callable[[type], Callable[[Any], Any]],
        array: Callable[[Any, Any], Any],
        index: Callable[[Any, Any, str, Location | None], Any],
    ) -> None:
        self.open, self.quick, self.array, self.index = {}, quick, array, index
        self.learn = learn
        self.done: dict[int, Any] = {}
        self.visited: list[list[Any]] = []  # No id may be reused while it is in `done`.
        self.leftovers = Leftovers(self.path)

    def run(self, root: Any, branch: Branch) -> Any:
        try:
            return self.container(root, branch)
        except Exception as error:
            if (path := self.path()) and isinstance(error, DevctxError):
                error.args = (f"at {path}: {error}",)
            elif path and hasattr(error, "add_note"):
                error.add_note(f"devctx was at {path} in the container.")
            raise

    def container(self, node: Any, branch: Branch) -> Any:
        results, quick, done = self.enter(node, branch), self.quick, self.done
        self.visited.append(branch.children)
        indices = branch.indices
        for child in branch.children:
            if indices and len(results) in indices.places and (source := source_of(child)):
                result = self.index(child, source, indices.framework, indices.places[len(results)])
            elif (key := id(child)) in done:
                result = done[key]
            else:
                result = (quick.get(type(child)) or self.learn(type(child)))(child)
                done[key] = result = self.other(child) if result is None else result
            results.append(result)
        del self.open[id(node)]
        if any(map(operator.is_not, branch.children, results)):
            node = branch.rebuild(results)
        if type(node) not in PLAIN:
            self.leftovers.check_beside(node, results)
        return node

    def other(self, node: Any) -> Any:
        if type(node) in ATOMS:
            return node
        if branch := branch_of(node):
            try:
                return self.container(node, branch)
            except CannotRebuild:
                self.leftovers.report(node, "cannot be rebuilt")
        elif source := source_of(node):
            return self.array(node, source)
        else:
            self.leftovers.check(node)
        return node
