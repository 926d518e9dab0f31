"""A backward pass runs in the blocks that it was started in, though torch has threads for it.

torch copies some of the calling thread's state to those, and that can carry the innermost block for
`current_device`. It cannot carry CuPy's stream and allocator, so their blocks do without threads.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..._base.hooks import Hook, lasting
from ..._base.private import confirm, private_api
from ..._base.undo import Undo, undoing
from ..._blocks.plan import Plan
from ..._blocks.stack import employers, local

Function = Callable[..., Any]
_KEY = "devctx"


def without_threads() -> Undo:
    """Have backward passes run in this thread."""
    is_enabled = torch.autograd.is_multithreading_enabled()
    torch.autograd.set_multithreading_enabled(False)
    return partial(torch.autograd.set_multithreading_enabled, is_enabled)


@private_api(
    "torch's state for its threads",
    fallback="a backward pass in a block runs in the caller's thread",
)
def _carrier() -> Callable[[Plan], Undo]:
    """Return a function that has torch's threads know of a plan."""
    c = torch._C
    has, get = c._is_key_in_tls, c._get_obj_in_tls
    put, remove = c._stash_obj_in_tls, c._remove_obj_from_tls

    def carried() -> Any:
        return get(_KEY) if has(_KEY) else None

    def carry(plan: object) -> Undo:
        earlier = carried()
        put(_KEY, plan)
        return partial(put, _KEY, earlier) if earlier else partial(remove, _KEY)

    with undoing(carry(carry)):
        confirm(carried() is carry, "it does not keep an object")
    lasting.add([Hook(torch.autograd.graph, "_engine_run_backward", partial(_in_blocks, carry))])
    employers.append(carried)
    return carry


def _in_blocks(carry: Callable[[Plan], Undo], original: Function) -> Function:
    def hook(*args: Any, **kwargs: Any) -> Any:
        plan = local.stack.innermost()
        with undoing(carry(plan) if plan else None):
            return original(*args, **kwargs)

    return hook


def carry_blocks() -> None:
    """Wrap the start of a backward pass, for good."""
    if not _carrier():
        wrap = partial(_in_blocks, lambda _: without_threads())
        lasting.add([Hook(torch.autograd, "backward grad", wrap)])
