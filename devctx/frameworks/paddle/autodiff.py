"""Paddle as a bridge's caller and callee, in eager mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from ...plugin import DevctxError
from ...plugin.autodiff import Autodiff, Call, Pullback, Spec, spread, tape, unsupported


class PaddleAutodiff(Autodiff):
    def vjp(
        self, function: Callable[..., list[Any]], primals: Sequence[Any]
    ) -> tuple[list[Any], Pullback]:
        leaves = [x.detach() for x in primals]
        for leaf in leaves:
            leaf.stop_gradient = False
        with paddle.enable_grad():
            # Each output gets a node of its own: paddle.grad refuses a leaf, or one given twice.
            outputs = [y if y.stop_gradient else y.clone() for y in function(*leaves)]
        return outputs, tape(outputs, leaves, lambda y: not y.stop_gradient, paddle.grad)

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        wanted = [i for i, x in enumerate(arrays) if not x.stop_gradient]
        if not wanted or not paddle.is_grad_enabled():
            return call.forward(arrays)[0]
        outputs = _Bridged.apply(call, *arrays)
        return outputs if isinstance(outputs, (tuple, list)) else [outputs]


class _Bridged(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *arrays: Any) -> tuple[Any, ...]:
        ctx.call = call
        ctx.wanted = [i for i, x in enumerate(arrays) if not x.stop_gradient]
        outputs, ctx.pullback = call.forward(arrays, ctx.wanted)
        ctx.differentiable = [Spec.of(y).differentiable for y in outputs]
        ctx.mark_non_differentiable(*(y for y in outputs if not Spec.of(y).differentiable))
        ctx.save_for_backward(*arrays)
        ctx.versions = [x.inplace_version for x in arrays]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if paddle.is_grad_enabled():
            raise unsupported("second-order gradients (create_graph=True)")
        arrays = ctx.saved_tensor()
        if ctx.versions != [x.inplace_version for x in arrays]:
            raise DevctxError("an input of a bridge was changed in place before the backward pass.")
        given = [g if ok else None for g, ok in zip(grads, ctx.differentiable, strict=True)]
        found = ctx.call.backward(arrays, ctx.wanted, given, ctx.pullback)
        found = [
            paddle.zeros_like(arrays[i]) if grad is None else grad
            for i, grad in zip(ctx.wanted, found, strict=True)
        ]
        return tuple(spread(found, ctx.wanted, len(arrays)))
