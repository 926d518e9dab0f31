"""JAX as a bridge's caller and callee. Its complex gradients are the conjugates of torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy
from jax.custom_derivatives import SymbolicZero

from ...plugin import DevctxError
from ...plugin.autodiff import Autodiff, Call, Pullback, Spec, spread, unsupported


class JaxAutodiff(Autodiff):
    def vjp(
        self, function: Callable[..., list[Any]], primals: Sequence[Any]
    ) -> tuple[list[Any], Pullback]:
        outputs, native = jax.vjp(function, *primals)
        shapes = [y.shape for y in outputs]

        def pullback(grads: Sequence[Any]) -> Sequence[Any]:
            cotangents = [
                numpy.zeros(shape, jax.dtypes.float0) if grad is None else _conjugate(grad)
                for shape, grad in zip(shapes, grads, strict=True)
            ]
            return list(map(_conjugate, native(cotangents)))

        return outputs, pullback

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        if not _traced(arrays):
            return call.forward(arrays)[0]

        def run(*xs: Any, wanted: Sequence[int] = ()) -> tuple[list[Any], Pullback | None]:
            if not _traced(xs):
                return call.forward(xs, wanted)
            specs = call.predict(xs) if call.bridge.out_like else _probe(call, xs)
            on_host = call.on_host()
            return _callback(lambda *a: on_host.forward(a, expected=specs)[0], specs, xs), None

        def forward(*primals: Any) -> tuple[list[Any], Any]:
            xs = [jax.numpy.asarray(primal.value) for primal in primals]
            wanted = [i for i, primal in enumerate(primals) if primal.perturbed]
            outputs, pullback = run(*xs, wanted=wanted)
            return outputs, (xs, _Static(wanted, pullback))

        def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
            xs, static = saved
            wanted, pullback = static.wanted, static.pullback
            grads = [_gradient(cotangent) for cotangent in cotangents]
            if _traced([*xs, *grads]):
                found = _backward_on_host(call.on_host(), xs, wanted, grads, pullback)
            else:
                found = call.backward(xs, wanted, grads, pullback)
            return tuple(spread(list(map(_conjugate, found)), wanted, len(xs)))

        bridged = jax.custom_vjp(lambda *xs: run(*xs)[0])
        bridged.defvjp(forward, backward, symbolic_zeros=True)
        outputs: Sequence[Any] = bridged(*arrays)
        return outputs


class _Static:
    """What the backward pass needs besides arrays."""

    def __init__(self, wanted: list[int], pullback: Pullback | None) -> None:
        self.wanted, self.pullback = wanted, pullback


jax.tree_util.register_static(_Static)


def _traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _conjugate(x: Any) -> Any:
    return x.conj() if x is not None and x.dtype.kind == "c" else x


def _gradient(cotangent: Any) -> Any:
    if cotangent.dtype == jax.dtypes.float0 or not Spec.of(cotangent).differentiable:
        return None
    if isinstance(cotangent, SymbolicZero):
        return jax.numpy.zeros(cotangent.shape, cotangent.dtype)
    return _conjugate(jax.numpy.asarray(cotangent))


def _probe(call: Call, arrays: Sequence[Any]) -> list[Spec]:
    """Under vmap the values are there, so the first example shows what the outputs are like."""

    def first(x: Any) -> Any:
        if hasattr(x, "batch_dim") and (x.batch_dim is None or x.val.shape[x.batch_dim]):
            inner = first(x.val)
            return inner if x.batch_dim is None else inner.take(0, axis=x.batch_dim)
        if hasattr(x, "primal"):
            return first(x.primal)
        if isinstance(x, jax.core.Tracer):
            raise DevctxError(
                f"the bridge to {call.bridge.__name__} needs out_like: under jax.jit, or with "
                "an empty batch, it cannot be run to see its outputs' shapes."
            )
        return numpy.asarray(x)

    on_host = call.on_host()
    outputs, _ = on_host.forward([numpy.asarray(first(x)) for x in arrays])
    call.results = on_host.results
    return list(map(Spec.of, outputs))


def _backward_on_host(
    call: Call, xs: list[Any], wanted: list[int], grads: list[Any], pullback: Pullback | None
) -> list[Any]:
    def function(xs: list[Any], grads: list[Any]) -> list[Any]:
        found = zip(wanted, call.backward(xs, wanted, grads, pullback), strict=True)
        return [numpy.zeros_like(xs[i]) if grad is None else grad for i, grad in found]

    return _callback(function, [Spec.of(xs[i]) for i in wanted], (xs, grads))


def _callback(function: Callable[..., list[Any]], specs: list[Spec], args: Any) -> list[Any]:
    if any(jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype for spec in specs):
        raise DevctxError("a bridge's output has 64 bits; turn on jax_enable_x64, or cast it.")

    def on_host(*args: Any) -> list[Any]:
        return function(*jax.tree.map(numpy.asarray, args))

    def call(*args: Any) -> Any:
        shapes = [jax.ShapeDtypeStruct(*spec) for spec in specs]
        return jax.pure_callback(on_host, shapes, *args, vmap_method="sequential")

    def refuse(primals: Any, tangents: Any) -> None:
        raise unsupported("second-order gradients")

    guarded = jax.custom_jvp(call)
    guarded.defjvp(refuse)
    return list(guarded(*args))
