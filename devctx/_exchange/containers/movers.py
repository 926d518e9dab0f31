"""Objects that are moved by their own ``to(device)``, such as a graph's batch.

Such a method knows best what is to move, but it may work in place, may return before a copy has
finished, and cannot skip anything. So it is called on a *twin* of the object, and its result is
then compared with the original. Nothing is assumed of what it did to an array, so none is tied.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from ..._base.errors import ExchangeError, warn_once
from ..._base.framework import Framework
from ..._base.registry import registry
from ..steps import Options, on_gpu_of, on_host
from .kinds import PLAIN, branch_of, registered_opener, shallow_copy
from .leftovers import Leftovers


def with_state(new: Any, old: Any) -> Any:
    """A ``TensorDict`` loses its lock when it is rebuilt."""
    if getattr(type(old), "lock_", None) and old.is_locked:
        new.lock_()
    return new


class Movers:
    """For objects that a framework's users move by the objects' own ``to``."""

    def __init__(self, options: Options, skip: Collection[object]) -> None:
        assert options.where is not None
        self.where, self.skip = options.where, skip
        self.has_target = options.target is not None
        #: Such a method takes a device and nothing else.
        is_a_move = not (options.casts or options.detach) and options.copy is None
        if options.target:
            frameworks = [options.target]
        else:
            frameworks = registry.frameworks()
        self.frameworks = frameworks if is_a_move else []
        self.searches: dict[Framework, tuple[Leftovers, Leftovers]] = {}

    def move(self, node: Any) -> Any:
        """The moved object, or None if no framework's users would move it by its own method."""
        if registry.owner(type(node)) or registered_opener(type(node)):
            return None
        for framework in self.frameworks:
            if self.where.kind in framework.kinds and framework._moves_itself(node):
                return self._move(node, framework)
        return None

    def _move(self, node: Any, framework: Framework) -> Any:
        """Call the method on a twin, if the object has this framework's arrays."""
        if framework not in self.searches:
            own = Leftovers(lambda owner: owner is framework)
            self.searches[framework] = own, Leftovers(lambda owner: owner is not framework)
        own, others = self.searches[framework]
        first = next(own.arrays([node]), None)
        if first is None:
            return None
        has_others = others.finds_array([node])
        if (self.skip or has_others) and branch_of(node):  # The walk can do better.
            return None
        if has_others and (self.has_target or not on_host(self.where)):
            warn_once(
                f"this {type(node).__name__} moves itself, and that leaves behind any of its "
                f"arrays that are not {framework.name}'s. Convert those first."
            )
        # A TensorDict waits for the current GPU after a download, and would give that a context.
        is_to_host = on_host(self.where)
        with on_gpu_of(framework.locate(first) if is_to_host else self.where):
            twin = _twin(node, framework)
            moved = twin.to(framework.native(self.where))
        if moved is None:  # Its method works in place.
            moved = twin
        if self.skip or is_to_host:
            replaced = _compare(node, moved, self.skip)
            self._skip_attributes(node, moved, own)
            if is_to_host:
                _wait_for(framework, [first, *replaced])
        return with_state(moved, node)

    def _skip_attributes(self, node: Any, moved: Any, own: Leftovers) -> None:
        """Set back the skipped attributes that are slots or properties, and so no entries."""
        for key in self.skip:
            if not isinstance(key, str):
                continue
            old = getattr(node, key, None)
            if old is getattr(moved, key, None) or callable(old) or not own.finds_array([old]):
                continue
            try:
                setattr(moved, key, old)
            except AttributeError:
                raise ExchangeError(
                    f"this {type(node).__name__} moves itself, and its {key} cannot be set "
                    "back for skip=. Move the object in a call of its own."
                ) from None


def _wait_for(framework: Framework, sources: list[Any]) -> None:
    """Let the copies of the arrays among these finish, in case the method did not wait for them."""
    arrays = [each for each in sources if registry.owner(type(each)) is framework]
    for kind, index in set(map(framework.locate, arrays)):
        if kind == registry.gpu.kind:
            registry.gpu.synchronize(index)


def _entries(holder: Any) -> Any:
    """Return the dict, list or tuple in which an object keeps what it holds, or None."""
    if isinstance(holder, PLAIN):
        return holder
    if registry.owner(type(holder)) or isinstance(holder, type):
        return None
    return getattr(holder, "__dict__", None)


def _items(entries: Any) -> list[tuple[Any, Any]]:
    if isinstance(entries, dict):
        return list(entries.items())
    return list(enumerate(entries or ()))


def _twin(node: Any, framework: Framework) -> Any:
    """Return a shallow copy that has its own dicts, lists and objects that move themselves."""
    root = shallow_copy(node)
    #: By the id of each object that has been copied, that object and its copy.
    twins = {id(node): (node, root)}
    waiting = [root]
    while waiting:
        holder = waiting.pop()
        # A subclass of dict has both items and attributes.
        for entries in (holder, getattr(holder, "__dict__", None)):
            if isinstance(entries, (dict, list)):
                for key, child in _items(entries):
                    with suppress(Exception):  # What cannot be copied or replaced is shared.
                        if (own := _copy_of(child, framework, twins, waiting)) is not child:
                            entries[key] = own
    return root


def _copy_of(child: Any, framework: Framework, twins: dict[int, Any], waiting: list[Any]) -> Any:
    """Return what takes a child's place in a twin. A new copy is added to ``waiting``."""
    if id(child) in twins:
        return twins[id(child)][1]
    if type(child) is tuple:
        items = tuple([_copy_of(each, framework, twins, waiting) for each in child])
        twins[id(child)] = child, items
        return items
    can_change = isinstance(child, (dict, list)) or (
        _entries(child) and framework._moves_itself(child)
    )
    if not can_change or hasattr(child, "__del__"):  # A copy would close what the original holds.
        return child
    twins[id(child)] = child, with_state(shallow_copy(child), child)
    waiting.append(twins[id(child)][1])
    return waiting[-1]


def _compare(node: Any, moved: Any, skip: Collection[object]) -> list[Any]:
    """Set the result's skipped entries back, and return all else that it has replaced."""
    replaced = []
    waiting, seen = [(node, moved)], {id(moved)}
    while waiting:
        olds, news = map(_entries, waiting.pop())
        found = dict(_items(news))
        for key, old in _items(olds):
            new = found.get(key, old)
            if new is old:
                continue
            if key in skip and isinstance(news, dict):
                news[key] = old
                continue
            replaced.append(old)
            if id(new) not in seen:
                seen.add(id(new))
                waiting.append((old, new))
    return replaced
