"""Temporary changes: a step makes one, and returns the function that undoes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

#: Puts back what was there before. If it is interrupted, as by Ctrl-C, it is called once more.
Undo = Callable[[], object]
#: Makes one change, or none if it fails. It returns its `Undo`, or None if there is nothing to do.
Step = Callable[[], Undo | None]


class Resume(NamedTuple):
    """An `Undo` may return one, for state that the block's body set up and still needs.

    Both lists are called, last to first, once the block is entered again after a suspension.
    """

    #: For what outlives the block. If that has ended, these are called at once.
    lasting: list[Undo]
    #: For what ends with the block.
    in_the_block: list[Undo]


def entered(guard: AbstractContextManager[object]) -> Undo:
    """Enter a context manager now, and return what leaves it, once."""
    guard.__enter__()
    to_leave = [guard]

    def leave() -> None:
        if to_leave:
            to_leave.pop().__exit__(None, None, None)

    return leave


class undoing:
    """A block at whose end a change that has just been made is undone."""

    __slots__ = ("undo",)

    def __init__(self, undo: Undo | None) -> None:
        self.undo = undo

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self.undo:
            self.undo()
