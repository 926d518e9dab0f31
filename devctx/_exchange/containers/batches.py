"""The arrays in a container: telling them from labels, and converting them all.

A *label* is anything in a batch that is not to be converted: a scalar, a string, or an array of
text, dates or objects. Arrays that are the same view of the same memory, such as tied weights, are
converted once, so that they stay tied. Under ``copy=True``, each place gets a copy of its own.
"""

from __future__ import annotations

import operator
import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from ..._base.capabilities import Branch, Indices
from ..._base.errors import ExchangeError, shorten
from ..._base.framework import Framework, Unreadable
from ..._base.locations import CPU
from ..._base.registry import registry
from ..foreign import FOREIGN, read, source_of
from ..leaves import ATOMS, is_array, is_scalar, offers_host_data, sparse_owner
from ..options import Options
from ..places import on_host
from ..transfer import Routes, convert, convert_and_note, converting
from .kinds import PLAIN, branch_of, with_state
from .leftovers import Leftovers
from .walk import MAX_DEPTH, Walk

#: The keys and fields that say that they hold an index, such as a graph's ``edge_index``.
_INDEX = re.compile(r".*(index|indices|indptr)", re.IGNORECASE)
#: How many different views that start at one address are compared, so that cost stays linear.
_MOST_VIEWS = 32
_NUMBERS = {bool, int, float, complex}


class ArrayWalk(Walk):
    """A walk that passes over labels, and warns of the arrays that it cannot reach."""

    #: Whether the arrays have to be read without a copy.
    copy: bool | None = None

    @cached_property
    def leftovers(self) -> Leftovers:
        return Leftovers()

    @abstractmethod
    def array(self, x: Any, source: Framework) -> Any:
        """The result for an array of that framework."""

    @abstractmethod
    def sparse(self, x: Any, source: Framework) -> Any:
        """The result for a sparse matrix that is not an array itself."""

    def leaf(self, node: Any) -> Any:
        """Sort a leaf: an array, a label, a sparse matrix, or an object with a protocol."""
        if source := registry.owner(type(node)):
            if source._is_label(node):
                return node
            return self.array(node, source)
        if type(node) in ATOMS or is_scalar(type(node)):
            return node
        if source := sparse_owner(node):
            return self.sparse(node, source)
        try:
            found = read(node, self.copy)
        except Unreadable:
            found = None
        if found is None:
            self.leftovers.check(node, self.path)
            return node
        if found[1]._is_label(found[0]):
            return node
        return self.foreign(node, *found)

    def foreign(self, node: Any, x: Any, source: Framework) -> Any:
        """The result for an object that has been read as the array ``x``."""
        self.array(x, source)
        return node

    def is_wanted(self, leaf: object) -> bool:
        if source := registry.owner(type(leaf)):
            return not source._is_label(leaf)
        if is_scalar(type(leaf)):
            return False
        return is_array(leaf) or offers_host_data(leaf) or sparse_owner(leaf) is not None

    def combine(self, node: Any, branch: Branch, results: list[Any]) -> Any:
        """Rebuild a container only if a child has changed, so that one of labels stays itself."""
        if any(map(operator.is_not, branch.children, results)):
            node = with_state(branch.rebuild(results), node)
        if type(node) not in PLAIN:
            self.leftovers.check_beside(node, results, self.path)
        return node


class Converting(ArrayWalk):
    """The walk of one container that `to` was given."""

    def __init__(self, options: Options, routes: Routes, skip: Collection[object]) -> None:
        super().__init__()
        self.has_one_dtype = bool(options.casts) and options.casts[0][0] is None
        self.options = options._replace(exact=True) if self.has_one_dtype else options
        self.shortcuts, self.reuses_results = routes, not options.copy
        self.skip, self.copy = skip, options.copy
        #: By their address, the arrays that have been converted, each with its result.
        self.by_address: dict[int, tuple[tuple[Any, Any], ...]] = {}

    @cached_property
    def movers(self) -> Any:
        from .movers import Movers

        return Movers(self.options, self.skip)

    def visit(self, node: Any) -> Any:
        """Convert an array at once, and let an object move itself before it is taken apart."""
        cls = type(node)
        if registry.owners.get(cls):
            return self.leaf(node)
        if cls not in ATOMS and cls not in PLAIN and (moved := self.by_itself(node)) is not None:
            return moved
        return super().visit(node)

    def by_itself(self, node: Any) -> Any:
        """The result of the object's own ``to``, or None if that is not the way."""
        if self.options.where is None or not hasattr(type(node), "to"):
            return None
        moved = self.movers.move(node)
        # A mapping's method may move only its top level, as that of a tokenizer's batch does.
        if isinstance(moved, Mapping) and (branch := branch_of(moved)):
            # What it has left at that level is left on purpose, such as lengths on the host.
            top = {id(x): x for x in branch.children if registry.owner(type(x))}
            earlier = {key: self.done[key] for key in top.keys() & self.done.keys()}
            self.done.update(top)
            moved = self.container(moved, branch)
            for key in top:
                del self.done[key]
            self.done.update(earlier)
        return moved

    def array(self, x: Any, source: Framework) -> Any:
        """Convert an array, or give it the result of an earlier one to which it is tied."""
        if self.has_one_dtype:
            self._refuse_to_cast_an_index(x, source)
        address = None if self.copy else source._address(x)
        alike = self.by_address.get(address or 0, ())
        for earlier, result in alike:
            if _is_same_view(source, x, earlier):
                return x if result is earlier else result
        if registry.owner(type(x)):
            result = convert_and_note(x, source, self.options, self.shortcuts)
        else:
            result = convert(x, source, self.options)
        if address and len(alike) < _MOST_VIEWS:
            self.by_address[address] = (*alike, (x, result))
        return result

    def sparse(self, x: Any, source: Framework) -> Any:
        from .. import sparse

        return sparse.convert_matrix(x, source, self.options, convert)

    def foreign(self, node: Any, x: Any, source: Framework) -> Any:
        """Data on the host that is to stay there, such as an image, is left as it is."""
        target, where, copy, *_ = options = self.options
        if not (target or copy or options.casts) and where and source.locate(x) == CPU:
            if on_host(where):
                return node
        return convert_foreign(options, node, x, source, self.array)

    def container(self, node: Any, branch: Branch) -> Any:
        """Refuse a pytree that only its own framework can use, such as JAX's sparse matrices."""
        indices, target = branch.indices, self.options.target
        if indices and indices.is_bound and target and target.name != indices.framework:
            raise ExchangeError(
                f"this {type(node).__name__} is a sparse matrix that only {indices.framework} can "
                "use. Call todense() first."
            )
        return super().container(node, branch)

    def index(self, child: Any, indices: Indices, position: int) -> Any:
        """An index is never cast to another kind, nor at all for its own framework's use."""
        from .. import cast

        options, source = self.options, source_of(child)
        assert source is not None
        if (options.target or source).name == indices.framework:
            options = options._replace(casts=(), where=indices.places[position] or options.where)
        else:
            casts = tuple(pair for pair in options.casts if cast.kind_of(pair[1]) == "integer")
            options = options._replace(casts=casts)
        return converting(options)(child)

    def _refuse_to_cast_an_index(self, x: Any, source: Framework) -> None:
        """Raise if one dtype for a whole container would turn an index into floats.

        An index is told by the nearest key that is a string, such as ``edge_index``.
        """
        from .. import cast

        name = next((each for each in self.names() if isinstance(each, str)), "")
        new = self.options.casts[0][1]
        if _INDEX.fullmatch(name) and cast.kind_of(new) != "integer":
            if cast.kind_of(source.dtype_of(x)) == "integer":
                raise ExchangeError(
                    f"this is an index, and dtype={new!r} would cast it too. To cast only "
                    f'floating-point arrays, pass dtype={{"floating": {new!r}}}.'
                )


def convert_anything(x: Any, options: Options, routes: Routes, skip: object) -> Any:
    """Convert whatever is no framework's array: a container, a sparse matrix or a column."""
    if x is None:
        return None
    if (options.target or options.casts) and type(x) in (list, tuple) and _is_numbers(x):
        raise TypeError(
            f"to() takes an array, not a {type(x).__name__} of numbers. "
            "Make one first, as with numpy.asarray(x)."
        )
    walk = Converting(options, routes, _keys(skip))
    if (moved := walk.by_itself(x)) is not None:
        return moved
    if branch := branch_of(x):
        return walk.run(x, branch)
    if source := sparse_owner(x):
        return walk.sparse(x, source)
    is_plain_value = type(x) in ATOMS and type(x) is not bytes
    if is_plain_value or (found := read(x, options.copy)) is None:
        hint = ""
        if hasattr(type(x), "to"):
            hint = " An object's own to() is used only for a move, without dtype, copy or detach."
        raise TypeError(
            "to() takes an array, an object with an array protocol such as __dlpack__, or a "
            f"container of them, not {shorten(x)}. devctx.register_container adds a container."
            f"{hint}"
        )
    return convert_foreign(options, x, *found, partial(convert, options=options))


def _is_numbers(x: Any) -> bool:
    """Whether a list has only Python's numbers, or only such lists. An empty one has not."""
    level = x
    for _ in range(MAX_DEPTH):
        if not level or type(level[0]) not in (list, tuple, *_NUMBERS):
            break
        kinds = set(map(type, level))
        if not kinds <= {list, tuple}:
            return kinds <= _NUMBERS
        level = [item for row in {id(row): row for row in level}.values() for item in row]
    return False


def _keys(skip: Any) -> Collection[object]:
    """``skip`` as a set. It may be one key, or several."""
    if skip is None or (type(skip) is tuple and not skip):
        return ()
    try:
        if isinstance(skip, (str, bytes)) or not isinstance(skip, Iterable):
            return frozenset([skip])
        return frozenset(skip)
    except TypeError:
        raise TypeError(f"skip is a key or a collection of keys, not {shorten(skip)}") from None


def convert_foreign(options: Options, node: Any, x: Any, source: Framework, array: Any) -> Any:
    """``node`` has been read as ``x``, which ``array`` converts."""
    if options.is_idle() and options.target is None:
        return node
    if x is not node and FOREIGN.requires_grad(node) and not options.detach:
        raise ExchangeError(
            f"this {type(node).__name__} requires gradients, which would be lost. Pass detach=True."
        )
    result = array(x, source)
    return node if result is x and source is FOREIGN else result


def _is_same_view(source: Framework, x: Any, other: Any) -> bool:
    """Whether two arrays at one address are tied, so that one result can serve for both."""
    if type(x) is not type(other):
        return False
    for each in (x, other):
        # An array with attributes, or with a graph, has more to it than its memory.
        if getattr(each, "__dict__", None) or source.requires_grad(each):
            return False
    if x.shape != other.shape:
        return False
    try:
        first, second = source.export(x, None), source.export(other, None)
    except ExchangeError:
        return False
    layout = operator.attrgetter("strides", "dtype", "device", "readonly")
    return bool(layout(first) == layout(second))
