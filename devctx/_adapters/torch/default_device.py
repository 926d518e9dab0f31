"""torch's default device, by `mode_stack` if that can be used, and else by ``torch.device``."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..._base.private import private_api
from ..._base.undo import Step, entered, undoing
from . import data_loading


@private_api(
    "torch's stack of function modes",
    fallback="each block adds a torch.device mode, which slows every call of torch's",
)
def private_stack() -> Any:
    """Return `mode_stack`. Importing it is part of the trial, since it imports private names."""
    from . import mode_stack

    mode_stack.try_out()
    return mode_stack


@functools.cache
def step(device: Any) -> Step:
    """Return the step of a block on this device.

    From the first block that is not the CPU's, data loaders are kept on the host.
    """
    if device.type != "cpu":
        _keep_loaders_on_host()
    if stack := private_stack():
        return stack.step(device)  # type: ignore[no-any-return]
    return lambda: entered(torch.device(str(device)))


def current() -> Any:
    """Return this thread's default device, which may have no index."""
    stack = private_stack()
    if stack:
        return stack.current()
    return torch.get_default_device()


@functools.cache
def _keep_loaders_on_host() -> None:
    """Install the loaders' hooks. The cache makes that happen once."""
    data_loading.keep_on_host(_host_block)


def _host_block() -> AbstractContextManager[None]:
    """A block that sets the thread's device aside, if it has one."""
    stack = private_stack()
    if stack:
        is_needed = stack.has_a_block()
    else:
        is_needed = current().type != "cpu"
    if not is_needed:
        return undoing(None)
    enter = step(torch.device("cpu"))
    return undoing(enter())
