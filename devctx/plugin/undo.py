"""Between the two forms that a temporary change takes: a context manager, and an `Undo`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from ._interfaces import Undo


def entered(guard: AbstractContextManager[object]) -> Undo:
    """Enter a context manager now, and return what leaves it."""
    guard.__enter__()
    return partial(guard.__exit__, None, None, None)


@contextmanager
def undoing(undo: Undo | None) -> Iterator[None]:
    """A block at whose end a change that has just been made is undone."""
    try:
        yield
    finally:
        if undo:
            undo()
