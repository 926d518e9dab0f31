"""Walking through nested containers."""

from __future__ import annotations

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .._errors import DevctxError, ExchangeError
from ..plugin import Branch, Framework, Location, Shortcut
from .kinds import ATOMS, PLAIN, CannotRebuild, branch_of
from .leaves import source_of
from .leftovers import Leftovers

MAX_DEPTH = 100


class Endless(ExchangeError):
    """A container is cyclic, or too deep."""


class Trail:
    """The containers that a walk is in, each with the results for its children so far."""

    def __init__(self) -> None:
        self.open: dict[int, tuple[Branch, list[Any], object]] = {}

    def enter(self, node: object, branch: Branch) -> list[Any]:
        if id(node) in self.open:
            raise Endless(f"the {type(node).__name__} is cyclic: it contains itself.")
        if len(self.open) == MAX_DEPTH:
            raise Endless(f"containers are nested more than {MAX_DEPTH} deep.")
        results: list[Any] = []
        self.open[id(node)] = branch, results, node
        return results

    def is_plain(self) -> bool:
        """Whether the walk is in nothing but dicts, lists and tuples."""
        return all(isinstance(node, PLAIN) for _, _, node in self.open.values())

    def is_label(self, node: object, depth: int) -> bool:
        """After `Endless` from a node at this depth: whether it has no arrays, and may pass."""
        outer = dict(itertools.islice(self.open.items(), depth))
        plain = all(isinstance(each, PLAIN) for _, _, each in outer.values())
        if isinstance(node, PLAIN) or not plain or Leftovers().finds_array([node], set()):
            return False
        self.open = outer
        return True

    def path(self) -> str:
        """Where the walk is, as Python would write it."""
        steps = [branch.step(len(results)) for branch, results, _ in self.open.values()]
        return "".join(steps if len(steps) < 12 else [*steps[:8], "...", *steps[-3:]])


class Walk(Trail, ABC):
    """One pass that replaces each array. An object that occurs twice is visited once.

    It holds every source and every result, so nothing that it holds may refer back to it.

    Args:
        quick: By a child's type, what to try first. It gives the child's result, or None.
    """

    def __init__(self, quick: Mapping[type, Shortcut]) -> None:
        self.open, self.quick = {}, quick
        self.done: dict[int, Any] = {}
        self.visited: list[list[Any]] = []  # No id may be reused while it is in `done`.
        self.leftovers = Leftovers()

    @abstractmethod
    def learn(self, cls: type) -> Shortcut:
        """What to try first, for a type that is missing from ``quick``."""

    @abstractmethod
    def array(self, x: Any, source: Framework) -> Any:
        """The result for an array of that framework."""

    @abstractmethod
    def index(self, x: Any, source: Framework, whose: str, place: Location | None) -> Any:
        """The same for one of a `Branch`'s ``indices``, given also whose it is and its place."""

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
            self.leftovers.check_beside(node, results, self.path)
        return node

    def other(self, node: Any) -> Any:
        if type(node) in ATOMS:
            return node
        if branch := branch_of(node):
            depth = len(self.open)
            try:
                return self.container(node, branch)
            except Endless:
                if not self.is_label(node, depth):
                    raise
            except CannotRebuild:
                self.leftovers.report(node, self.path, "cannot be rebuilt")
        elif source := source_of(node):
            # Text in a dataclass or the like is a label. In a plain container it is an error.
            is_text = getattr(getattr(node, "dtype", None), "kind", None) in ("U", "S", "T")
            return node if is_text and not self.is_plain() else self.array(node, source)
        else:
            self.leftovers.check(node, self.path)
        return node
