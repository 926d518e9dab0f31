"""A copy of an object for its own ``to`` to work on, since that may change things in place."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from ..._base.registry import registry
from ..leaves import ATOMS
from .kinds import PLAIN, rebuild_tuple, shallow_copy, with_state
from .leftovers import CODE, Leftovers


class Twin:
    """Its ``root`` has containers of its own, and a copy of each object that holds an array.

    The arrays are shared. So is any other object, whose attributes are noted in case they change.
    """

    def __init__(self, node: Any) -> None:
        self.root = shallow_copy(node)
        self._search = Leftovers()
        #: By the id of each object that has been met, that object and what takes its place.
        self._met = {id(node): (node, self.root)}
        self._shared: list[tuple[Any, dict[str, Any]]] = []
        self._waiting = [self.root]
        while self._waiting:
            self._fill(self._waiting.pop())

    def restore_shared(self) -> bool:
        """Undo any change to the attributes of a shared object, and say if there was one."""
        has_changed = False
        for each, before in self._shared:
            now = _attributes(each)
            if [*map(id, now.values())] != [*map(id, before.values())]:
                has_changed = True
                for name in now.keys() - before.keys():
                    object.__delattr__(each, name)
                for name, value in before.items():
                    _set(each, name, value)
        return has_changed

    def _fill(self, copy: Any) -> None:
        """Replace the children of a shallow copy. A subclass of dict has attributes too."""
        for name, child in _attributes(copy).items():
            _set(copy, name, self._replacement(child))
        if isinstance(copy, (dict, list, deque)):
            for key, child in list(copy.items() if isinstance(copy, dict) else enumerate(copy)):
                if (own := self._replacement(child)) is not child:
                    with suppress(TypeError):  # It is immutable.
                        copy[key] = own

    def _replacement(self, child: Any) -> Any:
        if type(child) in ATOMS or isinstance(child, CODE) or registry.owner(type(child)):
            return child
        if id(child) not in self._met:
            self._met[id(child)] = child, self._copy_or_share(child)
        return self._met[id(child)][1]

    def _copy_or_share(self, child: Any) -> Any:
        if isinstance(child, tuple):
            return rebuild_tuple(child, [*map(self._replacement, child)])
        is_holder = isinstance(child, PLAIN) or hasattr(type(child), "to")
        # A copy with a finaliser would close what the original holds.
        if not hasattr(child, "__del__") and (is_holder or self._search.finds_array([child])):
            with suppress(Exception):
                self._waiting.append(with_state(shallow_copy(child), child))
                return self._waiting[-1]
        self._shared.append((child, _attributes(child)))
        return child


def _attributes(x: Any) -> dict[str, Any]:
    """Return what an object has in its ``__dict__`` and in its slots."""
    found = dict(getattr(x, "__dict__", ()))
    for cls in type(x).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(member) is MemberDescriptorType and hasattr(x, name):
                found[name] = member.__get__(x)
    return found


def _set(x: Any, name: str, value: object) -> None:
    """Set an attribute past any setter."""
    if name in getattr(x, "__dict__", ()):
        vars(x)[name] = value
    else:
        object.__setattr__(x, name, value)
