"""The direct way for an operator with an adjoint: one plain tensor, outside any transform.

It takes about half the time of `eager`, which does all that this declines.
"""

from __future__ import annotations

from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

import torch

from ..._base.buffer import dtype_name
from ..._base.locations import Location
from ..._base.registry import registry
from ..call import Call, callee_of
from ..crossing import Crossing, crossing
from ..interface import Slot, Spec
from ..ops import Op
from ..results import Results
from . import eager

_torch = registry.framework("torch")
_owners = registry.owners
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def apply(bridge: Any, bound: tuple[Any, ...], x: Any) -> Any:
    """Return the result, or None."""
    if type(x) not in _ORDINARY or torch.jit.is_tracing() or not eager.is_plain():
        return None
    way = _way(bridge.framework, bridge.readonly, _torch.locate(x))
    return way and _apply_node(x, (way, bridge, bound))


@registry.cached
def _way(framework: str, readonly: bool, where: Location) -> Crossing | None:
    """Return the way to a callee that is on the same device, and cannot write to its input."""
    callee = callee_of(framework, where)
    if where.kind in callee.kinds and callee.name in ("numpy", "cupy"):
        if readonly or callee.keeps_readonly:
            return crossing(_torch, None, callee, where, where, ((), ()))
    return None


def _across(way: Crossing, function: Any, bound: tuple[Any, ...], x: Any) -> Any:
    """A result is copied, unless it is NumPy's, owns its memory, and has no other reference."""
    callee, x = way.callee, way.lend(x)
    if not callee.keeps_readonly:
        return way.give_back(function(*bound, x))
    y, unshared = callee.adopt(function(*bound, callee._protect(x))), object()
    if getrefcount(y) == getrefcount(unshared) and not getweakrefcount(y):
        if _owners.get(type(y)) is callee and y.flags.owndata:
            return way.hand_back(y)
    return way.give_back(y)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, job: Any) -> Any:
        way, bridge, bound = job
        ctx.job = *job, x.shape, x.dtype
        y = way.run(_across, way, bridge.fn, bound, x)
        if type(y) is not torch.Tensor:
            raise Results(bridge).not_one_array(y)
        return y

    @staticmethod
    def backward(ctx: Any, y: Any) -> Any:
        way, bridge, bound, shape, dtype = ctx.job
        if y.dtype is dtype and not torch.is_grad_enabled() and eager.is_plain():
            x = way.run(_across, way, bridge.adjoint, bound, y)
            if type(x) is torch.Tensor and x.dtype is dtype and x.shape == shape:
                return x, None
        op = Op(Call(bridge, _torch, [*bound, Slot(0)], {}, ()))
        op = op.vjp([0], [True], Spec(tuple(shape), dtype_name(dtype)))
        return eager.apply(eager.Job(op, [None]), 0, [y])[0], None


_apply_node = super(torch.autograd.Function, _Node).apply
registry.eager("the backward pass of an eager bridge runs eagerly")(_Node.backward)
