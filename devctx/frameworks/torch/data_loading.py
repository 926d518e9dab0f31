"""The parts of a ``DataLoader`` that must stay on the host, whatever block is open.

Those are its samplers, its workers, and the batches that it is about to pin. The wrappers stay
once they are installed, and do nothing in a thread that is in no block.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...plugin import Hook, Hooks, private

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


def keep_on_host(host_block: Callable[[], AbstractContextManager[object] | None]) -> None:
    """``host_block()`` gives a block that sets the thread's device aside, if it has one."""

    def on_host(when: Callable[[Any], object]) -> Callable[[Function], Function]:
        def wrap(original: Function) -> Function:
            def hook(self: Any) -> Any:
                if not (when(self) and (block := host_block())):
                    return original(self)
                with block:
                    return original(self)

            return hook

        return wrap

    loading = private("torch.utils.data.dataloader")
    table = [
        ("DataLoader", "__iter__", lambda loader: True),
        ("_BaseDataLoaderIter", "_next_index", lambda iterator: True),
        (
            "_SingleProcessDataLoaderIter",
            "_next_data",
            lambda it: getattr(it, "_pin_memory", False),
        ),
    ]
    hooks = Hooks()
    for cls, name, when in table:
        if hasattr(owner := getattr(loading, cls, None), name):
            hooks.add([Hook(owner, name, on_host(when))])
    hooks.hold(keep_on_host)
