"""The blocks that a new asyncio task starts with.

A task that another task makes gets copies of that one's blocks. A server's handler is made by a
callback instead, which has only the `contextvars` context of the task that started the server. So a
task *signs* its context with the time of its latest block, and whatever is made from a copy of that
context gets those blocks that had begun by then and are still open.

They have to be open still, because asyncio can hand one request's context to the next on the same
connection: https://github.com/python/cpython/issues/140947.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from .stack import Frame, Stack, suspended

#: Opens the frames that a task starts with, which end with the task.
_INHERITED = object()


class _Signature(NamedTuple):
    """Who held blocks when a context was copied. It keeps neither of them alive."""

    task: weakref.ref[Any]
    #: The key of the blocks in `suspended`: the task, or a decorated body that runs in it.
    holder: weakref.ref[Any]
    #: The stack's clock at that time.
    time: int


_signatures: ContextVar[tuple[_Signature, ...]] = ContextVar("devctx_signatures", default=())


def sign(task: Any, holder: object, stack: Stack) -> None:
    """Note in the running task's context that this holder has blocks, or is about to open one."""
    stack.clock += 1
    own = _Signature(weakref.ref(task), weakref.ref(holder), stack.clock)
    _signatures.set((*_others(holder), own))


def withdraw(holder: object) -> None:
    """Take a holder's signature out, since the task goes on without its blocks."""
    _signatures.set(_others(holder))


def _others(holder: object) -> tuple[_Signature, ...]:
    """Return the signatures of all other holders, less those whose task has ended."""
    others = []
    for each in _signatures.get():
        task = each.task()
        if task is not None and not task.done() and each.holder() is not holder:
            others.append(each)
    return tuple(others)


def of_running_task(stack: Stack) -> list[Frame]:
    """Return copies of the running task's blocks, on the devices that it has moved to in them."""
    frames = _deciding(stack.frames[stack.first_of_a_task() :])
    return [_as_inherited(frame.innermost_copy()) for frame in frames]


def of_context(loop: Any, but_for: Any = None) -> list[Frame]:
    """Return copies of the open blocks that the current context was copied in."""
    frames: list[Frame] = []
    for each in _signatures.get():
        task, holder = each.task(), each.holder()
        if task and holder and task is not but_for and task.get_loop() is loop:
            frames += [frame for frame in suspended.get(holder, ()) if frame.began <= each.time]
    frames.sort(key=lambda frame: frame.began)
    return [_as_inherited(frame.suspended_copy()) for frame in _deciding(frames)]


def pass_on(inherited: list[Frame], task: Any) -> None:
    """Put inherited blocks beneath a task's own, unless it has been given some already."""
    if inherited:
        own = suspended.get(task, [])
        if not (own and own[0].opener is _INHERITED):
            suspended[task] = inherited + own


def _deciding(frames: Iterable[Frame]) -> list[Frame]:
    """Return these blocks, less those of `stream` and those that a later one overrules."""
    latest: dict[object, Frame] = {}
    for frame in frames:
        request = frame.plan.request
        if request.further is None:
            latest.pop((request.where.kind, request.only), None)
            latest[request.where.kind, request.only] = frame
    return list(latest.values())


def _as_inherited(copy: Frame) -> Frame:
    copy.opener, copy.task, copy.entry = _INHERITED, None, None
    return copy
