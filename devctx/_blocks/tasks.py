"""Blocks that belong to their asyncio task.

The frameworks keep their device for each thread. So a task's blocks are suspended whenever the task
is, and entered again when it goes on. From the first block in one of its tasks, some of a loop's
methods are wrapped: ``call_soon``, through which each step of a task comes, and those that make a
task or a server, which pass the running task's devices on.

The step that opens that first block was scheduled too early to be wrapped, and an eager task's
first step is not scheduled at all. `_catch_next_suspension` sees to those.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

from .._base.errors import DevctxError
from . import generators, inheritance
from .stack import Frame, Stack, eager, local, suspended


@eager
def running() -> Any:
    """The task that a block which is opened now belongs to, or None for the thread."""
    loops = sys.modules.get("_asyncio")  # A program that has not imported it has no task.
    if loops is None or (loop := loops._get_running_loop()) is None:
        return None
    task = sys.modules["asyncio"].current_task(loop)
    if task is not None and task is not local.stack.followed:
        _follow(loop, task, local.stack)
    return task


def _follow(loop: Any, task: Any, stack: Stack) -> None:
    """See to it that this task's blocks are suspended whenever the task is."""
    if stack.frames and (other := stack.frames[-1].task) not in (None, task):
        if not (other.done() or _is_running(other)):
            raise DevctxError(
                f"one task opens a block while another holds {stack.frames[-1].plan.device} across "
                f"an await, and devctx cannot keep them apart on a {type(loop).__module__} loop in "
                "this version of Python. Use the device as a decorator on each coroutine."
            )
    _suspend_idle_tasks()
    if hasattr(loop, "__dict__"):
        is_alone = False
        if "_devctx_follows" not in vars(loop):
            earlier = sys.modules["asyncio"].all_tasks(loop)
            inheritance.settled.update(earlier)
            is_alone = len(earlier) == 1
            _wrap(loop)
        stack.followed = task
        _catch_next_suspension(loop, task, is_alone)


def _wrap(loop: Any) -> None:
    """Put stand-ins in front of this one loop's methods, for as long as it lives."""
    loop.call_soon = partial(_call_soon, loop.call_soon)
    loop.create_task = partial(_create_task, loop, loop.create_task)
    for name in ("create_server", "create_unix_server"):
        setattr(loop, name, partial(inheritance.start_server, getattr(loop, name)))
    loop._devctx_follows = True


def _is_running(task: Any) -> bool:
    """An eager task, or a nested loop, runs inside the step of another task."""
    # In Python 3.12.1, get_coro crashes for an eager task that has ended without a suspension.
    return not task.done() and bool(getattr(task.get_coro(), "cr_running", False))


def _suspend(task: Any, stack: Stack) -> None:
    """Take a task's blocks off the thread's stack, and keep them for its next step."""
    if stack.followed is task:
        stack.followed = None
    depth = next((n for n, frame in enumerate(stack.frames) if frame.task is task), None)
    if depth is None:
        return
    frames = stack.unwind(depth)
    for frame in frames:
        frame.task = None  # The table would otherwise keep its own key alive.
    if not task.done():
        suspended[task] = frames
        return
    codes = generators.park(frames, task.get_loop(), stack)
    if sys.version_info >= (3, 12) and codes and (tool := _monitoring_tool()) is not None:
        sys.monitoring.set_events(tool, sys.monitoring.events.PY_THROW)  # It cannot be local.
        for code in codes:
            sys.monitoring.set_local_events(tool, code, sys.monitoring.events.PY_RESUME)


def _suspend_idle_tasks() -> None:
    """Take the blocks of every task that is not running off this thread's stack.

    It finds any only after a step that `_step` did not wrap.
    """
    stack = local.stack
    for task in [stack.followed, *(frame.task for frame in reversed(stack.frames))]:
        if task is not None and not _is_running(task):
            _suspend(task, stack)


def _call_soon(original: Any, callback: Any, *args: Any, context: Any = None) -> Any:
    """Stands in for the loop's method. A step of a task is run by way of `_step`."""
    task: Any = getattr(callback, "__self__", None)
    if not hasattr(type(task), "get_coro"):
        return original(callback, *args, context=context)
    # A task can be made without the loop's `create_task`, as anyio's are under an eager factory.
    if task not in inheritance.settled and _is_new(task):
        inheritance.pass_on(_for_a_new_task(task.get_loop()), task)
    return original(_step, task, callback, *args, context=context)


def _for_a_new_task(loop: Any) -> list[Frame]:
    """Return the blocks that a task starts with, if the running task or callback makes it now."""
    if sys.modules["asyncio"].current_task(loop) is None:
        return inheritance.of_server()
    return inheritance.of_running_task(local.stack)


def _is_new(task: Any) -> bool:
    """Whether a task is yet to take its first step."""
    if task.done() or not inspect.iscoroutine(coroutine := task.get_coro()):
        return False
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED


def _step(task: Any, callback: Callable[..., object], *args: Any) -> None:
    """Run one step of a task inside its blocks, and outside those of any other."""
    stack = local.stack
    set_aside: list[Frame] = []
    if stack.frames:
        _suspend_idle_tasks()
        # What is left is of a task that is running a nested loop, as with nest_asyncio.
        set_aside = stack.unwind(_first_of_a_task(stack.frames))
    outer, stop_listening = stack.followed, None
    try:
        stack.followed = task
        _resume(task, stack)
        if sys.version_info < (3, 12):
            stop_listening = generators.listen(task, stack)
        callback(*args)
    finally:
        if stop_listening:
            stop_listening()
        if stack.frames:
            _suspend(task, stack)
        stack.followed = outer
        if set_aside:
            stack.rewind(set_aside)


def _first_of_a_task(frames: list[Frame]) -> int:
    """Return the depth of the outermost block that is a task's, and not the thread's own."""
    return next((n for n, frame in enumerate(frames) if frame.task is not None), len(frames))


def _resume(task: Any, stack: Stack) -> None:
    """Enter a task's blocks again. If that fails, the task is cancelled."""
    if task not in inheritance.settled:  # Its class has started it eagerly, as aiohttp's are.
        inheritance.pass_on(inheritance.of_server(), task)
    frames = suspended.pop(task, None)
    if not frames:
        return
    try:
        stack.rewind(frames, task)
    except Exception as error:  # The task must neither go on without its device, nor hang.
        suspended.setdefault(stack, []).extend(frames)
        message = f"devctx cannot enter the task's blocks again: {error}"
        task.get_loop().call_exception_handler({"message": message, "exception": error})
        task.cancel(message)


def _create_task(loop: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the loop's method. The new task starts with its maker's devices."""
    stack, handlers = local.stack, []
    if sys.modules["asyncio"].current_task(loop) is None:
        _suspend_idle_tasks()
        handlers = inheritance.of_server()
    depth, followed, inherited = len(stack.frames), stack.followed, _for_a_new_task(loop)
    stack.rewind(handlers)  # An eager task takes its first step in its maker's blocks.
    try:
        task = original(*args, **kwargs)
        # The end of that step goes unheard if it is a generator's step.
        _suspend(task, stack)
    finally:
        stack.followed = followed
        if handlers:
            stack.abandon(depth)
    if not task.done():
        inheritance.pass_on(inherited, task)
    return task


def _catch_next_suspension(loop: Any, task: Any, is_alone: bool) -> None:
    """Have the running task's blocks suspended before another task runs, if there is a way.

    A yield of the task's outermost coroutine is that moment. From Python 3.12, `sys.monitoring` can
    report it for that one code object. Before then, a callback at the front of the loop's queue
    runs next. uvloop's queue cannot be reached, so there a profiler watches the rest of this step,
    unless the loop has no other task. Failing all that, `_follow` raises if another gets in first.
    """
    handle = loop.call_soon(_suspend_idle_tasks)
    outermost = getattr(task.get_coro(), "cr_frame", None)

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if frame is outermost and event == "return":
            sys.setprofile(None)
            _suspend(task, local.stack)

    if sys.version_info >= (3, 12) and outermost and (tool := _monitoring_tool()) is not None:
        sys.monitoring.set_local_events(tool, outermost.f_code, sys.monitoring.events.PY_YIELD)
    elif handle in getattr(loop, "_ready", ()):  # This is the queue of asyncio's own loop.
        loop._ready.remove(handle)
        loop._ready.appendleft(handle)
    elif outermost and not is_alone and sys.getprofile() is None:
        sys.setprofile(on_event)


@cache
def _monitoring_tool() -> int | None:
    """Return an id of `sys.monitoring`'s, which hears of tasks' yields and generators' steps."""
    monitoring = vars(sys)["monitoring"]

    def current_task() -> Any:
        loop = sys.modules["_asyncio"]._get_running_loop()
        if loop is None:
            return None
        return sys.modules["asyncio"].current_task(loop)

    def on_yield(*_: object) -> None:
        if local.stack.frames and (task := current_task()):
            if getattr(task.get_coro(), "cr_frame", None) is sys._getframe(1):
                _suspend(task, local.stack)

    def on_resume(*_: object) -> None:
        if suspended.get(local.stack) and (task := current_task()):
            generators.adopt(sys._getframe(1), task, local.stack)

    for tool in (3, 4):  # The others are meant for debuggers, coverage, profilers and optimisers.
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "devctx")
            monitoring.register_callback(tool, monitoring.events.PY_YIELD, on_yield)
            monitoring.register_callback(tool, monitoring.events.PY_RESUME, on_resume)
            monitoring.register_callback(tool, monitoring.events.PY_THROW, on_resume)
            return tool
    return None
