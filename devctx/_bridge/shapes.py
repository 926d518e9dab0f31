"""What a call's outputs will be like, for a compiler that has to know before the function runs."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from .._base.errors import DevctxError
from .._exchange.leaves import ATOMS
from .._exchange.options import Options
from . import template
from .call import Call
from .crossing import carrier
from .interface import Slot, Spec


def predict(call: Call, arrays: Sequence[Any]) -> list[Spec]:
    """Ask ``out_like``, or else run the callee without data. The arrays may be abstract."""
    if out_like := call.bridge.out_like:
        args, kwargs = call.arguments([*arrays, *call.constants])
        return [*map(Spec.of, call.results.unpack(out_like(*args, **kwargs), call.callee))]
    here, there = call.widths
    lend = carrier(Options(call.callee, readonly=True), there, call.callee)
    constants = [*map(lend, call.constants)]

    def function(*abstract: Any) -> list[Any]:
        args, kwargs = call.arguments([*abstract, *constants])
        outputs = call.results.unpack(call.bridge.fn(*args, **kwargs), call.callee)
        call.results.template = _without_data(call.results.template, (args, kwargs))
        return outputs

    try:
        if not call.autodiff:
            raise NotImplementedError(f"{call.bridge.framework} has no abstract arrays")
        found = call.autodiff.outline(function, [_cast(Spec.of(x), there) for x in arrays])
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise DevctxError(
            f"the bridge to {call.bridge.__name__} needs out_like: a compiler has to know the "
            f"outputs' shapes, and they could not be worked out ({reason})."
        ) from error
    return [_cast(spec, here) for spec in found]


def _cast(spec: Spec, widths: Any) -> Spec:
    return Spec(spec.shape, dict(widths).get(spec.dtype, spec.dtype))


def _without_data(results: Any, arguments: object) -> Any:
    """The template of a run without data, with nothing left in it that the run has made."""
    passed: set[int] = set()

    def note(leaf: Any, _: object) -> Any:
        passed.add(id(leaf))
        return leaf

    def take(leaf: Any, _: object) -> Any:
        if type(leaf) is Slot:
            return Slot(leaf.position)
        if type(leaf) in ATOMS or id(leaf) in passed:
            return leaf
        if isinstance(leaf, (enum.Enum, type, template.Unavailable)):
            return leaf
        return template.Unavailable(type(leaf).__name__)

    template.Flattening(note).template(arguments)
    slots = list(template.slots(results))
    for _ in range(2):  # A template's containers hold the old children, until they are rebuilt.
        results = template.Flattening(take).template(template.fill(results, slots))
    return results
