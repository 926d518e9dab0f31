"""JAX as a bridge's caller and callee. Its complex gradients are the conjugates of torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy

from ..interface import (
    Autodiff,
    Call,
    Function,
    Pullback,
    Spec,
    batch_axes,
    differentiable,
    unrepeatable,
    with_gaps,
)
from . import callbacks  # noqa: F401  It tells JAX how to compile the primitive.
from .graphs import Site
from .primitive import Job, staging, traced
from .rules import conjugate, keeps_loops_whole, saves_forward_passes


class JaxAutodiff(Autodiff):
    """As a caller, JAX binds the primitive. As a callee, its record is from ``jax.vjp``."""

    staging = staticmethod(staging)

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        pullback = _Pullback(function, primals)
        return pullback.outputs, pullback

    def vmap(self, function: Function, arrays: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        return list(jax.vmap(function, batch_axes(len(arrays), batched))(*arrays))

    def outline(self, function: Function, specs: Sequence[Spec]) -> list[Spec]:
        abstract = [jax.ShapeDtypeStruct(*spec) for spec in specs]
        return list(map(Spec.of, jax.eval_shape(function, *abstract)))

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        """Bind the primitive under any transformation, and otherwise just call the function."""
        if not (traced(arrays) or staging()):
            return call.forward(arrays)[0]
        # Without these rules, JAX may repeat a call in a checkpoint, or hoist it from a loop.
        has_rules = keeps_loops_whole() and saves_forward_passes()
        repeated = not has_rules and staging()
        return Job(Site(call), repeated=repeated)(*arrays)[1:]


class _Pullback:
    """JAX's pullback does not show how it depends on the primals, so `derive` traces afresh."""

    def __init__(self, function: Function, primals: Sequence[Any], is_first: bool = True) -> None:
        self.function, self.primals, self.is_first = function, primals, is_first
        self.outputs, self.pull = _vjp(function, primals)

    def __call__(self, grads: Sequence[Any]) -> Sequence[Any]:
        return list(self.pull(grads))

    def derive(self, grads: Sequence[Any], picked: Sequence[int]) -> Pullback:
        """Trace the function again with its pullback, and compare it with its first run."""
        count = len(self.primals)

        def function(*arrays: Any) -> list[Any]:
            outputs, pull = _vjp(self.function, arrays[:count])
            if self.is_first and not all(map(_alike, outputs, self.outputs)):
                raise unrepeatable("draws random numbers or has state")
            found = pull(with_gaps(arrays[count:], [grad is not None for grad in grads]))
            return [found[position] for position in picked]

        given = [grad for grad in grads if grad is not None]
        return _Pullback(function, [*self.primals, *given], is_first=False)


def _alike(traced_now: Any, earlier: Any) -> bool:
    """Whether two runs gave the same output, but for rounding."""
    if earlier is None:
        return traced_now is None
    tolerance: float = 0  # An integer, so that no integer array is promoted.
    if differentiable(earlier.dtype):
        tolerance = float(jax.numpy.finfo(earlier.dtype).eps) * 16
    size = jax.numpy.abs(jax.numpy.nan_to_num(earlier * 1)).max(initial=0)
    now = jax.lax.stop_gradient(traced_now)
    return bool(jax.numpy.allclose(now, earlier, 0, tolerance * size, equal_nan=True))


def _vjp(function: Function, primals: Sequence[Any]) -> tuple[list[Any], Any]:
    """As ``jax.vjp``, but an output whose gradient is None adds nothing, not even a NaN."""
    unused: list[bool] = []

    def gated(*xs: Any) -> list[Any]:
        outputs = function(*xs)
        if len(outputs) < 2:
            return outputs
        # To JAX, None from a rule means a zero that it need not multiply by anything.
        gate = jax.custom_vjp(lambda *ys: list(ys))
        gate.defvjp(
            lambda *ys: (list(ys), None),
            lambda _, gs: tuple(None if drop else g for g, drop in zip(gs, unused, strict=True)),
        )
        return list(gate(*outputs))

    outputs, native = jax.vjp(gated, *primals)

    def pull(grads: Sequence[Any]) -> list[Any]:
        unused[:] = [grad is None for grad in grads]
        return list(map(conjugate, native(list(map(_cotangent, outputs, grads)))))

    return outputs, pull


def _cotangent(y: Any, grad: Any) -> Any:
    """Return what JAX's pullback takes for an output: never None, and ``float0`` for integers."""
    if y is None:
        return None
    if grad is not None:
        return conjugate(grad)
    if differentiable(y.dtype):
        return jax.numpy.zeros_like(y)
    return numpy.zeros(y.shape, jax.dtypes.float0)
