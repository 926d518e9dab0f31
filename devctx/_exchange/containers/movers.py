"""Objects that are moved by their own ``to(device)``, such as a graph's batch.

Such a method knows best what is to move, but it may work in place, may return before a copy has
finished, and cannot skip anything. So it is called on a *twin* of the object, and its result is
then compared with the original. Nothing is assumed of what it did to an array, so none is tied.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

from ..._base.errors import ExchangeError, warn_once
from ..._base.framework import Framework
from ..._base.locations import GPU
from ..._base.registry import registry
from ..options import Options
from ..places import on_gpu_of, on_host
from .kinds import PLAIN, branch_of, registered_opener, with_state
from .leftovers import Leftovers
from .twins import Twin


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
        if not (self.frameworks and _takes_a_device(node.to)):
            return None
        for framework in self.frameworks:
            if self.where.kind in framework.kinds and framework._moves_itself(node):
                return self._move(node, framework)
        return None

    def _move(self, node: Any, framework: Framework) -> Any:
        """Call the method on a twin, if the object has this framework's arrays."""
        own = partial(Leftovers, lambda owner: owner is framework)
        if framework not in self.searches:
            self.searches[framework] = own(), Leftovers(lambda owner: owner is not framework)
        quick, others = self.searches[framework]
        if not quick.finds_array([node]):
            return None
        arrays = list(own().arrays([node]))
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
        with on_gpu_of(framework.locate(arrays[0]) if is_to_host else self.where):
            twin = Twin(node)
            undo_moves = framework._watch_memory(arrays)
            try:
                moved = twin.root.to(framework.native(self.where))
            finally:
                has_changed = any([undo_moves(), twin.restore_shared()])
        if has_changed:
            raise ExchangeError(
                f"this {type(node).__name__}'s own to() changes a part of the original, such as a "
                "module, and that has been undone. Call the method yourself if you mean that."
            )
        if moved is None:  # Its method works in place.
            moved = twin.root
        if self.skip:
            _skip_entries(node, moved, self.skip)
            self._skip_attributes(node, moved, quick)
        if is_to_host:  # The method may not have waited for its copies.
            for kind, index in set(map(framework.locate, arrays)):
                if kind == GPU:
                    registry.gpu.synchronize(index)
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


def _takes_a_device(method: Any) -> bool:
    """Whether an object's ``to`` can be called with one argument."""
    try:
        inspect.signature(method).bind("device")
    except TypeError:
        return False
    except ValueError:  # It is compiled, and has no signature.
        pass
    return True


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


def _skip_entries(node: Any, moved: Any, skip: Collection[object]) -> None:
    """Set the result's skipped entries back."""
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
            elif id(new) not in seen:
                seen.add(id(new))
                waiting.append((old, new))
