"""The ``with`` statement of every sort of block."""

from __future__ import annotations

import contextlib
import opcode
import sys
from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any, Generic, TypeVar

from .._base.errors import DevctxError
from .._base.loading import part
from .._base.registry import registry
from .plan import Plan
from .stack import Block, held, local
from .stack import eager as eager

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

#: The flags of the code of a generator, a coroutine and an async generator.
_RESUMABLE = 0x20 | 0x80 | 0x200
CONTEXTLIB = vars(contextlib)


def _entry(frame: FrameType) -> FrameType | None:
    """Return the frame that has the ``with`` statement, or None if that is a plain function's.

    A generator or a coroutine can hold a block while its caller opens and ends others of the same
    device. Its frame tells its own from theirs.
    """
    while frame.f_globals is CONTEXTLIB and frame.f_back:  # It is an ExitStack's.
        frame = frame.f_back
    return frame if frame.f_code.co_flags & _RESUMABLE else None


def _uninterrupted(function: F) -> F:
    """Keep Python from handling a signal before a function has reached its first ``try``.

    It looks for signals at the instruction RESUME, unless the argument says that an ``await`` ends.
    """
    if sys.version_info >= (3, 11):
        code = bytearray(function.__code__.co_code)
        code[2 * code[::2].index(opcode.opmap["RESUME"]) + 1] = 3
        function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


class Opener(Generic[T]):
    """A context manager and a decorator, which has no state of its own entries."""

    __slots__ = ()
    #: A plan that can be used again, for as long as nothing has changed.
    _last: Plan | None = None

    def _plan(self) -> Plan:
        """Return what a block that is opened now has to do."""
        raise NotImplementedError

    @eager
    def __enter__(self) -> T:
        stack, plan, frame = local.stack, self._last, _getframe(1)
        if not plan or plan.generation != registry.generation or plan.index not in plan.in_use:
            plan = self._plan()
        block = Block(self, plan)
        try:
            if frame.f_code.co_flags & _RESUMABLE or frame.f_globals is CONTEXTLIB:
                block.entry = _entry(frame)
            stack.open(block)
            return plan.result  # type: ignore[no-any-return]
        except BaseException:
            stack.end(block)
            raise

    @eager
    @_uninterrupted
    def __exit__(
        self,
        kind: object,
        error: object,
        trace: object,
        _block: Block | None = None,  # It has to be bound before anything can be interrupted.
        _is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        try:
            if kind and _is_finalizing():  # A generator is closed, and the frameworks may be gone.
                return
            blocks = local.stack.blocks
            if blocks and not held and (top := blocks[-1]).opener is self:
                _block = top
                if not (top.owner or top.plan.release):  # The same as `end`, for most blocks.
                    for setting, value in top.saved:
                        setting.set(value)
                    blocks.pop()
                    return
            _block = _find(self, _getframe(1), kind)
            has_ended = _block and local.stack.end(_block)
        except BaseException:
            if _block := _block or _find(self, _getframe(1), kind):
                local.stack.end(_block)
            raise
        if not has_ended and kind is not GeneratorExit:
            raise DevctxError(
                f"this thread or task is not in a block of {self}. A block ends where it began. "
                "For a generator that moves between them, use the device as a decorator."
            )

    def __call__(self, function: F) -> F:
        """Run a function, generator, coroutine or async generator in the block."""
        return part("_blocks.decorator").decorate(function, self)  # type: ignore[no-any-return]


def _find(opener: object, frame: FrameType, kind: object) -> Block | None:
    """Return the block that an exit is for: the entry's own, or else the opener's innermost."""
    blocks, entry = local.stack.blocks, _entry(frame)
    for block in reversed(blocks):
        if block.opener is opener and (block.origin or block).entry is entry:
            return block
    candidates = held.get(entry, []) if entry else []
    if kind is not GeneratorExit:  # One that the collector closes must take nobody else's.
        candidates = blocks + candidates
    return next((block for block in reversed(candidates) if block.opener is opener), None)
