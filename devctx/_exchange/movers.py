"""Objects that are moved by their own ``to(device)``, such as a graph's batch."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .._catalog.registry import registry
from .._containers.kinds import branch_of, registered_opener, shallow_copy
from .._containers.leftovers import Leftovers
from .._errors import ExchangeError
from ..plugin import Framework
from .steps import Options, on_gpu_of


def with_state(new: Any, old: Any) -> Any:
    """A ``TensorDict`` loses its lock when it is rebuilt."""
    if getattr(type(old), "lock_", None) and old.is_locked:
        new.lock_()
    return new


class Movers:
    """For objects that a framework's users move by the objects' own ``to``."""

    def __init__(self, options: Options, skip: Collection[object]) -> None:
        self.where, self.skip = options.where, skip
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
        assert self.where is not None
        for framework in self.frameworks:
            if self.where.kind in framework.kinds and framework._moves_itself(node):
                return self._move(node, framework)
        return None

    def _move(self, node: Any, framework: Framework) -> Any:
        """Call the method on a shallow copy, if the object has this framework's arrays."""
        if framework not in self.searches:
            own = Leftovers(lambda owner: owner is framework)
            self.searches[framework] = own, Leftovers(lambda owner: owner is not framework)
        own, others = self.searches[framework]
        if not own.finds_array([node]):
            return None
        # Its method would leave other arrays behind, and cannot skip any.
        if (self.skip or others.finds_array([node])) and branch_of(node):
            return None
        assert self.where is not None
        device = framework.native(self.where)
        with on_gpu_of(self.where):
            twin = _with_own_containers(shallow_copy(node))
            moved = twin.to(device)
        if moved is None:  # Its method works in place.
            moved = twin
        for key in self.skip:
            old = getattr(node, key, None) if isinstance(key, str) else None
            if old is not None and own.finds_array([old]) and not callable(old):
                try:
                    setattr(moved, str(key), old)
                except AttributeError:
                    raise ExchangeError(
                        f"this {type(node).__name__} moves itself, and its {key} cannot be set "
                        "back for skip=. Move the object in a call of its own."
                    ) from None
        return with_state(moved, node)


def _with_own_containers(twin: Any) -> Any:
    """Copy the dicts and lists among a copy's attributes, since its ``to`` may write into them."""
    copies: dict[int, tuple[Any, Any]] = {}
    waiting = [getattr(twin, "__dict__", {})]
    while waiting:
        holder = waiting.pop()
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        for key, child in list(items):
            if type(child) in (dict, list):
                if id(child) not in copies:
                    copies[id(child)] = child, child.copy()
                    waiting.append(copies[id(child)][1])
                holder[key] = copies[id(child)][1]
    return twin
