"""Suspending a block of a stream or a pool while a library's own guard is open inside it."""

from __future__ import annotations

from collections.abc import Callable

from .settings import Values
from .undo import Step, Undo


class Leaving:
    """A step's undo. If such a guard is open, ``look`` gives the step that brings back both."""

    again: Step | None = None

    def __init__(self, undo: Undo, look: Callable[[], Step | None]) -> None:
        self.undo, self.look = undo, look

    def __call__(self) -> None:
        self.again = self.look()
        self.undo()


def has_a_guard_open(values: Values | None) -> bool:
    """Whether one was open when a block was suspended with these values."""
    return any(type(x) is tuple and getattr(x[1], "again", None) for _, x in values or ())
