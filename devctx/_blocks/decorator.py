"""A device as a decorator: it holds while the body runs, and not while the body is suspended.

The wrapper is of the same sort as the function, so that `inspect` and the frameworks that rely on
it still see a generator or a coroutine function. Each resumption of the body enters the blocks
again, and each ``yield`` or ``await`` takes them off the thread.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Protocol

from .._base.errors import shorten
from . import tasks
from .plan import Plan
from .stack import SET_DEVICE, Frame, eager, local, suspended


class _Guard(Protocol):
    """The part of `Guard` that a decorator needs. Importing the class itself would be circular."""

    def __call__(self, function: Any) -> Any: ...
    def _plan(self) -> Plan: ...


class _Body:
    """One call's blocks: the decorator's, and any that the body holds open while suspended."""

    @eager
    def __init__(self, plan: Callable[[], Plan]) -> None:
        self.plan = plan
        self.frames: list[Frame] = []

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Enter the blocks, call the function, and suspend them again."""
        suspended.pop(self, None)
        try:
            task = tasks.running()
            if self.frames:
                local.stack.rewind(self.frames, task)
            else:
                local.stack.push(self, self.plan(), task)
            return function(*args, **kwargs)
        finally:
            self.suspend()

    def suspend(self) -> None:
        """Take the blocks off the thread's stack, if they are on it."""
        frames = local.stack.frames
        for depth in reversed(range(len(frames))):
            if frames[depth].opener is self:
                self.frames = local.stack.unwind(depth)
                if len(self.frames) > 1:
                    suspended[self] = self.frames
                return

    def __enter__(self) -> _Body:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Blocks that are still open belong to generators that the body was stepping."""
        if kind:  # An interrupt may have cut the last suspension short.
            self.suspend()
        frames, self.frames = self.frames, []  # A cycle would keep their claims alive.
        if suspended.pop(self, None):
            local.stack.rewind([each for each in frames[1:] if each.opener is not SET_DEVICE])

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


def decorate(function: Any, guard: _Guard) -> Any:
    """Return what ``@guard`` makes of a function, a static method or a class method.

    pickle writes a function by its name. Under ``@guard`` that name comes to mean the wrapper, and
    all is well. After ``g = guard(f)`` it still means ``f``, so the wrapper has to be a
    `_Portable`.
    """
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__, guard))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"a device decorates a function, not {shorten(function)}")
    wrapper = functools.wraps(function)(_wrap(function, function, guard._plan))
    named = hasattr(function, "__qualname__") and not hasattr(function, "__self__")
    if named and type(function) is not _Portable and not _has_its_name(function):
        return wrapper  # It is being defined, so the wrapper is about to be what its name means.
    return _Portable(wrapper, guard)


def _has_its_name(function: Any) -> bool:
    """Whether looking it up by name, as pickle does, finds this very object."""
    found: Any = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is function


class _Portable(functools.partial[Any]):
    """A wrapper whose name belongs to the function within, so that it pickles as its two parts."""

    _guard: _Guard
    __name__: str
    __qualname__: str

    def __new__(cls, wrapper: Any, guard: _Guard) -> _Portable:
        self = super().__new__(cls, wrapper)
        functools.update_wrapper(self, wrapper.__wrapped__)
        self.__name__, self.__qualname__ = wrapper.__name__, wrapper.__qualname__
        self._guard = guard
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a function with `isinstance`, since that is what a decorator should give."""
        return types.FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.func, name)

    def __get__(self, instance: object, owner: object = None) -> Any:
        """Bind as a method, as a function does and `functools.partial` does not."""
        if instance is None:
            return self
        return types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as the guard and the function, or by name if the wrapper has taken that over."""
        if not _has_its_name(self):
            return self._guard, (self.func.__wrapped__,)  # type: ignore[attr-defined]
        if protocol < 4:  # These would write a dotted name by way of this object, without end.
            import pkgutil

            return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)
        # It has taken the name since, and its wrapper is found through it.
        self.func.__qualname__ = f"{self.__qualname__}.func"
        return operator.getitem, ([self.func], 0)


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
            frames = body.frames
        # Behind another decorator, a coroutine function looks like any other until it is called.
        if isinstance(result, (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)):
            return _wrap(lambda: result, result, lambda: frames[0].plan)()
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
