"""Temporary changes: a step makes one, and returns the function that undoes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

#: Puts back what was there before. If it is interrupted, as by Ctrl-C, it is called once more.
Undo = Callable[[], object]
#: Makes one change, or none if it fails. It returns its `Undo`, or None if there is nothing to do.
Step = Callable[[], Undo | None]


def entered(guard: AbstractContextManager[object]) -> Undo:
    """Enter a context manager now, and return what leaves it, once."""
    guard.__enter__()
    to_leave = [guard]

    def leave() -> None:
        if to_leave:
            to_leave.pop().__exit__(None, None, None)

    return leave


def together(undos: Iterable[Undo | None]) -> Undo:
    """Make the changes that a generator makes, all or none, and return one `Undo` for them."""
    left: list[Undo | None] = []

    def undo() -> None:
        while left:
            if last := left[-1]:
                last()
            left.pop()

    try:
        left.extend(undos)
        return undo
    except BaseException:
        undo()
        raise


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
