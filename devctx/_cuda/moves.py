"""The changes of GPU that devctx itself asks a thread's `Switch` for, each with its way back."""

from __future__ import annotations

import os
from functools import partial

from .._base.undo import Undo
from . import driver
from .hook_lifetime import BLOCK
from .libraries import cuda_libraries
from .switch import ARRIVED, HELD, WAITING, local


def select(index: int, block: str = BLOCK) -> Undo:
    """Enter a block on a GPU, which may leave the switch pending."""
    switch = local.switch
    switch.blocks_entered += 1
    undo: Undo
    is_untouched = switch.state is ARRIVED and not (driver.live or driver.started())
    if is_untouched:
        undo = partial(switch.go, 0, switch.block)
    else:
        undo = switch.way_back()
    try:
        if is_untouched:
            switch.go_before_the_start(index, block)
        else:
            switch.go(index, block)
        return undo
    except BaseException:
        undo()
        raise


def visit(index: int) -> Undo:
    """Make a GPU current for real, for the length of one call."""
    switch = local.switch
    if switch.state is ARRIVED and not (cuda_libraries.outdated or cuda_libraries.leaving_contexts):
        if driver.bound() == index and switch.current() == index:
            return _nothing
    if switch.state is HELD and switch.wanted == index == driver.bound():
        return _nothing  # If a library leaves another GPU current, the hooks put this one back.
    if switch.state is WAITING:
        switch.review()
    back, users_context = switch.way_back(), driver.users_context()

    def undo() -> None:
        back()
        if users_context is not None:
            driver.synchronize(index)
            driver.call("cuCtxSetCurrent", users_context)

    try:
        # A context that the user made has default streams of its own, which no event here orders.
        if users_context is not None:
            driver.call("cuCtxSynchronize")
        switch.activate(index)
        return undo
    except BaseException:
        undo()
        raise


def _nothing() -> None:
    pass


def _leave_the_gpus_in_child() -> None:
    """A child that cannot use CUDA may go on with host work, and no hook must get in its way."""
    if driver.Fork.too_late:
        cuda_libraries.forget_started()
        local.switch.is_bound = False
        local.switch.go(0, local.switch.block)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_gpus_in_child)
