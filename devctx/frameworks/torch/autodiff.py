"""torch as a bridge's caller in eager code, and as its callee."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plugin import DevctxError, private
from ...plugin.autodiff import Autodiff, Call, Pullback, Spec, spread, tape, unsupported
from . import compiled

_jit_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)
_keeps_graph = private("torch._C:_autograd._get_current_graph_task_keep_graph") or (lambda: True)


class TorchAutodiff(Autodiff):
    compiles = True
    compiling = staticmethod(compiled.tracing)
    trace = staticmethod(compiled.trace)

    def vjp(
        self, function: Callable[..., list[Any]], primals: Sequence[Any]
    ) -> tuple[list[Any], Pullback]:
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [
                (x.clone() if x.is_inference() else x.detach()).requires_grad_() for x in primals
            ]
            outputs = function(*leaves)
        return outputs, tape(outputs, leaves, lambda y: y.requires_grad, torch.autograd.grad)

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        compiled.check_mode(arrays)
        if compiled.tracing() or _jit_tracing():  # Either would record a constant.
            raise DevctxError("a bridge needs out_like to be traced, and cannot be by torch.jit.")
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in arrays):
            return call.forward(arrays)[0]
        outputs: Sequence[Any] = _Bridged.apply(call, *arrays)
        return outputs


class _Bridged(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: Call, *arrays: Any) -> tuple[Any, ...]:
        ctx.call = call
        ctx.wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        outputs, ctx.pullback = call.forward(arrays, ctx.wanted)
        ctx.differentiable = [Spec.of(y).differentiable for y in outputs]
        ctx.save_for_backward(*arrays)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise unsupported("second-order gradients (create_graph=True)")
        arrays = ctx.saved_tensors
        given = [g if ok else None for g, ok in zip(grads, ctx.differentiable, strict=True)]
        found = ctx.call.backward(arrays, ctx.wanted, given, ctx.pullback)
        if not _keeps_graph():
            ctx.pullback = None  # The callee's graph goes when torch's does.
        return None, *spread(found, ctx.wanted, len(arrays))
