"""torch's default device, by `mode_stack` if that can be used, and else by ``torch.device``."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._base.private import private_api
from ..._base.settings import State, stepwise
from ..._base.undo import entered
from . import backward, data_loading


@private_api(
    "torch's stack of function modes",
    fallback="each block adds a torch.device mode, which slows every call of torch's",
)
def private_stack() -> Any:
    """Return `mode_stack`. Importing it is part of the trial, since it imports private names."""
    from . import mode_stack

    mode_stack.try_out()
    return mode_stack


def state(device: Any) -> State:
    """Return the values of a block on this device."""
    if device.type != "cpu":
        _hook_for_good()
    if stack := private_stack():
        return {stack.MODES: stack.value_for(device)}
    return {stepwise("torch"): lambda: entered(torch.device(str(device)))}


def current() -> Any:
    """Return this thread's default device, which may have no index."""
    stack = private_stack()
    if stack:
        return stack.current()
    return torch.get_default_device()


@functools.cache
def _hook_for_good() -> None:
    """From the first block that is not the CPU's, loaders and backward passes know of blocks."""
    data_loading.keep_on_host()
    backward.carry_blocks()


def has_a_block() -> bool:
    stack = private_stack()
    return bool(stack.has_a_block() if stack else current().type != "cpu")
