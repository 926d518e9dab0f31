"""A ``DataLoader`` loads on the host, whatever block is open, as it does in a worker process.

Under a default device, torch's samplers fail or allocate there, in torch 2.8 to 2.16:
https://github.com/pytorch/pytorch/issues/98792
https://github.com/pytorch/pytorch/issues/61457

The wrappers stay once they are installed, and do nothing in a thread that is in no block.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._base.hooks import Hook, Hooks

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


def keep_on_host(host_block: Callable[[], AbstractContextManager[object]]) -> None:
    """Wrap the start of each pass over a loader, and each step of it, in ``host_block()``."""
    hooks, iterator_types = Hooks(), set()

    def step_on_host(original: Function) -> Function:
        def hook(iterator: Any) -> Any:
            with host_block():
                return original(iterator)

        return hook

    def start_on_host(original: Function) -> Function:
        def hook(loader: Any) -> Any:
            with host_block():
                iterator = original(loader)
            # The iterators' classes are private, so each is wrapped when it first turns up.
            cls = type(iterator)
            if cls not in iterator_types and inspect.isfunction(cls.__next__):
                hooks.add([Hook(cls, "__next__", step_on_host)])
                iterator_types.add(cls)
            return iterator

        return hook

    hooks.add([Hook(torch.utils.data.DataLoader, "__iter__", start_on_host)])
    hooks.hold(keep_on_host)
