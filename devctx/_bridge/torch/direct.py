"""The direct way to a NumPy or CuPy function whose derivative is written by hand.

It is for plain tensors and values, outside any transform or checkpoint, and takes about half the
time of `eager`. Whatever is out of the ordinary, at any stage, goes on there.

The function runs before its node is made, and so in the caller's gradient mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

import torch

from ..._adapters.torch.shortcuts import ORDINARY
from ..._base.buffer import dtype_name
from ..._base.locations import Location
from ..._base.registry import registry
from ..._exchange.leaves import ATOMS
from .. import arguments, by_hand, reruns
from ..call import Call, callee_of
from ..crossing import Crossing, crossing
from ..interface import Slot, Spec, differentiable, with_gaps
from ..ops import Op, Pass
from ..results import Results, uncut
from . import eager

_torch = registry.framework("torch")
_owners = registry.owners


def apply(bridge: Any, bound: tuple[Any, ...], args: tuple[Any, ...]) -> list[Any] | None:
    """Return the result in a list, or None to decline."""
    if not _is_dense(args[0]) or torch.jit.is_tracing() or not eager.is_plain():
        return None
    where = _torch.locate(args[0])
    if not (way := _way(bridge.framework, bridge.readonly, where)):
        return None
    if bridge.is_linear:
        if len(args) > 1:
            return None
        if type(y := way.run(_across, way, bridge.fn, bound, *args)) is not torch.Tensor:
            raise Results(bridge).not_one_array(y)
        return [_apply_linear((way, bridge, bound, y), *args)]
    for x in args[1:]:
        if not (type(x) in ATOMS or (_is_dense(x) and _torch.locate(x) == where)):
            return None
    if bound or reruns.is_second_in_checkpoint() is not None:
        return None
    results = Results(bridge)
    ys = way.run(_forward, way, results, args)
    return [results.pack(_apply_with_backward((way, results, ys), *args))]


def _is_dense(x: Any) -> bool:
    return type(x) in ORDINARY and x.layout is torch.strided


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
    y, unshared = function(*bound, way.lend_protected(x)), object()
    if _owners.get(type(y)) is not way.callee:
        y = way.callee.adopt(uncut(y, way.callee))
    elif getrefcount(y) == getrefcount(unshared) and not getweakrefcount(y):
        if way.callee.keeps_readonly and y.flags.owndata:
            return way.hand_back(y)
    return way.give_back(y)


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, job: Any, x: Any) -> Any:
        way, bridge, bound, y = job
        ctx.job = way, bridge, bound, x.shape, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, y: Any) -> Any:
        way, bridge, bound, shape, dtype = ctx.job
        if y.dtype is dtype and not torch.is_grad_enabled() and eager.is_plain():
            x = way.run(_across, way, bridge.adjoint, bound, y)
            if type(x) is torch.Tensor and x.dtype is dtype and x.shape == shape:
                return None, x
        op = Op(Call(bridge, _torch, [*bound, Slot(0)], {}, ()))
        op = op.vjp([0], [True], Spec(tuple(shape), dtype_name(dtype)))
        return None, *eager.apply(eager.Job(op, [None]), 0, [y])


class _WithBackward(torch.autograd.Function):  # type: ignore[misc]
    """It takes a job, and then the function's own arguments."""

    @staticmethod
    def forward(ctx: Any, job: Any, *args: Any) -> tuple[Any, ...]:
        *ctx.job, ys = job
        ctx.values = [x if type(x) in ATOMS else None for x in args]
        ctx.save_for_backward(*[None if type(x) in ATOMS else x for x in args])
        return ys  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *ys: Any) -> tuple[Any, ...]:
        (way, results), needs = ctx.job, ctx.needs_input_grad[1:]
        both = zip(ctx.saved_tensors, ctx.values, strict=True)
        args = [value if x is None else x for x, value in both]
        if type(results.template) is Slot and not torch.is_grad_enabled() and eager.is_plain():
            return None, *way.run(_backward, way, results, [*ys, *args], needs)
        _, arrays, _, templates, _ = arguments.take_apart(way.callee, tuple(args), {})
        call = Call(results.bridge, _torch, templates, {}, ())
        call.results = results
        wanted = [x.position for x in compress(templates, needs)]
        given = [differentiable(y.dtype) for y in ys]
        job = eager.Job(Op(call, (Pass(wanted, given),)), [None])
        return None, *with_gaps(eager.apply(job, 0, [*arrays, *compress(ys, given)]), needs)


def _lend(way: Crossing, args: Sequence[Any]) -> list[Any]:
    return [x if type(x) in ATOMS else way.lend_protected(x) for x in args]


def _forward(way: Crossing, results: Results, args: Sequence[Any]) -> tuple[Any, ...]:
    result = results.bridge.fn(*_lend(way, args))
    return tuple([way.give_back(uncut(y, way.callee)) for y in results.unpack(result, way.callee)])


def _backward(way: Crossing, results: Any, args: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    """``args`` begin with the cotangent."""
    y, *inputs = _lend(way, args)
    found = by_hand.one_for_each(results, results.bridge.backward(y, *inputs), len(inputs))
    for n, x in enumerate(found):
        found[n] = None
        if needs[n] and x is not None:
            what = f"backward's gradient for input {n}"
            found[n] = way.give_back(by_hand.conform(results, way.callee, what, x, inputs[n]))
    return found


_apply_linear = super(torch.autograd.Function, _Linear).apply
_apply_with_backward = super(torch.autograd.Function, _WithBackward).apply
for _node in (_Linear, _WithBackward):
    registry.eager("the backward pass of an eager bridge runs eagerly")(_node.backward)
