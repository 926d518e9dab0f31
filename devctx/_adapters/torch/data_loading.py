"""A ``DataLoader`` loads on the host, whatever block is open, as it does in a worker process.

Under a default device, torch's samplers fail or allocate there, in torch 2.8 to 2.16:
https://github.com/pytorch/pytorch/issues/98792
https://github.com/pytorch/pytorch/issues/61457

The wrappers stay once they are installed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._base.hooks import Hook, lasting
from ..._base.loading import part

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


def keep_on_host() -> None:
    """Wrap the start of each pass over a loader."""
    lasting.add([Hook(torch.utils.data.DataLoader, "__iter__", _start)])


def _start(original: Function) -> Function:
    return lambda loader: part("_adapters.torch.passes").start(original, loader)
