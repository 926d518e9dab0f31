"""The walks around an object's own ``to``, which go by its attributes as well as by its items."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from operator import setitem
from types import MemberDescriptorType
from typing import Any

from ..._base.capabilities import Branch
from ..._base.registry import registry
from ..leaves import ATOMS
from .kinds import PLAIN, branch_of, shallow_copy, with_state
from .leftovers import CODE, Leftovers
from .walk import Walk

#: All that an object holds, each by the function that would set it and by its key.
Entries = dict[tuple[Callable[[Any, Any, Any], None], Any], Any]


class Twinning(Walk):
    """Makes a twin that has containers of its own, and a copy of each object that holds an array.

    The arrays are shared. So is any other object, whose entries are noted in case they change.
    """

    def __init__(self, search: Leftovers) -> None:
        super().__init__()
        self.search = search
        self.shared: list[tuple[Any, Entries]] = []

    def branch(self, node: Any) -> Branch | None:
        if isinstance(node, tuple):
            return branch_of(node)
        is_holder = isinstance(node, PLAIN) or hasattr(type(node), "to")
        if _is_opaque(node) or not (is_holder or self.search.finds_array([node])):
            return None
        if self.open and hasattr(node, "__del__"):  # A copy would close what the original holds.
            return None
        try:
            # A link back to the object is to find its twin.
            twin = self.done[id(node)] = with_state(shallow_copy(node), node)
        except Exception:
            if not self.open:
                raise
            return None
        entries = _entries(twin)
        return Branch([*entries.values()], partial(_fill, twin, entries))

    def leaf(self, node: Any) -> Any:
        self.shared.append((node, _entries(node)))
        return node

    def combine(self, node: Any, branch: Branch, results: list[Any]) -> Any:
        return branch.rebuild(results)

    def restore_shared(self) -> bool:
        """Undo any change to a shared object, and say if there was one."""
        has_changed = False
        for each, before in self.shared:
            now = _entries(each)
            if [*map(id, now.values())] != [*map(id, before.values())]:
                has_changed = True
                for _, name in now.keys() - before.keys():
                    object.__delattr__(each, name)
                for (put, key), value in before.items():
                    put(each, key, value)
        return has_changed


class SettingBack(Walk):
    """Goes through a moved object, and gives its skipped entries the original's values again."""

    def __init__(self, node: Any, moved: Any, names: Collection[object]) -> None:
        super().__init__()
        self.skipped = names
        #: By the id of each part of the moved object, the part of the original in its place.
        self.originals = {id(moved): node}

    def branch(self, node: Any) -> Branch:
        original = self.originals[id(node)]
        olds, children = _entries(original), []
        for (put, key), new in _entries(node).items():
            if (old := olds.get((put, key), new)) is new:
                continue
            if key in self.skipped and not isinstance(node, (list, tuple, deque)):
                put(node, key, old)
            else:
                self.originals[id(new)] = old
                children.append(new)
        return Branch(children, list)


def _is_opaque(x: object) -> bool:
    return type(x) in ATOMS or isinstance(x, CODE) or registry.owner(type(x)) is not None


def _entries(x: Any) -> Entries:
    """Return an object's variables, slots and items."""
    if _is_opaque(x):
        return {}
    found: Entries = {(_set_variable, k): each for k, each in getattr(x, "__dict__", {}).items()}
    for cls in type(x).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(member) is MemberDescriptorType and hasattr(x, name):
                found[object.__setattr__, name] = member.__get__(x)
    if isinstance(x, (*PLAIN, deque)):
        for key, each in x.items() if isinstance(x, dict) else enumerate(x):
            found[setitem, key] = each
    return found


def _set_variable(x: Any, name: str, value: object) -> None:
    vars(x)[name] = value


def _fill(twin: Any, entries: Entries, values: list[Any]) -> Any:
    for ((put, key), old), new in zip(entries.items(), values, strict=True):
        if new is not old:
            with suppress(TypeError):  # It is immutable.
                put(twin, key, new)
    return twin
