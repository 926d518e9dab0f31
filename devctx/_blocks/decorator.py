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
from typing import Any

from .._base.errors import shorten
from .._base.loading import loading
from .opener import Opener, eager
from .plan import Plan
from .stack import INNER, Block, local
from .suspension import resume, suspend


class Body:
    """Code that runs in steps, in a block and in any others that it holds from step to step."""

    #: By then the frameworks, and this module's names, may be gone.
    is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, plan: Callable[[], Plan]) -> None:
        self.plan = plan
        self.blocks: list[Block] = []

    def run(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Bring the blocks into force, call the function, and suspend them again."""
        try:
            self._resume()
            return function(*args)
        finally:
            self._suspend()

    @eager
    def _resume(self) -> None:
        if self.blocks:
            _take_over(self.blocks)
        else:
            self.blocks = [Block(self, self.plan())]
            local.stack.open(self.blocks[0])

    @eager
    def _suspend(self) -> None:
        stack = local.stack
        if self.blocks and (first := self.blocks[0]) in stack.blocks:
            self.blocks = suspend(stack, stack.blocks.index(first))
            if first.owner:
                stack.publish()

    def __enter__(self) -> Body:
        return self

    @eager
    def __exit__(self, *_: object) -> None:
        """Blocks that are still open belong to generators that the body was stepping."""
        if self.is_finalizing():
            return
        if self.blocks:
            local.stack.end(self.blocks[0])
        if left := [block for block in self.blocks[1:] if block.opener is not INNER]:
            _take_over(left)

    @types.coroutine
    def steps(self, inner: Any) -> Generator[Any, Any, Any]:
        """``yield from inner`` or ``await inner``, with each resumption inside the blocks."""
        go_on, value = inner.send, None
        while True:
            try:
                value = self.run(go_on, value)
            except StopIteration as stop:
                return stop.value
            try:
                go_on, value = inner.send, (yield value)
            except GeneratorExit:
                if not self.is_finalizing():
                    self.run(inner.close)
                raise
            except BaseException as error:
                go_on, value = inner.throw, error


def _take_over(blocks: list[Block]) -> None:
    """Resume blocks in whichever thread or task is running."""
    stack = local.stack
    owner = stack.running()
    for block in blocks:
        block.owner = owner
    resume(stack, blocks)
    if owner:
        stack.publish()


def decorate(function: Any, guard: Opener[Any]) -> Any:
    """Return what ``@guard`` makes of a function, a static method or a class method.

    pickle writes a function by its name. Under ``@guard`` that name comes to mean the wrapper, and
    all is well. After ``g = guard(f)`` it still means ``f``, so the wrapper has to be a
    `_Portable`.
    """
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__, guard))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"a device decorates a function, not {shorten(function)}")
    wrapper = functools.wraps(function)(_wrap(function, function, guard))
    named = hasattr(function, "__qualname__") and not hasattr(function, "__self__")
    if named and type(function) is not _Portable and not has_its_name(function):
        return wrapper  # It is being defined, so the wrapper is about to be what its name means.
    return _Portable(wrapper, guard)


def has_its_name(function: Any) -> bool:
    """Whether looking it up by name, as pickle does, finds this very object."""
    found: Any = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is function


class _Portable(functools.partial[Any]):
    """A wrapper whose name belongs to the function within, so that it pickles as its two parts."""

    _guard: Opener[Any]
    __name__: str
    __qualname__: str

    def __new__(cls, wrapper: Any, guard: Opener[Any]) -> _Portable:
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
        if not has_its_name(self):
            return self._guard, (self.func.__wrapped__,)  # type: ignore[attr-defined]
        if protocol < 4:  # These would write a dotted name by way of this object, without end.
            with loading:
                import pkgutil

            return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)
        # It has taken the name since, and its wrapper is found through it.
        self.func.__qualname__ = f"{self.__qualname__}.func"
        return operator.getitem, ([self.func], 0)


def _wrap(function: Any, like: Any, guard: Opener[Any]) -> Any:
    """A function of the same sort as ``like``, which is a function or what one returned."""

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with Body(guard._plan) as body:
            return (yield from body.steps(function(*args, **kwargs)))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with Body(guard._plan) as body:
            return await body.steps(function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with Body(guard._plan) as body:
            inner = function(*args, **kwargs)
            step = _first_step(inner)
            while True:
                try:
                    value = await body.steps(step)
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield value))
                except GeneratorExit:
                    await body.steps(inner.aclose())
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    def plain(*args: Any, **kwargs: Any) -> Any:
        with guard:
            result = function(*args, **kwargs)
        # Behind another decorator, a coroutine function looks like any other until it is called.
        if isinstance(result, (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)):
            return _wrap(lambda: result, result, guard)()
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
