"""A device as a decorator: it holds while the body runs, and not while the body is suspended."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from . import _scope
from ._errors import shorten
from ._plan import Plan


class _Body:
    """One call's blocks: the decorator's, and any that the body holds open while suspended."""

    @_scope.eager
    def __init__(self, plan: Callable[[], Plan]) -> None:
        self.plan = plan
        self.frames: list[_scope.Frame] = []

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frames = _scope.thread.frames
        _scope.suspended.pop(self, None)
        _scope.rewind(self.frames or [(self, self.plan(), None, [])])
        try:
            return function(*args, **kwargs)
        finally:
            depth = next(i for i in reversed(range(len(frames))) if frames[i][0] is self)
            self.frames = _scope.unwind(depth)
            if len(self.frames) > 1:
                _scope.suspended[self] = self.frames

    def __enter__(self) -> _Body:
        return self

    def __exit__(self, *_: object) -> None:
        """Blocks that are still open belong to generators that the body was stepping."""
        if _scope.suspended.pop(self, None):
            _scope.rewind([frame for frame in self.frames[1:] if frame[0] is not _scope.UNSCOPED])

    def generator(self, inner: Any) -> Generator[Any, Any, Any]:
        """``yield from inner``, with each resumption inside the blocks."""
        resume, value = inner.send, None
        while True:
            try:
                value = self.run(resume, value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = inner.send, (yield value)
            except GeneratorExit:
                self.run(inner.close)
                raise
            except BaseException as error:
                resume, value = inner.throw, error

    @types.coroutine
    def awaitable(self, inner: Any) -> Generator[Any, Any, Any]:
        return (yield from self.generator(inner))


def decorate(function: Any, plan: Callable[[], Plan]) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__, plan))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"a device decorates a function, not {shorten(function)}")
    return functools.wraps(function)(_wrap(function, function, plan))


def _wrap(function: Any, like: Any, plan: Callable[[], Plan]) -> Any:
    """A function of the same sort as ``like``, which is a function or what one returned."""

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with _Body(plan) as body:
            return (yield from body.generator(function(*args, **kwargs)))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with _Body(plan) as body:
            return await body.awaitable(function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with _Body(plan) as body:
            inner = function(*args, **kwargs)
            step = _first_step(inner)
            while True:
                try:
                    value = await body.awaitable(step)
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield value))
                except GeneratorExit:
                    await body.awaitable(inner.aclose())
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    def plain(*args: Any, **kwargs: Any) -> Any:
        with _Body(plan) as body:
            result = body.run(function, *args, **kwargs)
        # Behind another decorator, a coroutine function looks like any other until it is called.
        if isinstance(result, (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)):
            return _wrap(lambda: result, result, lambda: body.frames[0][1])()
        return result

    if inspect.isgeneratorfunction(like) or inspect.isgenerator(like):
        return generator
    if inspect.iscoroutinefunction(like) or inspect.iscoroutine(like):
        return coroutine
    if inspect.isasyncgenfunction(like) or inspect.isasyncgen(like):
        return async_generator
    return plain


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start ``inner`` unseen by the event loop, which would close it outside the device."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
