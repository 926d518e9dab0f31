"""Keeping devctx's own functions out of the reach of torch's compiler, without importing it."""

from __future__ import annotations

from typing import Any

import torch

from ...plugin import private_api


@private_api(
    "torch's strategies for compiling a frame",
    fallback="torch.compile may trace into devctx, and break its graph more often",
)
def _strategies() -> Any:
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    never = frames._FrameExecStrategy(skip, skip)

    def inner() -> None:
        pass

    def marked() -> None:
        inner()

    def compiler(*_: object) -> None:
        raise RuntimeError("a frame that is marked is still offered to the compiler")

    frames.set_code_exec_strategy(marked.__code__, never)
    earlier = frames.set_eval_frame(compiler)
    try:
        marked()
    finally:
        frames.set_eval_frame(earlier)
    return lambda code: frames.set_code_exec_strategy(code, never)


def keep_eager(function: Any) -> None:
    """What ``torch.compiler.disable`` does, without a wrapper's cost on every call."""
    if mark := _strategies():
        mark(function.__code__)
