"""The marks by which torch's compiler passes over a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ..._base.private import confirm, private_api


def mark(function: Any) -> None:
    (_marks() or _disable_in_place)(function)


@private_api(
    "torch's marks for a function that is not to be compiled",
    fallback="each block, hand-over and bridge is slower",
)
def _marks() -> Callable[[Any], None]:
    """Return a function that marks a code object as one that the compiler must skip.

    The compiler looks for two marks. The other is an attribute, which each function has from its
    start. The trial stands in for the compiler, and sees which frames it is offered.
    """
    from torch._dynamo.types import ConvertFrameReturn

    frames, offered = torch._C._dynamo.eval_frame, []
    skip = frames._FrameAction.SKIP
    never = frames._FrameExecStrategy(skip, skip)

    def inner() -> None:
        pass

    def marked() -> None:
        inner()

    def unmarked() -> None:
        marked()

    def compiler(frame: Any, *_: object) -> Any:
        offered.append(frame.f_code)
        return ConvertFrameReturn()  # It leaves the frame as it is.

    confirm(torch.compiler.disable(inner)._torchdynamo_disable, "torch's own mark is another")
    frames.set_code_exec_strategy(marked.__code__, never)
    earlier = frames.set_eval_frame(compiler)
    try:
        unmarked()
    finally:
        frames.set_eval_frame(earlier)
    seen = [each for each in (unmarked, marked, inner) if each.__code__ in offered]
    confirm(seen == [unmarked], "the compiler does not pass over a frame that is marked")
    return lambda function: frames.set_code_exec_strategy(function.__code__, never)


def _disable_in_place(function: Any) -> None:
    """The function has been handed out already, so it is its body that is replaced."""
    body = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    disabled = torch.compiler.disable(body, reason=function._torchdynamo_disable_msg)
    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__, function.__code__ = {"_body": disabled}, _call_body.__code__


def _call_body(*args: Any, _body: Callable[..., Any], **kwargs: Any) -> Any:
    """Lend its code to each function whose body `_disable_in_place` has replaced."""
    return _body(*args, **kwargs)
