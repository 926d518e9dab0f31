"""What a block changes in its thread, as settings that can be read and written."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .undo import Step, Undo

if TYPE_CHECKING:
    import threading

    ThreadLocal = threading.local
else:
    # The frameworks keep their state for each real thread, and gevent replaces `threading.local`.
    (ThreadLocal,) = [x for x in object.__subclasses__() if repr(x) == "<class '_thread._local'>"]


class Setting:
    """One thing that a thread has. Writing the same value twice is the same as writing it once."""

    def __init__(self, get: Callable[[], Any], set: Callable[[Any], object]) -> None:
        self.get, self.set = get, set


#: A value for each of some settings, in the order in which they are to be written.
State = dict[Setting, Any]
Values = list[tuple[Setting, Any]]


class Entry(NamedTuple):
    """What a library adds to the entry of a GPU block."""

    #: A quicker way to save and write the first two values. It may decline, and change nothing.
    directly: Callable[[Values], bool] | None = None
    #: Whether torch is on a side stream, which CuPy then has to follow.
    is_on_a_side_stream: Callable[[], object] = bool


#: A step that has been taken, its undo, and the one that was taken before it.
_Taken = tuple[Step, Undo, Any]


class _Steps(ThreadLocal):
    """The steps that one library has taken in this thread."""

    last: _Taken | None = None


@cache
def stepwise(name: str) -> Setting:
    """Return the setting of a library that has only steps, as a plug-in has.

    Writing a step takes it. Writing a value that was read undoes each step since, or takes that
    value's own step again if it has been undone. A `Leaving` may have another in its place.
    """
    steps = _Steps()

    def put(wanted: Any) -> None:
        last = found = steps.last
        if wanted is last:
            return None
        step = wanted
        if not callable(wanted):
            while found is not wanted and found:
                found = found[2]
            if found is wanted:
                return go_back(wanted)
            step, wanted = getattr(wanted[1], "again", None) or wanted[0], wanted[0]
        if undo := step():
            steps.last = wanted, undo, last

    def go_back(wanted: _Taken | None) -> None:
        while (last := steps.last) and last is not wanted:
            _, undo, steps.last = last
            try:
                undo()
            except KeyboardInterrupt:  # An undo that fails is given up, but this one is repeated.
                steps.last = last
                raise

    return Setting(partial(getattr, steps, "last"), put)
