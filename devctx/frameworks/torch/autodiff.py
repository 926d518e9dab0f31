"""torch as a bridge's caller in eager code, and as its callee."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..._autodiff import Autodiff, Pullback, Spec, spread, tape, unsupported
from . import compiled

if TYPE_CHECKING:
    from ..._call import Call


class TorchAutodiff(Autodiff):
    compiles = True
    compiling = staticmethod(torch.compiler.is_dynamo_compiling)
    trace = staticmethod(compiled.trace)

    def vjp(
        self, function: Callable[..., list[Any]], primals: Sequence[Any]
    ) -> tuple[list[Any], Pullback]:
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in primals]
            outputs = function(*leaves)
        return outputs, tape(outputs, leaves, lambda y: y.requires_grad, torch.autograd.grad)

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        compiled.check_mode(arrays)
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in arrays):
            return call.forward(arrays)[0]
        outputs: Sequence[Any] = _Bridged.apply(call, *arrays)
        return outputs


class _Bridged(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *arrays: Any) -> tuple[Any, ...]:
        ctx.call = call
        ctx.wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        outputs, pullback = call.forward(arrays, ctx.wanted)
        ctx.differentiable = [Spec.of(y).differentiable for y in outputs]
        # On a saved tensor, the callee's graph is freed when torch frees its own.
        holder = torch.empty(0, device="cpu")
        holder.pullback = pullback
        ctx.save_for_backward(holder, *arrays)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise unsupported("second-order gradients (create_graph=True)")
        holder, *arrays = ctx.saved_tensors
        given = [g if ok else None for g, ok in zip(grads, ctx.differentiable, strict=True)]
        found = ctx.call.backward(arrays, ctx.wanted, given, getattr(holder, "pullback", None))
        return None, *spread(found, ctx.wanted, len(arrays))
