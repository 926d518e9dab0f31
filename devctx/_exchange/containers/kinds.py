"""The kinds of container, each taken apart one level at a time and rebuilt with its own type.

`branch_of` tries them in this order: plain containers, the classes that the user has registered,
subclasses of the plain ones, the frameworks' pytrees, and then any mapping, deque or dataclass.

Rebuilding never changes the original. Where it can, it starts from a shallow copy and not from the
constructor, which may take other arguments or have side effects.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ..._base.capabilities import Branch
from ..._base.errors import ExchangeError, shorten
from ..._base.registry import registry
from ..leaves import ATOMS, has_host_protocol, is_array, sparse_owner

T = TypeVar("T")
Opener = Callable[[Any], Branch]

#: The containers that have nothing but their children.
PLAIN = (dict, list, tuple)


_registered: dict[type, Opener] = {}


def register_container(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], T],
) -> None:
    """Have `to`, `device_of` and bridges enter objects of a class. It creates no context.

    Args:
        cls: The class. It covers its subclasses, until they are registered themselves.
        flatten: ``flatten(obj)`` returns ``(children, aux)``, where ``aux`` is all the rest.
        unflatten: ``unflatten(aux, children)`` returns a new object.

    Example:
        >>> import numpy
        >>> class Box:
        ...     def __init__(self, x): self.x = x
        >>> devctx.register_container(Box, lambda box: ([box.x], None), lambda _, xs: Box(*xs))
        >>> devctx.to(Box(numpy.ones(1, "float32")), "torch").x
        tensor([1.])
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_container() takes a class, not {shorten(cls)}")
    if cls in ATOMS or cls in PLAIN or registry.owner(cls):
        raise ValueError(f"{cls.__name__} is an array, a plain value or a plain container already")
    if not (callable(flatten) and callable(unflatten)):
        raise TypeError("register_container() takes two functions, flatten and unflatten")

    def opener(node: T) -> Branch:
        parts = flatten(node)
        if not (isinstance(parts, (tuple, list)) and len(parts) == 2) or is_array(parts[0]):
            raise TypeError(f"the flatten of {cls.__name__} must return ([children], aux)")
        return Branch([*parts[0]], partial(unflatten, parts[1]))

    _registered[cls] = opener


def registered_opener(cls: type) -> Opener | None:
    """Return the opener of the nearest registered class among a class and its bases."""
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    return None


def branch_of(node: Any) -> Branch | None:
    """Return one level of a container, or None for an array or any other leaf."""
    cls = type(node)
    if cls is list or cls is tuple:
        return Branch([*node], cls)
    if cls is dict:
        keys = [*node]
        return Branch([*node.values()], partial(_dict, keys), keys)
    if cls in ATOMS or registry.owner(cls):
        return None
    if opener := registered_opener(cls):
        return opener(node)
    if isinstance(node, PLAIN):
        return None if sparse_owner(node) else _subclass(node)
    if hasattr(cls, "__dlpack__") or isinstance(node, type):
        return None
    for framework in registry.frameworks():
        if branch := framework.flatten_node(node):
            return branch
    # Only now, since a pytree may pass look-ups on to its array, and so seem to be one.
    if is_array(node) or isinstance(node, WeakValueDictionary):
        return None
    if isinstance(node, Mapping):
        keys = [*node]
        children = [node[key] for key in keys]
        return Branch(children, partial(_mapping, node, keys, children), keys)
    if isinstance(node, deque):
        return Branch([*deque.__iter__(node)], partial(_assigned, node, range(len(node))))
    if not hasattr(cls, "__dataclass_fields__"):
        return None
    if has_host_protocol(cls) and hasattr(node, "dtype"):  # It is an array, as Zarr's is.
        return None
    return _dataclass(node)


def _dict(keys: Iterable[Any], children: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children))  # noqa: B905  # The check would double its time.


def _subclass(node: Any) -> Branch:
    """A subclass may iterate in an order of its own, which is not that of its keys or positions."""
    if isinstance(node, dict):
        items = dict(node.items())
        keys = [*items]
        return Branch([*items.values()], partial(_assigned, node, keys), keys)
    if isinstance(node, list):
        return Branch([*list.__iter__(node)], partial(_assigned, node, range(len(node))))
    roles = (each.index_children(node) for each in registry.frameworks())
    indices = next(filter(None, roles), None)
    return Branch([*tuple.__iter__(node)], partial(_tuple, node), indices=indices)


def _tuple(node: Any, children: list[Any]) -> Any:
    """Rebuild an instance of a subclass of tuple, with its attributes."""
    try:
        new = tuple.__new__(type(node), children)  # The subclass may take other arguments.
    except TypeError:  # It is a struct sequence, such as the result of torch.max.
        return type(node)(children)
    getattr(new, "__dict__", {}).update(getattr(node, "__dict__", {}))
    return new


def shallow_copy(node: Any) -> Any:
    """Return a copy whose attributes can be set without changing the original's.

    Raises `TypeError` if there can be none. Some classes share their ``__dict__`` with a copy, or
    are their own ``__dict__``, so `copy.copy` alone is not enough.
    """
    twin = copy.copy(node)
    if twin is node:
        raise TypeError(f"a {type(node).__name__} is its own copy, so it cannot be rebuilt")
    attributes = getattr(node, "__dict__", None)
    if attributes is node:  # Its items are its attributes.
        twin.__dict__ = twin
    elif attributes is not None and vars(twin) is attributes:
        object.__setattr__(twin, "__dict__", attributes.copy())
    return twin


def _assigned(node: Any, keys: Iterable[Any], children: list[Any]) -> Any:
    """For a container whose shallow copy has items of its own. That keeps all else that it has."""
    items = _dict(keys, children)
    try:
        twin = shallow_copy(node)
        for key, child in items.items():
            if twin[key] is not child:  # A key may stand for more than the one value that it gives.
                twin[key] = child
        return twin
    except (TypeError, NotImplementedError):  # It is immutable.
        return type(node)(items if isinstance(node, Mapping) else children)


def _mapping(node: Any, keys: list[Any], old: list[Any], new: list[Any]) -> Any:
    """Rebuild a mapping that is no dict, or fall back to a dict with the same items.

    A shallow copy could share the mapping's store, and writing to it would change the input. So
    each attempt makes a new store, and counts only if the result is seen to hold the new values.
    """
    if len(set(keys)) < len(keys):
        raise ExchangeError(f"this {type(node).__name__} would lose its repeated keys.")
    if isinstance(node, UserDict):
        return _assigned(node, keys, new)

    def by_copying() -> Any:
        """Copy its store, which is a container, and share the rest, such as a lock."""
        state = getattr(node, "__dict__", {}).values()
        shared = [each for each in state if not isinstance(each, (Mapping, *PLAIN))]
        substitutes = _dict(map(id, [*shared, *keys, *old]), [*shared, *keys, *new])
        return copy.deepcopy(node, substitutes)

    def by_constructor() -> Any:
        return type(node)(_dict(keys, new))

    # One that makes its values on demand, as from a file, has no store to put the new ones in.
    if node[keys[0]] is not old[0]:
        return _dict(keys, new)
    for attempt in (by_copying, by_constructor):
        with suppress(Exception):
            twin = attempt()
            if len(twin) == len(keys) and all(map(operator.is_, map(twin.__getitem__, keys), new)):
                return twin
    return _dict(keys, new)


def _dataclass(node: Any) -> Branch:
    """Open a dataclass: its fields, and any array that has been set on it besides.

    Rebuilding runs neither its constructor nor a setter, so it works for a frozen one too.
    """
    state = {x.name: getattr(node, x.name, None) for x in dataclasses.fields(node)}
    state |= {k: x for k, x in getattr(node, "__dict__", {}).items() if registry.owner(type(x))}

    def rebuild(children: list[Any]) -> Any:
        twin = shallow_copy(node)
        for (name, old), new in zip(state.items(), children, strict=True):
            if new is not old:
                object.__setattr__(twin, name, new)
        return twin

    return Branch([*state.values()], rebuild, [*state], attributes=True)


def with_state(new: Any, old: Any) -> Any:
    """A ``TensorDict`` loses its lock when it is rebuilt."""
    if getattr(type(old), "lock_", None) and old.is_locked:
        new.lock_()
    return new
