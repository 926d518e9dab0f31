"""The kinds of container, each taken apart one level at a time and rebuilt with its own type."""

from __future__ import annotations

import operator
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from .._catalog.registry import registry
from .._errors import ExchangeError, shorten
from ..plugin import Branch
from .leaves import is_sparse, source_of

T = TypeVar("T")

#: Types that neither are arrays nor hold any.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
#: The containers that have nothing but their children.
PLAIN = (dict, list, tuple)

_openers: dict[type, Callable[[Any], Branch]] = {
    dict: lambda node: Branch([*node.values()], partial(_dict, keys := [*node]), keys),
    list: lambda node: Branch([*node], list),
    tuple: lambda node: Branch([*node], tuple),
}


class CannotRebuild(ExchangeError):
    def __init__(self, node: object) -> None:
        super().__init__(
            f"a {type(node).__name__} cannot be rebuilt around other arrays. Make it a plain dict "
            "or list first, or describe it with devctx.register_container."
        )


def register_container(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], T],
) -> None:
    """Have `to`, `device_of` and bridges enter objects of a class. It creates no context.

    Args:
        cls: The class. Each subclass needs a registration of its own.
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
    for name, function in {"flatten": flatten, "unflatten": unflatten}.items():
        if not callable(function):
            raise TypeError(f"{name} must be callable, not {shorten(function)}")

    def opener(node: T) -> Branch:
        parts = flatten(node)
        if not (isinstance(parts, (tuple, list)) and len(parts) == 2) or source_of(parts[0]):
            raise TypeError(f"the flatten of {cls.__name__} must return ([children], aux)")
        return Branch([*parts[0]], partial(unflatten, parts[1]))

    _openers[cls] = opener


def branch_of(node: Any) -> Branch | None:
    """One level of a container, or None for an array or any other leaf."""
    cls = type(node)
    if opener := _openers.get(cls):
        return opener(node)
    if cls in ATOMS:
        return None
    if isinstance(node, PLAIN):
        return None if is_sparse(node) else _subclass(node)
    if registry.owner(cls) or hasattr(cls, "__dlpack__") or isinstance(node, type):
        return None
    for framework in registry.frameworks():
        if branch := framework.flatten_node(node):
            return branch
    # Only now, since a pytree may pass look-ups on to its array, and so seem to be one.
    if source_of(node) or isinstance(node, WeakValueDictionary):
        return None
    if isinstance(node, Mapping):
        keys = [*node]
        children = [node[key] for key in keys]
        return Branch(children, partial(_mapping, node, keys, children), keys)
    if isinstance(node, deque):
        return Branch([*node], partial(_assigned, node, range(len(node))))
    return _dataclass(node) if hasattr(cls, "__dataclass_fields__") else None


def _dict(keys: Iterable[Any], children: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children))  # noqa: B905  # The check would double its time.


def _subclass(node: Any) -> Branch:
    if isinstance(node, dict):
        return Branch([*node.values()], partial(_assigned, node, keys := [*node]), keys)
    if isinstance(node, list):
        return Branch([*node], partial(_assigned, node, range(len(node))))
    roles = (each.index_children(node) for each in registry.frameworks())
    return Branch([*node], partial(_tuple, node), indices=next(filter(None, roles), None))


def _tuple(node: Any, children: list[Any]) -> Any:
    try:
        new = tuple.__new__(type(node), children)  # The subclass may take other arguments.
    except TypeError:  # It is a struct sequence, such as the result of torch.max.
        return type(node)(children)
    getattr(new, "__dict__", {}).update(getattr(node, "__dict__", {}))
    return new


def _twin(node: Any) -> Any:
    """A shallow copy whose attributes are its own."""
    import copy

    twin = copy.copy(node)
    if twin is node:
        raise CannotRebuild(node)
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
        twin = _twin(node)
        for key, child in items.items():
            twin[key] = child
        return twin
    except (TypeError, NotImplementedError, CannotRebuild):  # It is immutable.
        return type(node)(items if isinstance(node, Mapping) else children)


def _mapping(node: Any, keys: list[Any], old: list[Any], new: list[Any]) -> Any:
    """A shallow copy of any mapping could share its store, and writing would change the input."""
    import copy

    if isinstance(node, UserDict):
        return _assigned(node, keys, new)
    substitutes = _dict(map(id, [*keys, *old]), [*keys, *new])
    for attempt in (lambda: copy.deepcopy(node, substitutes), lambda: type(node)(_dict(keys, new))):
        with suppress(Exception):
            twin = attempt()  # type: ignore[no-untyped-call]
            if len(twin) == len(keys) and all(map(operator.is_, map(twin.__getitem__, keys), new)):
                return twin
    raise CannotRebuild(node)


def _dataclass(node: Any) -> Branch:
    """Its fields, and any array that it has added. Neither its constructor nor a setter runs."""
    import dataclasses

    state = {x.name: getattr(node, x.name, None) for x in dataclasses.fields(node)}
    state |= {k: x for k, x in getattr(node, "__dict__", {}).items() if registry.owner(type(x))}

    def rebuild(children: list[Any]) -> Any:
        twin = _twin(node)
        for (name, old), new in zip(state.items(), children, strict=True):
            if new is not old:
                object.__setattr__(twin, name, new)
        return twin

    return Branch([*state.values()], rebuild, [*state], attributes=True)
