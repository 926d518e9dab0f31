"""The one walk through nested containers. It visits each object once, and makes no cycle.

A subclass says what becomes of a leaf, and how a container is put together again. The walk keeps
the path for error messages. It refuses a cycle or a great depth, unless that is inside an object
that is no plain container and holds only labels.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any

from ..._base.capabilities import Branch, Indices, Shortcut
from ..._base.errors import DevctxError, ExchangeError
from ..leaves import ATOMS, is_array
from .kinds import PLAIN, branch_of

MAX_DEPTH = 100


class Endless(ExchangeError):
    """A container is cyclic, or too deep."""

    #: Whether it is known to hold arrays. One that has none is a label, and passes.
    holds_arrays = False


class Walk(ABC):
    """One pass that replaces each leaf, and each container by what `combine` makes of it.

    It holds every source and every result, so nothing that it holds may refer back to it.
    """

    #: Whether an object that occurs twice has one result. One that is left as it is always has.
    reuses_results = True
    #: If not, a container is written out as often as it occurs. These repeats, which can grow
    #: exponentially, may hold this many items in all.
    max_repeats = 100_000
    #: By a child's type, what to try before `visit`. It gives the child's result, or None.
    shortcuts: dict[object, Shortcut] = {}
    #: The keys and field names whose values are left alone.
    skip: Collection[object] = ()

    def __init__(self) -> None:
        #: The containers that the walk is in, each with the results for its children so far.
        self.open: dict[int, tuple[object, Branch, list[Any]]] = {}
        #: By the id of each object that has been visited, its result.
        self.done: dict[int, Any] = {}
        self._alive: list[list[Any]] = []  # No id may be reused while it is in `done`.
        self._entered: set[int] = set()
        self._repeats = 0

    @abstractmethod
    def leaf(self, node: Any) -> Any:
        """The result for anything that is not a container."""

    @abstractmethod
    def combine(self, node: Any, branch: Branch, results: list[Any]) -> Any:
        """The result for a container, given those for its children."""

    def index(self, child: Any, indices: Indices, position: int) -> Any:
        """The result for a child that its container keeps as an index."""
        return self.visit(child)

    def run(self, root: Any, branch: Branch) -> Any:
        """As `container`, and an error says where it came from."""
        try:
            return self.container(root, branch)
        except Exception as error:
            if (path := self.path()) and isinstance(error, DevctxError):
                error.args = (f"at {path}: {error}",)
            elif path and hasattr(error, "add_note"):
                error.add_note(f"devctx was at {path} in the container.")
            raise

    def visit(self, node: Any) -> Any:
        """The result for any object. A cycle or a great depth passes if it holds only labels."""
        branch = branch_of(node)
        if branch is None:
            return self.leaf(node)
        depth, closes_a_cycle = len(self.open), id(node) in self.open
        try:
            return self.container(node, branch)
        except Endless as error:
            if closes_a_cycle or isinstance(node, PLAIN) or error.holds_arrays:
                raise
            if not self._pass_as_labels(node):
                error.holds_arrays = True
                raise
        self.open = dict(itertools.islice(self.open.items(), depth))
        return node

    def container(self, node: Any, branch: Branch) -> Any:
        """Visit each child, and combine their results."""
        if id(node) in self.open:
            raise Endless(f"the {type(node).__name__} is cyclic: it contains itself.")
        if len(self.open) == MAX_DEPTH:
            raise Endless(f"containers are nested more than {MAX_DEPTH} deep.")
        if id(node) in self._entered:
            self._repeats += len(branch.children)
            if self._repeats > self.max_repeats:
                raise ExchangeError(
                    f"containers that occur more than once hold over {self.max_repeats:,} items "
                    "in all, which is the most that devctx writes out. Pass each of them once."
                )
        results: list[Any] = []
        self.open[id(node)] = node, branch, results
        self._alive.append(branch.children)
        done, shortcuts, indices = self.done, self.shortcuts, branch.indices
        has_exceptions = bool(self.skip or indices)
        for child in branch.children:
            if has_exceptions and next(self.names()) in self.skip:
                result = child
            elif indices and len(results) in indices.places and is_array(child):
                result = self.index(child, indices, len(results))
            elif (key := id(child)) in done:
                result = done[key]
            else:
                shortcut = shortcuts.get(type(child))
                if shortcut is None or (result := shortcut(child)) is None:
                    result = self.visit(child)
                if self.reuses_results or result is child:
                    done[key] = result
            results.append(result)
        del self.open[id(node)]
        self._entered.add(id(node))
        return self.combine(node, branch, results)

    def _pass_as_labels(self, node: object) -> bool:
        """If no array can be reached from a container, mark all that can be as done."""
        found, waiting = {id(node): node}, [node]
        while waiting:
            each = waiting.pop()
            if len(found) > self.max_repeats:  # It may make new objects at each look-up.
                return False
            if branch := branch_of(each):
                for child in branch.children:
                    is_settled = type(child) in ATOMS or self.done.get(id(child)) is child
                    if not (is_settled or id(child) in found):
                        found[id(child)] = child
                        waiting.append(child)
            elif self.is_wanted(each):
                return False
        self.done |= found
        return True

    def is_wanted(self, leaf: object) -> bool:
        """Whether `leaf` could have anything to do."""
        return is_array(leaf)

    def names(self) -> Iterator[object]:
        """Yield the key or the field name by which the walk is in each container, innermost first.

        A child that is only numbered gets a new object, which equals no key.
        """
        for node, branch, results in reversed(self.open.values()):
            names = branch.keys or getattr(type(node), "__match_args__", ())  # A named tuple's.
            yield names[len(results)] if len(results) < len(names) else object()

    def path(self) -> str:
        """Where the walk is, as Python would write it."""
        steps = [branch.step(len(results)) for _, branch, results in self.open.values()]
        if len(steps) >= 12:
            steps = [*steps[:8], "...", *steps[-3:]]
        return "".join(steps)
