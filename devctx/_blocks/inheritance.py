"""The blocks that a new asyncio task starts with.

A task that another task makes gets copies of that one's blocks. A server's handler is made by a
callback instead, which has only the `contextvars` context in which the server began to listen. So
while a server is being started, a context variable holds the blocks for its handlers.

The variable is not set for every block, because asyncio can hand one request's context to the next
on the same connection: https://github.com/python/cpython/issues/140947.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from .stack import Frame, Stack, local, suspended

#: Opens the frames that a task starts with, which end with the task.
_INHERITED = object()
_of_server: ContextVar[Sequence[Frame]] = ContextVar("devctx_server_blocks", default=())
#: The tasks that have been given all that they inherit, or that began too early to get anything.
settled: weakref.WeakSet[Any] = weakref.WeakSet()


def of_running_task(stack: Stack) -> list[Frame]:
    """Return copies of the running task's blocks, on the devices that it has moved to in them.

    Those of `stream` are left out, and so are those that a later one overrules.
    """
    latest: dict[object, Frame] = {}
    is_the_tasks = False
    for frame in stack.frames:
        is_the_tasks = is_the_tasks or frame.task is not None or frame.opener is _INHERITED
        request = frame.plan.request
        if is_the_tasks and request.further is None:
            latest.pop((request.where.kind, request.only), None)
            latest[request.where.kind, request.only] = frame
    copies = [frame.innermost_copy() for frame in latest.values()]
    for copy in copies:
        copy.opener, copy.task, copy.entry = _INHERITED, None, None
    return copies


def of_server() -> list[Frame]:
    """Return copies of the blocks of the server that the current context comes from, if any."""
    copies = []
    for frame in _of_server.get():
        copies.append(frame.suspended_copy())
        copies[-1] += frame  # It may resume on another GPU than it names.
    return copies


async def start_server(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a loop's method that starts a server."""
    token = _of_server.set(of_running_task(local.stack))
    try:
        return await original(*args, **kwargs)
    finally:
        _of_server.reset(token)


def pass_on(inherited: list[Frame], task: Any) -> None:
    """Put inherited blocks beneath a task's own, unless it has been given its share already."""
    if task not in settled:
        settled.add(task)
        if inherited:
            suspended[task] = inherited + suspended.get(task, [])
