"""A ``DataLoader`` loads on the host, whatever block is open, as it does in a worker process.

Under a default device, torch's samplers fail or allocate there, in torch 2.8 to 2.16:
https://github.com/pytorch/pytorch/issues/98792
https://github.com/pytorch/pytorch/issues/61457

The wrappers stay once they are installed. A block that the dataset holds across a ``yield`` is
suspended between the steps, as in a decorated generator.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch

from ..._base.hooks import Hook, lasting
from ..._base.locations import CPU
from ..._blocks.decorator import Body
from ..._blocks.opener import Opener
from ..._blocks.plan import Plan, Request

Function = Callable[..., Any]

#: The factories that torch's own samplers call, which may also be used without a loader.
SAMPLING = frozenset({torch.randperm, torch.randint, torch.rand, torch.as_tensor})
_SAMPLERS = ("torch.utils.data.sampler", "torch.utils.data.distributed")


def is_sampling(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether one of torch's samplers made the call that the function modes are handling."""
    if func not in SAMPLING and not (func is torch.empty and kwargs.get("dtype") is torch.int64):
        return False
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__") in _SAMPLERS


class _Unnamed(Opener[None]):
    """A block on the host for some frameworks, which leaves `current_device` as it is."""

    def __init__(self, *names: str) -> None:
        self.plan = Plan(Request(CPU, None, frozenset(names)), None, None)

    def _plan(self) -> Plan:
        return self.plan


def keep_on_host(has_a_block: Callable[[], bool]) -> None:
    """Wrap the start of each pass over a loader, and each step of it."""
    on_host, idle = cache(partial(_Unnamed, "torch")), cache(_Unnamed)

    def run(body: Body, function: Function, argument: object) -> Any:
        with on_host() if has_a_block() else nullcontext():
            return body.run(function, argument)

    def step(original: Function) -> Function:
        def hook(iterator: Any) -> Any:
            body = vars(iterator).setdefault("_devctx_body", Body(idle()._plan))
            return run(body, original, iterator)

        return hook

    hook_steps = cache(lambda cls: lasting.add([Hook(cls, "__next__", step)]))

    def start(original: Function) -> Function:
        def hook(loader: Any) -> Any:
            iterator = run(body := Body(idle()._plan), original, loader)
            # The iterators' classes are private, so each is wrapped when it first turns up.
            if inspect.isfunction(type(iterator).__next__):
                iterator._devctx_body = body
                hook_steps(iterator.__class__)
            return iterator

        return hook

    lasting.add([Hook(torch.utils.data.DataLoader, "__iter__", start)])
