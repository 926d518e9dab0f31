"""Raising KeyboardInterrupt at a chosen line of devctx's own code."""

import collections
import linecache
import os
import sys
from typing import NamedTuple

import devctx

_PACKAGE = os.path.dirname(devctx.__file__)
#: A line in a loop is tried only this often, or the hundreds of hooks would take all day.
_REPEATS = 3


class Interrupted(NamedTuple):
    place: str
    #: Python can interrupt any ``__exit__`` before it has done anything, and the block stays open.
    before_exit_began: bool


def source(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def at_line(number, function):
    """Call a function, and interrupt it. Returns None if it ended before that line."""
    seen, hit, counted = collections.Counter(), [], [0]

    def trace(frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(_PACKAGE):
            return None
        first = event == "line" and seen[frame] == 0
        if event == "line":
            seen[frame] += 1
            seen[code, frame.f_lineno] += 1
            counted[0] += seen[code, frame.f_lineno] <= _REPEATS
            if counted[0] == number:
                in_exit = first and code is devctx.Guard.__exit__.__code__
                # A tracer also stops at the end of a `with`, where Python handles no signal.
                at_the_end = seen[code, frame.f_lineno] > 1 and "with guard:" in source(frame)
                place = f"{code.co_filename}:{frame.f_lineno}"
                hit.append(Interrupted(place, in_exit or at_the_end))
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
    except KeyboardInterrupt:
        return hit[0]
    finally:
        sys.settrace(earlier)
    assert not hit, f"the interrupt at {hit[0].place} never reached the caller"
    return None
