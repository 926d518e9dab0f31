"""JAX as a bridge's caller and callee. Its complex gradients are the conjugates of torch's."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import numpy
from jax.custom_derivatives import SymbolicZero

from ...plugin import confirm, in_a_new_thread, private_api
from ...plugin.autodiff import (
    Autodiff,
    Call,
    Function,
    Pass,
    Pullback,
    Spec,
    differentiable,
    spread,
    unrepeatable,
)
from .primitive import Job, Site, bind, prunes_tickets, staging, traced


class JaxAutodiff(Autodiff):
    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        pullback = _Pullback(function, primals)
        return pullback.outputs, pullback

    def outline(self, function: Function, specs: Sequence[Spec]) -> list[Spec]:
        abstract = [jax.ShapeDtypeStruct(*spec) for spec in specs]
        return list(map(Spec.of, jax.eval_shape(function, *abstract)))

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        if not traced(arrays):
            return call.forward(arrays)[0]
        return _differentiable(Job(Site(call)), arrays)[1:]


def _differentiable(job: Job, arrays: Sequence[Any]) -> list[Any]:
    """A job's outputs. The forward pass gives a ticket before them, and a backward pass takes it.

    Each rule calls this again, so that a transformation further out can differentiate the rule.
    """
    start = bool(job.passes)

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        xs = [x.value if traced([x.value]) else _array(x.value) for x in primals]
        wanted = tuple(i for i, x in enumerate(primals[start:]) if x.perturbed)
        if job.passes:
            return _differentiable(job, xs), (xs, _Static(wanted))
        if job.wanted:  # For a higher order, each record is used more than once.
            job.site.spare = 4
        wider = job._replace(wanted=tuple(sorted({*job.wanted, *wanted})))
        outputs = _differentiable(wider._replace(repeated=job.repeated or _may_run_twice()), xs)
        return outputs, ([outputs[0], *xs], _Static(wanted))

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        (ticket, *xs), wanted = saved[0], saved[1].wanted
        cotangents = cotangents[not start :]
        given = tuple(x.dtype != jax.dtypes.float0 and differentiable(x.dtype) for x in cotangents)
        if job.site.call.needs_record:  # Zero times an infinite slope would be NaN.
            given = tuple(
                ok and type(x) is not SymbolicZero for ok, x in zip(given, cotangents, strict=True)
            )
        grads = list(map(_gradient, compress(cotangents, given)))
        further = Job(job.site, (*job.passes, Pass(wanted, given)))
        found = _differentiable(further, [ticket, *xs, *grads])
        return (None,) * start + tuple(spread(list(map(_conjugate, found)), wanted, len(xs)))

    function = jax.custom_vjp(lambda *xs: bind(job, xs))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return list(function(*arrays))


def _may_run_twice() -> bool:
    """Whether the program may repeat the forward pass that is being differentiated now."""
    if prunes_tickets() and _checkpoints_show():
        return _in_checkpoint()
    return staging()  # A checkpoint always records its function as a program.


@private_api(
    "JAX's module for checkpoints",
    fallback="in compiled code, a bridge's function runs again for its gradient",
)
@in_a_new_thread
def _checkpoints_show() -> bool:
    seen = []

    def forward(x: Any) -> tuple[Any, None]:
        seen.append(_in_checkpoint())
        return x, None

    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(forward, lambda _, grad: (grad,))
    for function in (identity, jax.checkpoint(identity)):
        jax.eval_shape(jax.grad(function), jax.ShapeDtypeStruct((), "float32"))
    confirm(not seen[0] and all(seen[1:]) and seen[1:], "it is not where a checkpoint is made")
    return True


def _in_checkpoint() -> bool:
    """Whether ``jax.checkpoint`` is differentiating this call, and so will make it twice."""
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "jax._src.ad_checkpoint" in names


class _Static:
    """What the backward pass needs besides arrays."""

    def __init__(self, wanted: tuple[int, ...]) -> None:
        self.wanted = wanted


jax.tree_util.register_static(_Static)


def _array(value: Any) -> Any:
    """A ticket stays on the host."""
    return value if getattr(value, "dtype", None) == "uint32" else jax.numpy.asarray(value)


def _conjugate(x: Any) -> Any:
    return x.conj() if x is not None and x.dtype.kind == "c" else x


def _gradient(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return jax.numpy.zeros(cotangent.shape, cotangent.dtype)
    return _conjugate(jax.numpy.asarray(cotangent))


class _Pullback:
    """JAX's pullback does not show how it depends on the primals, so `derive` traces afresh."""

    def __init__(self, function: Function, primals: Sequence[Any], is_first: bool = True) -> None:
        self.function, self.primals, self.is_first = function, primals, is_first
        self.outputs, self.native = jax.vjp(function, *primals)

    def __call__(self, grads: Sequence[Any]) -> Sequence[Any]:
        return _pull(self.native, self.outputs, grads)

    def derive(self, grads: Sequence[Any], picked: Sequence[int]) -> Pullback:
        count = len(self.primals)

        def function(*arrays: Any) -> list[Any]:
            outputs, native = jax.vjp(self.function, *arrays[:count])
            if self.is_first and not all(map(_alike, outputs, self.outputs)):
                raise unrepeatable("draws random numbers or has state")
            rest = iter(arrays[count:])
            found = _pull(native, outputs, [None if g is None else next(rest) for g in grads])
            return [found[position] for position in picked]

        given = [grad for grad in grads if grad is not None]
        return _Pullback(function, [*self.primals, *given], is_first=False)


def _alike(traced_now: Any, earlier: Any) -> bool:
    if earlier is None:
        return traced_now is None
    inexact = differentiable(earlier.dtype)
    tolerance = float(jax.numpy.finfo(earlier.dtype).eps) * 16 if inexact else 0
    size = jax.numpy.abs(jax.numpy.nan_to_num(earlier * 1)).max(initial=0)
    now = jax.lax.stop_gradient(traced_now)
    return bool(jax.numpy.allclose(now, earlier, 0, tolerance * size, equal_nan=True))


def _pull(native: Any, outputs: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
    def cotangent(y: Any, grad: Any) -> Any:
        if y is None:
            return None
        if grad is not None:
            return _conjugate(grad)
        inexact = differentiable(y.dtype)
        return jax.numpy.zeros_like(y) if inexact else numpy.zeros(y.shape, jax.dtypes.float0)

    return list(map(_conjugate, native(list(map(cotangent, outputs, grads)))))
