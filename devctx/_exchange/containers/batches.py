"""The arrays in a container: telling them from labels, and converting them all.

A *label* is anything in a batch that is not to be converted: a scalar, a string, or an array of
text, dates or objects. Arrays that are the same view of the same memory, such as tied weights, are
converted once, so that they stay tied. Under ``copy=True``, each place gets a copy of its own.
"""

from __future__ import annotations

import math
import operator
import re
from abc import ABC, abstractmethod
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Mapping
from numbers import Number
from typing import Any

from ..._base.capabilities import Branch, Indices
from ..._base.errors import ExchangeError, shorten
from ..._base.framework import Framework, NotNumbers, Unreadable
from ..._base.loading import part
from ..._base.locations import CPU
from ..._base.registry import registry
from .. import routes
from ..foreign import convert_read, read, source_of
from ..leaves import ATOMS, is_scalar
from ..options import Options
from ..transfer import convert, converting
from .kinds import PLAIN, branch_of, with_state
from .leftovers import Leftovers
from .walk import Walk

#: The keys and fields that say that they hold an index, such as a graph's ``edge_index``.
_INDEX = re.compile(r".*(index|indices|indptr)", re.IGNORECASE)
_MUTABLE = (dict, list, OrderedDict, defaultdict)


class ArrayWalk(Walk, ABC):
    """A walk that passes over labels, and warns of the arrays that it cannot reach."""

    options = Options()

    def __init__(self) -> None:
        super().__init__()
        self.leftovers = Leftovers()
        #: For the objects that move themselves. None of their arrays may be missed.
        self.search = Leftovers(reach=math.inf)

    @abstractmethod
    def array(self, node: Any, x: Any, source: Framework) -> Any:
        """The result for a leaf that has been read as ``x``, of that framework."""

    def leaf(self, node: Any) -> Any:
        if is_scalar(type(node)):
            return node
        try:
            found = read(node, self.options.copy)
        except NotNumbers:
            return self._label(node)
        except Unreadable:
            found = None
        if found is None:
            if self.open:
                self.leftovers.check(node, self.path)
            return node
        return self._label(node) if found[1]._is_label(found[0]) else self.array(node, *found)

    def _label(self, node: Any) -> Any:
        """A column or a table of text is not converted, but a copy of its batch needs its own."""
        copy = getattr(node, "copy", None) or getattr(node, "clone", None)  # Arrow's never change.
        return copy() if copy and self.options.copy else node

    def combine(self, node: Any, branch: Branch, results: list[Any]) -> Any:
        """Rebuild a container only if need be, so that one of labels stays itself."""
        if any(map(operator.is_not, branch.children, results)) or self._is_renewed(node, branch):
            node = with_state(branch.rebuild(results), node)
        if type(node) not in PLAIN:
            self.leftovers.check_beside(node, results, self.path)
        return node

    def _is_renewed(self, node: Any, branch: Branch) -> bool:
        """Whether to rebuild a container in which nothing has changed."""
        return False


class Converting(ArrayWalk):
    """The walk of one call of `to`."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.shortcuts, self.reuses_results = routes.table(options), not options.copy
        #: By the view that each is of its memory, the results for the arrays so far.
        self.ties: dict[object, Any] = {}

    def walk(self, node: Any) -> Any:
        """An array is converted at once, and an object that moves itself is not taken apart."""
        if type(node) in ATOMS and self.open:
            return node
        if source := registry.owner(type(node)):
            if not source._is_label(node):
                return source._call_on(self._tied, node, source)
            return source.copy(node, CPU) if self.options.copy else node
        if self.options.where and hasattr(type(node), "to"):
            movers = part("_exchange.containers.movers")
            if (moved := movers.move(node, self.options, self.skip, self.search)) is not None:
                return self._move_the_rest(moved)
        return super().walk(node)

    def leaf(self, node: Any) -> Any:
        """Outside a container nothing is a label. So it is converted, or refused."""
        if self.open or node is None:
            return super().leaf(node)
        if found := read(node, self.options.copy):
            return convert_read(node, *found, self.options)
        hint = ""
        if hasattr(type(node), "to"):
            hint = " An object's own to() is used only for a move, without dtype, copy or detach."
        raise TypeError(
            "to() takes an array, an object with an array protocol such as __dlpack__, or a "
            f"container of them, not {shorten(node)}. devctx.register_container adds a "
            f"container.{hint}"
        )

    def _is_renewed(self, node: Any, branch: Branch) -> bool:
        """A caller may change the batch that it gets, whether or not anything had to move."""
        is_mutable = type(node) in _MUTABLE or isinstance(node, UserDict)
        if not is_mutable or self._cyclic or self._too_deep:
            return False
        within = [branch] if self.open else [each for _, each, _ in self.levels]
        children = (child for each in within for child in each.children)
        return self.options.copy or any(registry.owners.get(type(x)) for x in children)

    def _move_the_rest(self, moved: Any) -> Any:
        if not (isinstance(moved, Mapping) and (branch := branch_of(moved))):
            return moved
        # A mapping's method may move only its top level, as that of a tokenizer's batch does. An
        # array that it has left at that level is left on purpose, such as lengths on the host.
        items = dict(zip(branch.keys or range(len(branch.children)), branch.children, strict=True))
        items |= self.walk({key: x for key, x in items.items() if not registry.owner(type(x))})
        return self.combine(moved, branch, [*items.values()])

    def array(self, node: Any, x: Any, source: Framework) -> Any:
        """Data that needs no change and no framework, such as an image, is left as it is."""
        result = convert_read(node, x, source, self._options_for(x, source))
        if result is not x or self.options.target:
            return result
        # To read a table may itself have cast some of its columns.
        return x if any(new == source.dtype_of(x) for _, new in self.options.casts) else node

    def _tied(self, x: Any, source: Framework) -> Any:
        """Convert an array, or give it the result of an earlier one that is the same view."""
        options = self._options_for(x, source)
        # An array with attributes, or with a graph, has more to it than its memory.
        is_plain = not (options.copy or getattr(x, "__dict__", None) or source.requires_grad(x))
        view = is_plain and source._view_key(x)
        if (key := (type(x), view)) in self.ties:
            return self.ties[key]
        result = convert(x, source, options)
        if view and result is not x:
            self.ties[key] = result
        return result

    def index(self, child: Any, indices: Indices, position: int) -> Any:
        """An index is never cast to another kind, nor at all for its own framework's use."""
        options = self.options
        target: Any = options.target or source_of(child)
        if target.name == indices.framework:
            options = options._replace(casts=(), where=indices.places[position] or options.where)
        elif indices.is_bound:
            raise ExchangeError(
                f"this is part of a sparse matrix that only {indices.framework} can use. "
                "Call todense() first."
            )
        else:
            options = options._replace(casts=tuple(x for x in options.casts if "int" in x[1]))
        return converting(options)(child)

    def _options_for(self, x: Any, source: Framework) -> Options:
        """One dtype for a whole container must round no integer, and turn no index into floats.

        An index is told by the nearest key that is a string, such as ``edge_index``.
        """
        if not (new := dict(self.options.casts).get(None)):
            return self.options
        name = next((each for each in self.names() if isinstance(each, str)), "")
        if _INDEX.fullmatch(name) and "int" not in new and "int" in source.dtype_of(x):
            raise ExchangeError(
                f"this is an index, and dtype={new!r} would cast it too. To cast only "
                f'floating-point arrays, pass dtype={{"floating": {new!r}}}.'
            )
        return self.options._replace(exact=True)


def convert_anything(x: Any, options: Options, skip: Any) -> Any:
    """Convert whatever is no framework's array: a container, a sparse matrix or a column."""
    walk = Converting(options)
    if isinstance(skip, (str, bytes)) or not hasattr(skip, "__iter__"):
        skip = () if skip is None else [skip]
    try:
        walk.skip = frozenset(skip)
    except TypeError:
        raise TypeError(f"skip is a key or a collection of keys, not {shorten(skip)}") from None
    result = walk.run(x)
    if (options.target or options.casts) and type(x) in (list, tuple):
        kinds = {type(child) for _, branch, _ in walk.levels for child in branch.children}
        if (kinds := kinds - {list, tuple}) and all(issubclass(each, Number) for each in kinds):
            raise TypeError(
                f"to() takes an array, not a {type(x).__name__} of numbers. "
                "Make one first, as with numpy.asarray(x)."
            )
    return result
