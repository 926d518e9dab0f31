"""The entry of a GPU block with torch, in the states that most programs are in.

It does what reading and writing the two settings `GPU` and `MODES` would, without their layers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._C import _get_function_stack_at as _mode_at
from torch._C import _len_torch_function_stack as _depth
from torch._C import _push_on_torch_function_stack as _push

from ..._base.hooks import ALL
from ..._base.settings import Values
from ..._cuda import driver
from ..._cuda.driver import live
from ..._cuda.libraries import cuda_libraries as libraries
from ..._cuda.shared_objects import shared_objects
from ..._cuda.switch import BLOCK, GPU, local
from .mode_stack import MODES, SUPERSEDES


def for_values(values: Values, streams: Any) -> Callable[[Values], bool] | None:
    """Return a function that saves and writes the first two, or declines and changes nothing."""
    if [setting for setting, _ in values[:2]] != [GPU, MODES] or not SUPERSEDES:
        return None
    (_, (index, block, _, _)), (_, mode) = values[:2]
    status_of_the_thread = driver.status_check()
    may_wait = block is BLOCK and not (libraries.unhooked or libraries.broken)

    def enter(saved: Values) -> bool:
        switch, outer_mode = local.switch, None
        if switch.cleanups:
            return False
        if _depth():
            outer_mode = _mode_at(0)
            if outer_mode is not mode or _depth() > 1:
                return False
        if (own := libraries.sole) and switch.is_bound:
            back = switch.wanted if switch.level and not switch.is_told else own.get()
            if not (index in live and (switch.level or back in live)):
                return False
            saved += (MODES, outer_mode), (GPU, (back, switch.block, switch.before_guard, None))
            if streams.raw(index):  # Its first call visits the GPU, and could be interrupted there.
                saved.clear()
                return False
            switch.block, switch.before_guard = block, None
            own.set(index)
            if switch.level or libraries.hooks.level or libraries.leaving_contexts:
                switch.arrived(index)
        else:
            if live or libraries.own_gpus or not may_wait:
                return False
            status = status_of_the_thread()
            is_cold = status == driver.NOT_INITIALIZED or (status and not driver.any_context())
            if not is_cold or shared_objects.unhooked():
                return False
            saved += (MODES, outer_mode), (GPU, (switch.wanted or 0, switch.block, None, None))
            switch.block, switch.is_cold = block, True
            switch.want(index, ALL)
        if not outer_mode:
            _push(mode)
        return True

    return enter
