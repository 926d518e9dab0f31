"""JAX as a bridge's caller and callee. Its complex gradients are the conjugates of torch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy

from ..._adapters.jax import default_device
from ..interface import (
    Autodiff,
    Function,
    Pullback,
    Spec,
    batch_axes,
    differentiable,
    presence,
    unrepeatable,
    with_gaps,
    without_gaps,
)
from ..ops import Op
from . import callbacks  # noqa: F401  It tells JAX how to compile the primitive.
from .effects import makes_each_call_once
from .primitive import Job, staging, traced, zeros
from .rules import conjugate


class JaxAutodiff(Autodiff):
    """As a caller, JAX binds the primitive. As a callee, its graph is from ``jax.vjp``."""

    staging = staticmethod(staging)
    zeros = staticmethod(zeros)

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        pullback = _Pullback(function, primals)
        return pullback.outputs, pullback

    def vmap(self, function: Function, arrays: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        return list(jax.vmap(function, batch_axes(len(arrays), batched))(*arrays))

    def outline(self, function: Function, specs: Sequence[Spec]) -> list[Spec]:
        abstract = [jax.ShapeDtypeStruct(*spec) for spec in specs]
        return list(map(Spec.of, jax.eval_shape(function, *abstract)))

    def call(self, op: Op, arrays: Sequence[Any]) -> Sequence[Any]:
        """Bind the primitive under any transformation, and otherwise just call the function."""
        if not (traced(arrays) or staging()):
            return op.forward(arrays)[0]
        repeated = not makes_each_call_once() and staging()
        return Job(op, default_device.cpu(), repeated)(*arrays)


class _Pullback:
    """JAX's pullback does not show how it depends on the primals, so `derive` traces afresh."""

    def __init__(self, function: Function, primals: Sequence[Any], is_first: bool = True) -> None:
        self.function, self.primals, self.is_first = function, primals, is_first
        self.outputs, self.pull = _vjp(function, primals)

    def __call__(self, cotangents: Sequence[Any]) -> Sequence[Any]:
        return list(self.pull(cotangents))

    def derive(self, cotangents: Sequence[Any], picked: Sequence[int]) -> Pullback:
        """Trace the function again with its pullback, and compare it with its first run."""
        count = len(self.primals)

        def function(*arrays: Any) -> list[Any]:
            outputs, pull = _vjp(self.function, arrays[:count])
            if self.is_first and not all(map(_alike, outputs, self.outputs)):
                raise unrepeatable()
            found = pull(with_gaps(arrays[count:], presence(cotangents)))
            return [found[position] for position in picked]

        return _Pullback(function, [*self.primals, *without_gaps(cotangents)], is_first=False)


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

    def pull(cotangents: Sequence[Any]) -> list[Any]:
        unused[:] = [cotangent is None for cotangent in cotangents]
        return list(map(conjugate, native(list(map(_cotangent, outputs, cotangents)))))

    return outputs, pull


def _cotangent(y: Any, cotangent: Any) -> Any:
    """Return what JAX's pullback takes for an output: never None, and ``float0`` for integers."""
    if y is None:
        return None
    if cotangent is not None:
        return conjugate(cotangent)
    if differentiable(y.dtype):
        return jax.numpy.zeros_like(y)
    return numpy.zeros(y.shape, jax.dtypes.float0)
