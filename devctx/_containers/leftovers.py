"""Warning of the arrays that a walk leaves behind, in objects that it cannot enter."""

from __future__ import annotations

import gc
import types
from collections.abc import Callable

from .._catalog.registry import registry
from .._errors import warn_once
from ..plugin import Framework
from .kinds import ATOMS, PLAIN
from .leaves import FOREIGN, host_framework, is_host_data, is_sparse, offers_host_data

#: Through these, any object leads to the whole program.
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_CODE += (types.FrameType, types.TracebackType, types.GeneratorType)  # type: ignore[assignment]
#: The search through one object ends after this many others, the nearest first.
_REACH = 10_000


class Leftovers:
    """One walk's. It warns once for each type, and looks at no object twice.

    Each method is given a function for the object's path, and does not keep it. To keep it would
    make a cycle with the walk, and the walk's arrays would then live until the collector ran.
    """

    def __init__(self, only: Framework | None = None) -> None:
        self.only = only
        self.reported: set[type] = set()
        self.seen: dict[int, object] = {}

    def check(self, leaf: object, path: Callable[[], str]) -> None:
        if is_sparse(leaf):
            self.report(leaf, path, "is sparse")
        elif type(leaf) not in self.reported:
            if self.finds_array([leaf], set(), in_column=offers_host_data(leaf)):
                self.report(leaf, path, "holds arrays, and devctx cannot enter it")

    def check_beside(self, node: object, children: list[object], path: Callable[[], str]) -> None:
        """A container can have attributes besides its children."""
        roots = [*getattr(node, "__dict__", {}).values()] or [node][isinstance(node, PLAIN) :]
        if roots and type(node) not in self.reported:
            if self.finds_array(roots, set(map(id, children))):
                self.report(node, path, "holds arrays besides its items")

    def report(self, node: object, path: Callable[[], str], what: str) -> None:
        if type(node) not in self.reported:
            self.reported.add(type(node))
            warn_once(
                f"the {type(node).__name__} at {path() or 'the top'} {what}, so its arrays "
                "are left as they are. Take them out, or use devctx.register_container."
            )

    def finds_array(self, level: list[object], skip: set[int], in_column: bool = False) -> bool:
        """The arrays that a column of labels keeps its own data in do not count."""
        seen: dict[int, object] = {}
        while level and len(seen) < _REACH:
            holders = []
            for each in level:
                cls, key = type(each), id(each)
                if cls in ATOMS or key in skip or key in seen or key in self.seen:
                    continue
                seen[key] = each
                if owner := registry.owner(cls):
                    if self.only in (None, owner) and not (in_column and owner is host_framework()):
                        return True
                elif not (self.only or in_column) and FOREIGN.owns(cls):
                    return True
                elif not (issubclass(cls, _CODE) or (is_host_data(cls) and len(seen) > 1)):
                    holders.append(each)
            level = gc.get_referents(*holders)
        self.seen |= {} if in_column else seen
        return False
