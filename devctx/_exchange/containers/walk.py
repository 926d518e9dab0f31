"""`Walk.walk`, the one function that goes through nested containers.

A subclass says what becomes of a leaf, and how a container is put together again. A container that
closes a cycle, or lies too deep, is taken to stay as it is. That is checked afterwards. So such a
structure passes if it holds only labels, and is refused if anything in it would change.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..._base.capabilities import Branch, Indices, Shortcut
from ..._base.errors import DevctxError, ExchangeError
from ..leaves import is_array
from .kinds import branch_of

MAX_DEPTH = 100
_TOO_DEEP = f"containers are nested more than {MAX_DEPTH} deep."


class Walk:
    """One pass that replaces each leaf, and each container by what `combine` makes of it.

    It holds every source and every result, so nothing that it holds may refer back to it.
    """

    #: Whether an object that occurs twice has one result. One that is left as it is always has.
    reuses_results = True
    #: If not, a container is written out as often as it occurs. These repeats, which can grow
    #: exponentially, may hold this many items in all. So may all that follows a great depth.
    max_repeats = 100_000
    #: By a child's type, what to try before `walk`. It gives the child's result, or None.
    shortcuts: Mapping[type, Shortcut] | None = None
    #: The keys and field names whose values are left alone.
    skip: Collection[object] = ()

    def __init__(self) -> None:
        #: The containers that the walk is in, each with the results for its children so far.
        self.open: dict[int, tuple[object, Branch, list[Any]]] = {}
        #: By the id of each object that has been visited, its result.
        self.done: dict[int, Any] = {}
        self._entered: set[int] = set()
        #: Every entry that `open` has had, so that no id is reused while it is known here.
        self.levels: list[tuple[object, Branch, list[Any]]] = []
        self._cyclic: set[int] = set()
        self._too_deep: list[object] = []
        self._repeats = 0

    def branch(self, node: Any) -> Branch | None:
        """One level of a container, or None for a leaf."""
        return branch_of(node)

    def leaf(self, node: Any) -> Any:
        """The result for anything that is not a container."""
        return node

    def combine(self, node: Any, branch: Branch, results: list[Any]) -> Any:
        """The result for a container, given those for its children."""
        return node

    def index(self, child: Any, indices: Indices, position: int) -> Any:
        """The result for a child that its container keeps as an index."""
        return self.walk(child)

    def run(self, root: Any) -> Any:
        """As `visit`, and an error says where it came from."""
        try:
            return self.visit(root)
        except Exception as error:
            if (path := self.path()) and isinstance(error, DevctxError):
                error.args = (f"at {path}: {error}",)
            elif path and hasattr(error, "add_note"):
                error.add_note(f"devctx was at {path} in the container.")
            raise

    def visit(self, root: Any) -> Any:
        """The result for a whole structure."""
        result = self.walk(root)
        for node in self._too_deep:  # The list may grow meanwhile.
            if self.walk(node) is not node:
                raise ExchangeError(_TOO_DEEP)
        self._too_deep.clear()
        return result

    def walk(self, node: Any) -> Any:
        """The result for one part of the structure."""
        own = id(node)
        if own in self.open:
            self._cyclic.add(own)
            return node
        if (branch := self.branch(node)) is None:
            return self.leaf(node)
        if len(self.open) == MAX_DEPTH:
            self._too_deep.append(node)
            return node
        if own in self._entered or self._too_deep:
            self._count(branch)
        self._entered.add(own)
        results: list[Any] = []
        self.open[own] = level = node, branch, results
        self.levels.append(level)
        done, shortcuts, indices = self.done, self.shortcuts, branch.indices
        for child in branch.children:
            if self.skip and next(self.names()) in self.skip:
                result = child
            elif indices and len(results) in indices.places and is_array(child):
                result = self.index(child, indices, len(results))
            elif (key := id(child)) in done:
                result = done[key]
            else:
                if shortcuts is None or (result := shortcuts[type(child)](child)) is None:
                    result = self.walk(child)
                if self.reuses_results or result is child:
                    done[key] = result
            results.append(result)
        del self.open[own]
        result = self.combine(node, branch, results)
        if own in self._cyclic and result is not node:
            raise ExchangeError(f"the {type(node).__name__} is cyclic: it contains itself.")
        return result

    def _count(self, branch: Branch) -> None:
        """End a walk that might go on without end, as in a mapping that makes its values anew."""
        self._repeats += len(branch.children)
        if self._repeats <= self.max_repeats:
            return
        if self._too_deep:
            raise ExchangeError(_TOO_DEEP)
        raise ExchangeError(
            f"containers that occur more than once hold over {self.max_repeats:,} items "
            "in all, which is the most that devctx writes out. Pass each of them once."
        )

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
            steps[8:-3] = ["..."]
        return "".join(steps)
