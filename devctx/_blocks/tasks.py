"""Blocks that belong to their asyncio task.

The frameworks keep their device for each thread. So each callback of a loop, such as a step of a
task, is run by `_run`, inside the blocks that its `contextvars` context has.

The step that opens the process's first such block began too early for that, and an eager task's
first step is no callback at all. Their blocks are suspended before another task goes on.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache, partial
from types import AsyncGeneratorType, CodeType, FrameType
from typing import Any

from .._base.hooks import Hook, Hooks, lasting
from .._base.settings import Values
from .opener import CONTEXTLIB
from .stack import Block, Stack, held, in_context, local
from .suspension import resume, suspend

Function = Callable[..., Any]

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_monitoring: Any = getattr(sys, "monitoring", None)


def follow(loop: Any, stack: Stack, block: Block | None) -> Any:
    """Return the owner of a block that the running callback opens."""
    task = asyncio.current_task(loop)
    holder = _holder_of(block) if task and block else None
    if task is None or task is not getattr(stack.callback, "__self__", None):
        _wrap(loop.__class__)
        _suspend_idle(stack, running=task)
        if task is None:
            return stack.blocks[-1].owner if stack.blocks else None
        is_heard = _monitor(getattr(task.get_coro(), "cr_frame", holder))
        if not (is_heard or isinstance(loop, asyncio.BaseEventLoop)):
            _hear_of_queued_steps(loop)
    if holder and holder.f_code.co_flags & _GENERATORS and not _monitor(holder):
        if holder.f_code.co_flags & inspect.CO_ASYNC_GENERATOR:
            _wrap_steps()
    return weakref.ref(task)


def _holder_of(block: Block) -> FrameType | None:
    """Return a new block's frame, or that of a generator whose context manager opens it."""
    frame: Any = block.entry or sys._getframe(5)  # That has the `with` statement.
    while (
        frame.f_code.co_name in ("__enter__", "__aenter__")
        or frame.f_globals is CONTEXTLIB
        or (
            frame.f_code.co_flags & _GENERATORS
            and getattr(frame.f_back, "f_globals", 0) is CONTEXTLIB
        )
    ):
        if not (frame := frame.f_back):  # A greenlet begins here.
            return block.entry
    if frame is block.entry or not frame.f_code.co_flags & _GENERATORS:
        return block.entry
    block.hold(frame)
    return frame  # type: ignore[no-any-return]


@cache
def _wrap(loop_type: Any) -> None:
    """Have `_run` run this sort of loop's callbacks. On uvloop, that leaves out queued ones."""
    if issubclass(loop_type, asyncio.BaseEventLoop):
        loop_type = asyncio.BaseEventLoop
        lasting.add([Hook(asyncio.Handle, "_run", _for_a_handle)])
    else:
        soon = Hook(loop_type, "call_soon call_soon_threadsafe", _for_scheduling)
        lasting.add([soon, Hook(loop_type, "call_later", _for_a_timer)])
    lasting.add([Hook(loop_type, "create_task", _for_a_new_task)])


_between_steps = Hooks()
#: The loops that may have steps in their queue from before `_wrap`, by their ids.
_with_queued_steps: list[int] = []


def _hear_of_queued_steps(loop: Any) -> None:
    """Before Python 3.12, the one sign of such a step is that asyncio hashes the loop around it."""

    def suspend_first(original: Function) -> Function:
        def hook(loop: Any) -> Any:
            if local.stack.callback is None:
                _suspend_idle(local.stack)
            return original(loop)

        return hook

    def stop() -> None:
        _with_queued_steps.remove(id(loop))
        _between_steps.reduce(lambda: len(_with_queued_steps))

    _with_queued_steps.append(id(loop))
    _between_steps.add([Hook(type(loop), "__hash__", suspend_first)])
    _between_steps.install()
    loop.call_soon(stop)


def _for_a_handle(original: Function) -> Function:
    return lambda handle: _run(handle._context, handle._callback, original, (handle,))


def _for_a_new_task(original: Function) -> Function:
    """A task starts with the values that its maker's blocks have now, whatever they have later."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        stack, token = local.stack, None
        if stack.blocks and stack.blocks[-1].owner:
            resume(stack, blocks := suspend(stack, _depth_of_the_thread(stack.blocks)))
            token = in_context.set(tuple([_copy(x, None, x.own) for x in blocks]))
        try:
            return original(*args, **kwargs)
        finally:
            if token:
                in_context.reset(token)
            if stack.blocks:  # An eager task may have ended inside a generator's block.
                _suspend_idle(stack, running=_current_task())

    return hook


def _for_scheduling(original: Function) -> Function:
    def hook(loop: Any, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if context is None:
            context = copy_context()
        return original(loop, _run, context, callback, context.run, (callback, *args))

    return hook


def _for_a_timer(original: Function) -> Function:
    schedule = _for_scheduling(lambda timer, *args: original(*timer, *args))
    return lambda loop, delay, *args, **kwargs: schedule((loop, delay), *args, **kwargs)


def _run(context: Context, callback: object, function: Function, args: Any) -> None:
    """Call a function that runs a loop's callback, inside the blocks of that one's context."""
    stack = local.stack
    outer, stack.callback, blocks = stack.callback, callback, stack.blocks
    set_aside = None
    try:
        if blocks and blocks[-1].owner:
            _suspend_idle(stack)
            # What is left is of a task that runs a nested loop, as with nest_asyncio.
            set_aside = suspend(stack, _depth_of_the_thread(blocks))
        if in_context in context:
            _resume(context, callback, stack)
        function(*args)
    finally:
        stack.callback = outer
        if blocks and blocks[-1].owner:
            suspend(stack, _depth_of_the_thread(blocks))  # The context keeps them.
        if set_aside:
            resume(stack, set_aside)


def _depth_of_the_thread(blocks: list[Block]) -> int:
    """Return how many of the outermost blocks are the thread's own."""
    depth = len(blocks)
    while depth and blocks[depth - 1].owner:
        depth -= 1
    return depth


def _resume(context: Context, callback: Any, stack: Stack) -> None:
    """Bring a context's blocks into force. If that fails, the task is cancelled."""
    task: Any = getattr(callback, "__self__", None)
    is_a_task = hasattr(type(task), "get_coro")
    owner = weakref.ref(task if is_a_task else stack)
    blocks = context.get(in_context) or ()
    if blocks and not (is_a_task and blocks[0].owner is owner):
        blocks = _inherit(blocks, owner)
        if is_a_task:
            context.run(in_context.set, blocks)
    try:
        resume(stack, blocks)
    except Exception as error:  # The task must neither go on without its device, nor hang.
        if not is_a_task:
            raise
        message = f"devctx cannot enter the task's blocks again: {error}"
        task.get_loop().call_exception_handler({"message": message, "exception": error})
        task.cancel(message)


def _inherit(blocks: tuple[Block, ...], owner: Any) -> tuple[Block, ...]:
    """Copy the blocks that are another task's, and leave out those that a later one overrules."""
    latest: dict[object, Block] = {}
    for block in blocks:
        key: object = block
        if block.owner is not owner:
            where, _, only, further = block.plan.request
            # What a task has changed in its block since is no business of a callback's.
            own = None if block.owner else block.own
            key, block = (where.kind, only, further), _copy(block, owner, own)
            latest.pop(key, None)
        latest[key] = block
    return tuple(latest.values())


def _copy(block: Block, owner: Any, own: Values | None) -> Block:
    twin = Block(block.opener, block.plan)
    twin.origin, twin.owner, twin.own = block.origin or block, owner, own
    return twin


def _suspend_idle(stack: Stack, running: object = None, yielding: object = None) -> None:
    """Suspend the blocks of each task that is not running, or is just yielding."""
    while stack.blocks and (block := stack.blocks[-1]).owner:
        task = block.owner()
        if task is stack or (task is not yielding and _is_running(task, running, block)):
            return
        suspend(stack, len(stack.blocks) - 1)


def _is_running(task: Any, current: object, block: Block) -> bool:
    """An eager task, or a nested loop, runs inside the step of another task."""
    if not hasattr(task, "get_coro") or task.done():
        return False
    # The step of an async generator does not say, but the generator's frame does.
    entry = (block.origin or block).entry
    is_in_a_frame = entry and entry.f_back
    return task is current or bool(getattr(task.get_coro(), "cr_running", is_in_a_frame))


def _current_task() -> Any:
    return asyncio._get_running_loop() and asyncio.current_task()


def _adopt(generator: FrameType) -> None:
    """Give the running task or callback those blocks of a generator that it does not have.

    Each step may be another task's, as under ``wait_for`` before Python 3.12.
    """
    if generator in held and (task := _current_task() or (local.stack.callback and local.stack)):
        stack, owner = local.stack, weakref.ref(task)
        present, blocks = [block.origin or block for block in stack.blocks], held[generator]
        for n, block in enumerate(blocks):
            if (block.origin or block) not in present:
                blocks[n] = _copy(block, owner, block.own)  # The next task goes on from this one.
                resume(stack, [blocks[n]])
                stack.publish()


@cache
def _wrap_steps() -> None:
    """Without `sys.monitoring`, this is the way to hear that an async generator goes on.

    For a plain one, a wrapper would slow most loops. A profile function lets Ctrl-C into a block's
    exit, and can lose writes to closures: https://github.com/python/cpython/issues/74929
    """
    lasting.add([Hook(AsyncGeneratorType, "__anext__ asend athrow aclose", _for_a_step)])


def _for_a_step(original: Function) -> Function:
    async def in_its_blocks(generator: Any, *args: Any) -> Any:
        _adopt(generator.ag_frame)
        return await original(generator, *args)

    def hook(generator: Any, *args: Any) -> Any:
        return (in_its_blocks if generator.ag_frame in held else original)(generator, *args)

    return hook


def _monitor(frame: FrameType | None) -> bool:
    """Ask to hear when a frame's code yields or resumes, and return whether that can be had."""
    if not frame or (tool := _monitoring_tool()) is None:
        return False
    events = _monitoring.events
    _monitoring.set_local_events(tool, frame.f_code, events.PY_YIELD | events.PY_RESUME)
    return True


@cache
def _monitoring_tool() -> int | None:
    if not _monitoring:
        return None

    def on_yield(*_: object) -> None:
        stack, frame = local.stack, sys._getframe(1)
        task = stack.blocks and _current_task()
        if task and task is not getattr(stack.callback, "__self__", None):
            if getattr(task.get_coro(), "cr_frame", frame) is frame:
                _suspend_idle(stack, yielding=task)

    def on_resume(code: CodeType, *_: object) -> None:
        if code.co_flags & _GENERATORS:
            _adopt(sys._getframe(1))

    for tool in (3, 4):  # The others are meant for debuggers, coverage, profilers and optimisers.
        with suppress(ValueError):  # It is taken, perhaps by another thread that is here too.
            _monitoring.use_tool_id(tool, __name__)
        if _monitoring.get_tool(tool) == __name__:
            register, events = partial(_monitoring.register_callback, tool), _monitoring.events
            register(events.PY_YIELD, on_yield)
            register(events.PY_RESUME, on_resume)
            register(events.PY_THROW, on_resume)
            _monitoring.set_events(tool, events.PY_THROW)  # It cannot be local.
            return tool
    return None
