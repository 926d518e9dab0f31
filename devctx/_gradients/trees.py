"""Dicts, lists and tuples of arrays, rebuilt with their own types."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import ExchangeError

CONTAINERS = (dict, list, tuple)
MAX_DEPTH = 100
Pair = tuple[str, Any, Any]


def map_leaves(function: Callable[[Any], Any], tree: Any, *, once: bool = False) -> Any:
    """The tree with ``function`` applied to its leaves. An unchanged container is not rebuilt.

    With ``once``, an object that occurs several times is visited once, and its result shared.
    """
    return _map(function, tree, set(), {} if once else None)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, tree)
    return found


class Mismatch(Exception):
    """Its arguments are a path, what differs there, and the template's and the tree's."""


def pairs(template: Any, tree: Any, path: str = "") -> Iterator[Pair]:
    """Each leaf of the template, with its path and what the tree has there.

    Dicts are matched by key. Lists and tuples match each other, and None matches any container.
    """
    nested = isinstance(tree, CONTAINERS)
    if not isinstance(template, CONTAINERS):
        if nested:
            raise Mismatch(path, "count", 1, len(tree))
        yield path, template, tree
        return
    keys = list(template) if isinstance(template, dict) else list(range(len(template)))
    if tree is not None:
        if not nested or len(tree) != len(template):
            raise Mismatch(path, "count", len(template), len(tree) if nested else "a single value")
        found = list(tree) if isinstance(tree, dict) else list(range(len(tree)))
        if set(found) != set(keys):
            raise Mismatch(path, "keys", keys, found)
    for key in keys:
        yield from pairs(template[key], None if tree is None else tree[key], f"{path}[{key!r}]")


def _map(
    function: Callable[[Any], Any], node: Any, path: set[int], done: dict[int, Any] | None
) -> Any:
    if done is not None and id(node) in done:
        return done[id(node)][1]
    if not isinstance(node, CONTAINERS):
        result = function(node)
    elif id(node) in path:
        raise ExchangeError(f"the {type(node).__name__} is cyclic: it contains itself.")
    elif len(path) == MAX_DEPTH:
        raise ExchangeError(f"containers are nested more than {MAX_DEPTH} deep.")
    else:
        path.add(id(node))
        old = list(node.values() if isinstance(node, dict) else node)
        new = [_map(function, child, path, done) for child in old]
        path.remove(id(node))
        changed = any(map(operator.is_not, old, new))
        result = _rebuild(node, new) if changed else node
    if done is not None:
        done[id(node)] = (node, result)  # Holding the node keeps its id from being reused.
    return result


def _rebuild(node: Any, children: list[Any]) -> Any:
    cls = type(node)
    if cls is list or cls is tuple:
        return cls(children)
    if isinstance(node, tuple):
        try:
            new = tuple.__new__(cls, children)  # The subclass may take other arguments.
        except TypeError:  # It is a struct sequence, such as the result of torch.max.
            return cls(children)
        getattr(new, "__dict__", {}).update(getattr(node, "__dict__", {}))
        return new
    import copy

    keys = list(node) if isinstance(node, dict) else range(len(node))
    items = dict(zip(keys, children, strict=True))
    try:
        rebuilt = copy.copy(node)  # This keeps a default factory, and attributes.
        if rebuilt is not node:
            if getattr(node, "__dict__", None) is node:  # Its items are its attributes.
                rebuilt.__dict__ = rebuilt
            for key, child in items.items():
                rebuilt[key] = child
            return rebuilt
    except (TypeError, NotImplementedError):  # It is immutable.
        pass
    return cls(items if isinstance(node, dict) else children)
