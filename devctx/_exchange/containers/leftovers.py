"""Finding, and warning of, the arrays in objects that a walk cannot enter."""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ..._base.errors import warn_once
from ..._base.framework import Framework
from ..._base.registry import registry
from ..leaves import has_host_protocol, is_scalar
from .kinds import PLAIN

#: Through these, any object leads to the whole program.
CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
CODE += (types.FrameType, types.TracebackType, types.GeneratorType)  # type: ignore[assignment]


class Leftovers:
    """One walk's. It warns once for each type, and searches no object twice in vain.

    Each method is given a function for the object's path, and does not keep it. To keep it would
    make a cycle with the walk, and the walk's arrays would then live until the collector ran.

    Args:
        counts: Whether a framework's arrays count. It gets None for any other DLPack producer.
        reach: The search through one object ends after this many others, the nearest first.
    """

    def __init__(
        self, counts: Callable[[Framework | None], bool] = lambda _: True, reach: float = 10_000
    ) -> None:
        self.counts, self.reach = counts, reach
        self.reported: set[type] = set()
        self.searched: dict[int, object] = {}

    def check(self, leaf: object, path: Callable[[], str]) -> None:
        """Warn if an object that cannot be entered holds arrays."""
        self._warn(leaf, [leaf], (), path, "holds arrays, and devctx cannot enter it")

    def check_beside(self, node: object, children: list[object], path: Callable[[], str]) -> None:
        """A container can have attributes besides its children."""
        try:  # A wrapper with slots may pass the look-up on to its array.
            roots = [*object.__getattribute__(node, "__dict__").values()]
        except AttributeError:
            roots = [] if isinstance(node, PLAIN) else [node]
        self._warn(node, roots, set(map(id, children)), path, "holds arrays besides its items")

    def _warn(
        self,
        node: object,
        roots: list[object],
        apart_from: Collection[int],
        path: Callable[[], str],
        what: str,
    ) -> None:
        if type(node) not in self.reported and self.finds_array(roots, apart_from):
            self.reported.add(type(node))
            warn_once(
                f"the {type(node).__name__} at {path() or 'the top'} {what}, so its arrays "
                "are left as they are. Take them out, or use devctx.register_container."
            )

    def finds_array(self, level: list[object], apart_from: Collection[int] = ()) -> bool:
        return next(self.arrays(level, apart_from), None) is not None

    def arrays(self, level: list[object], apart_from: Collection[int] = ()) -> Iterator[Any]:
        """Yield the arrays that count, among all that the garbage collector can reach from these.

        It knows nothing of containers, and so sees into any object.
        """
        seen: dict[int, object] = {}
        is_in_vain = True
        while level and len(seen) < self.reach:
            holders = []
            for each in level:
                cls, key = type(each), id(each)
                if is_scalar(cls) or key in apart_from or key in seen or key in self.searched:
                    continue
                seen[key] = each
                if (owner := registry.owner(cls)) or hasattr(cls, "__dlpack__"):
                    if self.counts(owner) and not (owner and owner._is_label(each)):
                        is_in_vain = False
                        yield each
                # The arrays that a column keeps its own data in do not count.
                elif not (issubclass(cls, CODE) or (has_host_protocol(cls) and len(seen) > 1)):
                    holders.append(each)
            level = gc.get_referents(*holders)
        if is_in_vain:
            self.searched |= seen
