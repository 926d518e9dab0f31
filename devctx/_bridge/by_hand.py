"""The derivatives that a user has written: ``backward=`` and ``adjoint=``."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from .._base.buffer import dtype_name
from .._base.framework import Framework
from .call import Call
from .interface import Pullback, Slot, Spec, presence, unsupported, with_gaps, without_gaps
from .results import Results
from .template import fill


def vjp(
    call: Call, function: Any, inputs: Sequence[Any], wanted: Sequence[int]
) -> tuple[list[Any], Pullback]:
    """Run a function of all the inputs under autodiff, with only the wanted ones as primals."""
    if not call.autodiff:
        name = call.callee.name
        raise unsupported(
            f"forward mode or second-order gradients through {name}, which has no autodiff"
        )

    def of_primals(*primals: Any) -> Any:
        merged = list(inputs)
        for position, primal in zip(wanted, primals, strict=True):
            merged[position] = primal
        return function(*merged)

    return call.autodiff.vjp(of_primals, [inputs[position] for position in wanted])


class Backward:
    """``backward=`` as a `Pullback`. Any further order is by autodiff of that function."""

    def __init__(
        self, call: Call, batched: Sequence[bool], inputs: Sequence[Any], primals: Sequence[int]
    ) -> None:
        self.call, self.batched, self.inputs, self.primals = call, batched, inputs, primals

    def __call__(self, cotangents: Sequence[Any]) -> list[Any]:
        given = without_gaps(cotangents)
        batched = self.batched and [True] * len(given) + [*self.batched]

        def one(*arrays: Any) -> list[Any]:
            own = with_gaps(arrays, presence(cotangents))
            return backward(self.call, own, arrays[len(given) :], self.primals)

        return self.call.over(batched, one, [*given, *self.inputs])

    def derive(self, cotangents: Sequence[Any], picked: Sequence[int]) -> Pullback:
        count, given = len(self.inputs), without_gaps(cotangents)
        wanted = [self.primals[n] for n in picked]

        def function(*arrays: Any) -> list[Any]:
            inner = Backward(self.call, self.batched, arrays[:count], wanted)
            return inner(with_gaps(arrays[count:], presence(cotangents)))

        primals = [*self.primals, *range(count, count + len(given))]
        return vjp(self.call, function, [*self.inputs, *given], primals)[1]


def backward(
    call: Call, cotangents: Sequence[Any], inputs: Sequence[Any], wanted: Sequence[int]
) -> list[Any]:
    """Call ``backward=``, and return the wanted cotangents, each checked against its input."""
    args, kwargs = call.arguments(call.protect(inputs))
    protected = [None if x is None else call.protect([x])[0] for x in cotangents]
    rule: Any = call.bridge.backward
    # One that is written as a method takes the instance first, and gives no gradient for it.
    start = int(type(rule) is FunctionType and rule.__code__.co_varnames[:1] == ("self",))
    # A Python number has no cotangent, and its own value must not pass for one.
    grad_out = fill(call.results.template, protected, (float, complex))
    result = rule(*args[:start], grad_out, *args[start:], **kwargs)
    result = [None] * start + one_for_each(call.results, result, len(args) - start)
    found: dict[int, tuple[str, Any]] = {}
    for number, argument in enumerate(call.args):
        what = f"backward's gradient for input {number}"
        for place, slot, x in call.results.pairs(argument, result[number], "the input", what):
            if type(slot) is Slot:
                found[slot.position] = place, x
    if not found.keys() >= set(wanted):
        raise call.error("backward covers positional inputs, and a keyword one needs a gradient")
    return [
        None if found[n][1] is None else conform(call.results, call.callee, *found[n], inputs[n])
        for n in wanted
    ]


def one_for_each(results: Results, gradients: Any, count: int) -> list[Any]:
    """Return what ``backward=`` gave as a list, which has to have one entry for each input."""
    if not isinstance(gradients, (tuple, list)):
        gradients = (gradients,)
    if len(gradients) != count:
        problem = f"{len(gradients)}, against {count} for the inputs"
        raise results.error(f"backward has the wrong count: {problem}")
    return list(gradients)


def linear(call: Call, function: Any, batched: Sequence[bool], like: Spec, *inputs: Any) -> Any:
    """Apply a linear function or its adjoint to a tangent or a cotangent.

    A real input of a complex operator has the real part as its cotangent, as it does in torch.
    """

    def one(*arrays: Any) -> list[Any]:
        args, kwargs = call.arguments(arrays)
        return [call.results.array(function(*args, **kwargs), call.callee, "adjoint's result")]

    (x,) = call.over(batched, one, call.protect(inputs))
    if "complex" in dtype_name(x.dtype) and "complex" not in like.dtype:
        x = x.real() if callable(x.real) else x.real
    return conform(call.results, call.callee, "adjoint's result", x, like)


def conform(results: Results, callee: Framework, what: str, x: Any, like: Any) -> Any:
    """Return a cotangent in its input's dtype if it is a floating-point one, or else raise."""
    if type(x) is type(like) and x.shape == like.shape and x.dtype == like.dtype:
        return x
    x = results.array(x, callee, what)
    old, new = dtype_name(x.dtype), dtype_name(like.dtype)
    if old != new and ("float" in old or ("complex" in old and "complex" in new)):
        if (cast := callee.cast_array(x, new)) is not None:
            x = cast
    results.compare(Spec.of(x), what, Spec.of(like), "the input")
    return x
