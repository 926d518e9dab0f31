"""torch's part in a bridge. `eager` and `compiled` have its ways of calling one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...plugin import DevctxError
from ...plugin.autodiff import Autodiff, Call, Function, Pullback, Spec, Tape
from . import compiled, eager


class TorchAutodiff(Autodiff):
    compiles = True
    compiling = staticmethod(compiled.tracing)
    trace = staticmethod(compiled.trace)

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        with torch.inference_mode(False), torch.enable_grad():
            leaves = list(map(_Tape.leaf, primals))
            outputs = function(*leaves)
        return outputs, _Tape(outputs, leaves)

    def outline(self, function: Function, specs: Sequence[Spec]) -> list[Spec]:
        from .dry_runs import outline

        return outline(function, specs)

    def repeating(self) -> AbstractContextManager[object]:
        from .dry_runs import repeating

        return repeating()

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        if torch.jit.is_tracing():  # It would record a constant.
            raise DevctxError("a bridge cannot be traced by torch.jit; use torch.export.")
        eager.refuse_forward_mode(arrays)
        return eager.apply(eager.Job(call, (), []), 0, arrays)


class _Tape(Tape):
    @staticmethod
    def leaf(array: Any) -> Any:
        with torch.inference_mode(False):
            return (array.clone() if array.is_inference() else array.detach()).requires_grad_()

    @staticmethod
    def tracked(array: Any) -> bool:
        return bool(array.requires_grad)

    def grad(self, ys: list[Any], xs: Sequence[Any], grads: list[Any], record: bool) -> list[Any]:
        options = {"retain_graph": True, "create_graph": record, "allow_unused": True}
        return list(torch.autograd.grad(ys, xs, grads, **options))
