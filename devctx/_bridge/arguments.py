"""Telling from a bridge's arguments who is calling, and which of them are that caller's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._base.framework import Framework
from .._base.registry import registry
from .._exchange.containers.kinds import PLAIN
from .._exchange.containers.leftovers import Leftovers
from .._exchange.containers.walk import Walk
from .._exchange.foreign import FOREIGN, source_of
from .._exchange.leaves import ATOMS
from .autodiffs import autodiff_of
from .interface import Slot
from .template import Flattening, slots

#: The caller, its arrays, other frameworks' arrays, and the templates of ``args`` and ``kwargs``.
Parts = tuple[Framework | None, list[Any], list[Any], list[Any], dict[str, Any]]
_owners = registry.owners


def take_apart(callee: Framework, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Parts:
    """Most calls have only one framework's arrays and plain values, and need no walk."""
    caller, templates = None, []
    arrays: list[Any] = []
    for x in (*args, *kwargs.values()):
        if type(x) in ATOMS:
            templates.append(x)
        elif (owner := _owners.get(type(x))) and caller in (None, owner):
            caller = owner
            templates.append(Slot(len(arrays)))
            arrays.append(x)
        else:
            return _walk(callee, args, kwargs)
    if not kwargs:
        return caller, arrays, [], templates, kwargs
    keywords = dict(zip(kwargs, templates[len(args) :], strict=True))
    return caller, arrays, [], templates[: len(args)], keywords


def _walk(
    callee: Framework, args: tuple[Any, ...], kwargs: dict[str, Any], whole: Sequence[object] = ()
) -> Parts:
    """The containers in ``whole`` are passed as they are."""
    found: list[tuple[Slot, Any, Framework]] = []
    opaque: list[tuple[str, Any]] = []

    def take(leaf: Any, walk: Walk) -> Any:
        if type(leaf) in ATOMS:
            return leaf
        if source := source_of(leaf):
            found.append((Slot(0), leaf, source))
            return found[-1][0]
        opaque.append((name + walk.path(), leaf))
        return leaf

    flattening, templates = Flattening(take), []
    flattening.done |= {id(node): node for node in whole}
    named = [*((f"argument {n}", x) for n, x in enumerate(args)), *kwargs.items()]
    for name, x in named:  # noqa: B007
        templates.append(flattening.template(x))
    sources = {slot: source for slot, _, source in found}
    if not whole and set(sources.values()) - {callee}:
        # An object with only the callee's arrays is its own, and it may want to change that.
        own = [
            node
            for node, template in flattening.trees.values()
            if not isinstance(node, PLAIN) and all(sources[x] is callee for x in slots(template))
        ]
        if own:
            return _walk(callee, args, kwargs, own)
    owners = dict.fromkeys([source for _, _, source in found if source is not FOREIGN])
    # A framework with autodiff comes first as the caller, and then any but the callee.
    caller = max(owners, key=lambda x: (autodiff_of(x) is not None, x is not callee), default=None)
    if caller and caller is not callee and autodiff_of(caller):
        # No gradient can reach the caller's arrays in an argument that cannot be entered.
        leftovers = Leftovers(lambda owner: owner is caller)
        for path, leaf in opaque:
            leftovers.check(leaf, partial(str, path))
    arrays: list[Any] = []
    constants: list[Any] = []
    for slot, x, source in found:
        if source is caller:
            slot.position = len(arrays)
            arrays.append(x)
        else:  # Constants are numbered from the end of the inputs.
            constants.append(x)
            slot.position = -len(constants)
    keywords = dict(zip(kwargs, templates[len(args) :], strict=True))
    return caller, arrays, constants[::-1], templates[: len(args)], keywords
