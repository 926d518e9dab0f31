"""The callee's side of one call: running its functions on arrays that are already its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._catalog.registry import registry
from .._containers import template as structure
from .._containers.template import Tree
from .._errors import DevctxError, shorten
from ..plugin import Framework, autodiff
from ..plugin.autodiff import Pass, Pullback, Record, Slot, Spec, unsupported, wanted_of

_ONLY = Slot(0)


class Bridge(autodiff.Bridge, Protocol):
    """What a call needs of its bridge."""

    fn: Callable[..., Any]
    backward: Callable[..., Any] | None
    readonly: bool


class Callee:
    """In ``inputs``, the caller's arrays come first. Constants come last, and count from -1."""

    __slots__ = ("args", "bridge", "framework", "kwargs", "protect", "results")

    def __init__(
        self, bridge: Bridge, framework: Framework, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self.bridge, self.framework = bridge, framework
        #: The templates of the arguments, and of what the function returns once that is known.
        self.args, self.kwargs = args, kwargs
        self.results: Any = None
        trusted = bridge.readonly and not framework.keeps_readonly
        self.protect = _unchanged if trusted else framework.protect

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        args, kwargs = self.arguments(inputs, self.protect)
        return self.unpack(self.bridge.fn(*args, **kwargs), "it")

    def record(self, inputs: list[Any], wanted: Sequence[int]) -> tuple[list[Any], Record]:
        outputs, pullback = self._vjp(self.run, inputs, wanted)
        return outputs, Record(pullback, wanted)

    def outline(self, specs: list[Spec], constants: list[Any]) -> list[Spec]:
        def function(*arrays: Any) -> list[Any]:
            args, kwargs = self.arguments([*arrays, *constants])
            return self.unpack(self.bridge.fn(*args, **kwargs), "it")

        try:
            if (own := self.framework.autodiff()) is None:
                raise NotImplementedError(f"{self.framework.name} has no abstract arrays")
            return own.outline(function, specs)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise DevctxError(
                f"the bridge to {self.bridge.__name__} needs out_like: a compiler has to know the "
                f"outputs' shapes, and they could not be worked out ({reason})."
            ) from error

    def pull(
        self, record: Record, inputs: list[Any], count: int, passes: Sequence[Pass]
    ) -> list[Any]:
        """The last pass's gradients. Each pass's own come after the first ``count`` inputs."""
        pullback, places = record.pullback, {each: n for n, each in enumerate(record.primals)}
        *earlier, last = passes
        for each in earlier:
            picked = [places[position] for position in each.wanted]
            pullback = pullback.derive(_grads(inputs, count, each), picked)
            for _ in range(sum(each.given)):
                places[count], count = len(places), count + 1
        found = pullback(_grads(inputs, count, last))
        return [found[places[position]] for position in last.wanted]

    def pull_by_hand(self, inputs: list[Any], count: int, passes: Sequence[Pass]) -> list[Any]:
        """As `pull`, through ``backward=``. Any further pass is by autodiff of that function."""
        if len(passes) == 1:
            return self._hand_written(inputs, count, passes[0])
        if self.framework.autodiff() is None:
            name = self.framework.name
            raise unsupported(f"second-order gradients through {name}, which has no autodiff")
        first, *others = passes
        primals = wanted_of(others, start := count + sum(first.given))
        _, pullback = self._vjp(lambda xs: self._hand_written(xs, count, first), inputs, primals)
        return self.pull(Record(pullback, primals), inputs, start, others)

    def _vjp(
        self, function: Callable[[list[Any]], list[Any]], inputs: list[Any], wanted: Sequence[int]
    ) -> tuple[list[Any], Pullback]:
        def of_primals(*primals: Any) -> list[Any]:
            merged = list(inputs)
            for position, primal in zip(wanted, primals, strict=True):
                merged[position] = primal
            return function(merged)

        own = self.framework.autodiff()
        assert own
        return own.vjp(of_primals, [inputs[position] for position in wanted])

    def arguments(
        self, inputs: Sequence[Any], protect: Callable[[Any], Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        args, protect = [], protect or _unchanged
        for each in self.args:
            if type(each) is Slot:
                args.append(protect(inputs[each.position]))
            else:
                args.append(structure.fill(each, inputs, protect))
        if not self.kwargs:
            return args, self.kwargs
        return args, {key: structure.fill(x, inputs, protect) for key, x in self.kwargs.items()}

    def unpack(self, result: Any, who: str) -> list[Any]:
        """The arrays in a result, in the order of ``results`` if its structure is known."""
        if self.results is None and registry.owners.get(type(result)) is self.framework:
            self.results = _ONLY
            return [result]
        return self._unpack_tree(result, who)

    def _unpack_tree(self, result: Any, who: str) -> list[Any]:
        arrays: list[Any] = []

        def take(leaf: Any, _: object = None) -> Any:
            if leaf is None:
                return None
            arrays.append(self._array(leaf, f"what {who} returned"))
            return Slot(len(arrays) - 1)

        if self.results is None:
            self.results = structure.Flattening(take).template(result)
            return arrays
        for path, slot, leaf in self._pairs(self.results, result, "out_like", "the result"):
            if type(slot) is Slot and leaf is not None:
                take(leaf)
            elif type(slot) is Slot or (slot is None and leaf is not None):
                raise self.error(f"out_like and fn disagree on whether the result{path} is None")
        return arrays

    def _hand_written(self, inputs: list[Any], count: int, of: Pass) -> list[Any]:
        assert self.bridge.backward
        args, kwargs = self.arguments(inputs, self.protect)
        if self.results is _ONLY and of.given[0]:
            grad_out = self.protect(inputs[count])
        else:
            grad_out = structure.fill(self.results, _grads(inputs, count, of), self.protect)
        result = self.bridge.backward(grad_out, *args, **kwargs)
        result = result if isinstance(result, (tuple, list)) else (result,)
        if len(result) != len(args):
            problem = f"{len(result)}, against {len(args)} for the inputs"
            raise self.error(f"backward has the wrong count: {problem}")
        found: dict[int, tuple[object, Any]] = {}
        for number, template in enumerate(self.args):
            if type(template) is Slot:
                found[template.position] = number, result[number]
            elif type(template) is Tree:
                pairs = self._pairs(template, result[number], "the inputs", f"backward[{number}]")
                found |= {x.position: (f"{number}{at}", g) for at, x, g in pairs if type(x) is Slot}
        checked = []
        for position in of.wanted:
            if position not in found:
                problem = (
                    "backward covers the positional inputs, and a keyword one needs a gradient"
                )
                raise self.error(problem)
            (name, grad), x = found[position], inputs[position]
            plain = type(grad) is type(x) and grad.shape == x.shape and grad.dtype == x.dtype
            if not plain and grad is not None:
                grad = self._array(grad, what := f"backward's gradient for input {name}")
                self.compare(Spec.of(grad), what, Spec.of(x), "the input")
            checked.append(grad)
        return checked

    def _pairs(self, template: Any, tree: Any, first: str, second: str) -> list[Any]:
        try:
            return list(structure.pairs(template, tree))
        except structure.Mismatch as error:
            path, what, one, other = error.args
            problem = f"{second}{path} has the wrong {what}: {other}, against {one} for {first}"
            raise self.error(problem) from None

    def _array(self, leaf: Any, what: str) -> Any:
        leaf = self.framework.adopt(leaf)
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise self.error(f"{what} holds {shorten(leaf)}, which is not an array")
        return leaf

    def compare(self, found: Spec, what: str, right: Spec, whose: str) -> None:
        for field, mine, theirs in zip(Spec._fields, found, right, strict=True):
            if mine != theirs:
                problem = f"{what} has the wrong {field}: {mine}, where {whose} has {theirs}"
                raise self.error(problem)

    def error(self, problem: str) -> DevctxError:
        return DevctxError(f"the bridge to {self.bridge.__name__}: {problem}.")


def _grads(inputs: Sequence[Any], start: int, of: Pass) -> Sequence[Any]:
    given = iter(inputs[start:])
    return [next(given) if present else None for present in of.given]


def _unchanged(x: Any) -> Any:
    return x
