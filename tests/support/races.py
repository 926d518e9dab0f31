"""Making a race come out one way, by holding a thread at a chosen call."""

import sys


def once_at(function, event, action):
    """Run the action in this thread at the function's next "call" or "return"."""

    def trace(frame, found, _):
        if frame.f_code is not function.__code__:
            return None
        if found == event:
            sys.settrace(None)
            action()
        return trace

    sys.settrace(trace)
