"""Paddle as a bridge's caller and callee, in eager mode."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import paddle

from ...plugin import DevctxError, Hook, Hooks
from ...plugin.autodiff import (
    Autodiff,
    Call,
    Function,
    Pass,
    Pullback,
    Record,
    Tape,
    differentiable,
    unrepeatable,
)


class PaddleAutodiff(Autodiff):
    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        leaves = list(map(_Tape.leaf, primals))
        with paddle.enable_grad():
            outputs = _with_own_nodes(function(*leaves))
        return outputs, _Tape(outputs, leaves)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        before, thread = pickle.dumps(paddle.get_rng_state()), threading.get_ident()
        _hooks.hold(thread)
        try:
            yield
        finally:
            _hooks.release(thread)
        if before != pickle.dumps(paddle.get_rng_state()):
            raise unrepeatable("draws random numbers")

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        if all(x.stop_gradient for x in arrays) or not paddle.is_grad_enabled():
            return call.forward(arrays)[0]
        return _apply(_Job(call, (), None), arrays)


def _refusing_state(original: Any) -> Any:
    """For ``Layer.__call__``. Running statistics are parameters that are not trained."""

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        own = [*layer.parameters(False), *layer.buffers(False)]
        state = [x for x in own if x.stop_gradient and threading.get_ident() in _hooks.holders]
        before = [x.numpy().tobytes() for x in state]
        result = original(layer, *args, **kwargs)
        if before != [x.numpy().tobytes() for x in state]:
            raise unrepeatable("has a layer with state")
        return result

    return call


_hooks = Hooks()
_hooks.add([Hook(paddle.nn.Layer, "__call__", _refusing_state)])


def _with_own_nodes(outputs: Sequence[Any]) -> list[Any]:
    """``paddle.grad`` refuses an output that is a leaf, or that is given twice."""
    return [y if y is None or y.stop_gradient else y.clone() for y in outputs]


class _Tape(Tape):
    @staticmethod
    def leaf(array: Any) -> Any:
        leaf = array.detach()
        leaf.stop_gradient = False
        return leaf

    @staticmethod
    def tracked(array: Any) -> bool:
        return not array.stop_gradient

    def grad(self, ys: list[Any], xs: Sequence[Any], grads: list[Any], record: bool) -> list[Any]:
        with paddle.set_grad_enabled(record):
            grads = _with_own_nodes(grads) if record else grads
            options = {"retain_graph": True, "create_graph": record, "allow_unused": True}
            found = paddle.grad(ys, list(xs), grads, **options)
            return _with_own_nodes(found) if record else list(found)


class _Job:
    """The forward pass of a call if there are no ``passes``, and otherwise the last of them."""

    def __init__(self, call: Call, passes: Sequence[Pass], record: Record | None) -> None:
        self.call, self.passes, self.record = call, passes, record
        self.wanted: Sequence[int] = ()
        self.arrays: Sequence[Any] = ()

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        if not self.passes:
            outputs, self.record = self.call.forward(arrays, self.wanted)
            return outputs
        found = self.call.backward(arrays, self.passes, self.record)
        both = zip(found, self.passes[-1].wanted, strict=True)
        return [paddle.zeros_like(arrays[i]) if grad is None else grad for grad, i in both]


def _apply(job: _Job, arrays: Sequence[Any]) -> Sequence[Any]:
    job.wanted = [i for i, x in enumerate(arrays) if not x.stop_gradient]
    job.arrays, tracked = arrays, [arrays[i] for i in job.wanted]
    # paddle.grad refuses a gradient that it has no use for, but of a list it looks only at the
    # first. So that is one which depends on all the others.
    if len(tracked) > 1:
        tracked.insert(
            0,
            paddle.add_n(
                [(x.real() if x.is_complex() else x).sum().astype("float32") for x in tracked]
            ),
        )
    outputs = _Bridged.apply(job, tracked)
    return outputs if isinstance(outputs, (tuple, list)) else [outputs]


class _Bridged(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, job: _Job, tracked: list[Any]) -> tuple[Any, ...]:
        arrays, job.arrays = job.arrays, ()
        ctx.job, ctx.wanted = job, job.wanted
        outputs = job.run(arrays)
        ctx.given = [differentiable(y.dtype) for y in outputs]
        ctx.mark_non_differentiable(*(y for y in outputs if not differentiable(y.dtype)))
        ctx.save_for_backward(*arrays)
        ctx.versions = [x.inplace_version for x in arrays]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensor()
        if ctx.versions != [x.inplace_version for x in saved]:
            raise DevctxError("an input of a bridge was changed in place before the backward pass.")
        job = _Job(ctx.job.call, (*ctx.job.passes, Pass(ctx.wanted, ctx.given)), ctx.job.record)
        arrays = [*saved, *compress(grads, ctx.given)]
        found = _apply(job, arrays) if paddle.is_grad_enabled() else job.run(arrays)
        return ([paddle.zeros([], "float32")] * (len(found) > 1) + list(found),)
