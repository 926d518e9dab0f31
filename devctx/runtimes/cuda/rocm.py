"""AMD's GPUs, reached through a library's ROCm build. Nothing is deferred, and nothing shared."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...plugin import Buffer, Framework, Stream, Undo
from .interface import Hip


class Rocm:
    def __init__(self, hip: Hip) -> None:
        self.hip = hip
        self.count, self.current, self.synchronize = hip.count, hip.get, hip.synchronize
        self._selected: set[int] = set()

    def select(self, index: int) -> Undo:
        undo = partial(self.hip.set, self.hip.get())
        self.hip.set(index)
        self._selected.add(index)
        return undo

    visit = select

    def has_context(self, index: int) -> bool:
        """HIP does not say, so this is whether the GPU has been current."""
        return index in self._selected or (self.hip.started() and index == self.hip.get())

    def in_use(self) -> list[int]:
        return list(filter(self.has_context, range(self.count())))

    def lend(self, source: Framework, array: Any, consumer: Stream) -> Buffer:
        return source.export(array, consumer)

    def capturing(self, index: int) -> dict[str, Stream]:
        return {}

    def calm_test(self, index: int) -> Callable[[], bool]:
        return lambda: False

    def catch_up(self) -> None:
        """Every switch has been carried out already."""

    def why_missing(self, visible: int) -> str | None:
        return None if visible else "ROCm found no GPU"

    def problems(self, visible: int) -> list[str]:
        return []
