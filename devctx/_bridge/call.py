"""The callee's side of one call: running its functions on arrays that are already its own.

Unless the bridge is ``readonly``, the function gets *protected* inputs: a read-only view where its
framework has those, and otherwise a copy. After a forward pass, the copy is looked at for writes.
The result is taken apart by the template of the first one, so that a compiled program always finds
the arrays in the places that it was promised.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

from .._base.buffer import dtype_name
from .._base.errors import DevctxError, shorten
from .._base.framework import Framework
from .._base.locations import CPU, GPU
from .._base.registry import registry
from .._exchange.containers.kinds import PLAIN
from .._exchange.leaves import ATOMS
from . import interface, template
from .autodiffs import autodiff_of
from .interface import Pass, Pullback, Record, Slot, Spec, Tape, unsupported, wanted_of
from .reruns import Log
from .template import Tree, Unavailable

_ONLY = Slot(0)


class Bridge(interface.Bridge, Protocol):
    """What a call needs of its bridge."""

    fn: Callable[..., Any]
    readonly: bool
    vectorize: bool
    log: Log


class Results:
    """The template of what the function returns, once that is known. Mapped calls share it."""

    __slots__ = ("template",)

    def __init__(self) -> None:
        self.template: Any = None


class Callee:
    """In ``inputs``, the caller's arrays come first. Constants come last, and count from -1."""

    __slots__ = (
        "args",
        "batched",
        "bridge",
        "framework",
        "kwargs",
        "may_wait",
        "protect",
        "results",
        "waits_only_once",
        "watches_writes",
    )

    def __init__(
        self, bridge: Bridge, framework: Framework, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self.bridge, self.framework = bridge, framework
        #: The templates of the arguments.
        self.args, self.kwargs = args, kwargs
        self.results = Results()
        #: Under ``vmap``, whether each of the caller's arrays has a leading batch axis.
        self.batched: Sequence[bool] = ()
        trusted = bridge.readonly and not framework.keeps_readonly
        self.protect = _unchanged if trusted else framework._protect
        self.watches_writes = not (trusted or framework.keeps_readonly)
        #: Whether the host may wait for a GPU, to see if the function has written to an input.
        self.may_wait = True
        #: Whether that ends with the first run in which it has not.
        self.waits_only_once = False

    def mapped(self, batched: Sequence[bool]) -> Callee:
        """Return the same callee, for inputs of which these have a leading batch axis."""
        callee = copy.copy(self)
        callee.batched = batched
        return callee

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Call the function on protected inputs, and return the arrays in its result."""
        given = [*map(self.protect, inputs)]
        if not self.watches_writes:
            return self._call_on_batch(given)
        own = autodiff_of(self.framework)
        marking = None
        if own is not None:
            marking = own.marking_writes(given)
        with marking or nullcontext():
            outputs = self._call_on_batch(given)
        for before, after in zip(inputs, given, strict=True):
            if self._was_written(after, before):
                raise self.error(
                    "it wrote to one of its arguments, and the caller would not see that. "
                    "Return the new values, or write to a copy"
                )
        self.may_wait = not self.waits_only_once
        return outputs

    def _was_written(self, protected: Any, original: Any) -> bool:
        """Values are compared on the host, and elsewhere only if writes leave no mark."""
        framework = self.framework
        is_marked = framework._is_marked_as_written(protected)
        if is_marked:
            return True
        where = framework.locate(original)
        if where.kind != CPU.kind:
            if is_marked is False or not self.may_wait:
                return False
            if where.kind == GPU and registry.gpu.capturing(where.index):
                return False  # Nothing has run yet, and a wait would spoil the capture.
        return framework._differ(protected, original)

    def _call_on_batch(self, inputs: list[Any]) -> list[Any]:
        """A callee without a ``vmap`` of its own gets the batch axis, and has to give it back."""
        if not self.batched:
            return self._call(*inputs)
        if own := autodiff_of(self.framework):
            outputs = own.vmap(self._call, inputs, self.batched)
        else:
            outputs = self._call(*inputs)
        size = inputs[self.batched.index(True)].shape[0]
        for y in outputs:
            if tuple(y.shape[:1]) != (size,):
                raise self.error(
                    f"with vectorize=True, each output needs the batch's {size} examples along its "
                    f"first axis, and one has the shape {tuple(y.shape)}"
                )
        return outputs

    def _call(self, *inputs: Any) -> list[Any]:
        """The function's containers are rebuilt ones, so an array that it puts there is lost."""
        args, kwargs = self.arguments(inputs)
        rebuilt = []
        if not self.bridge.readonly:
            rebuilt += [args[n] for n, each in enumerate(self.args) if type(each) is Tree]
            rebuilt += [kwargs[key] for key, each in self.kwargs.items() if type(each) is Tree]
        before = _arrays_in_plain(rebuilt)
        result = self.bridge.fn(*args, **kwargs)
        if rebuilt and _arrays_in_plain(rebuilt).keys() - before.keys():
            raise self.error(
                "it put an array into a dict or a list that it was given, and the caller would not "
                "see that. Return the array, or change a copy of the container"
            )
        return self.unpack(result, "it")

    def record(self, inputs: list[Any], wanted: Sequence[int]) -> tuple[list[Any], Record]:
        """Run the function, and keep its graph for the wanted inputs."""
        outputs, pullback = self._vjp(self.run, inputs, wanted)
        return outputs, Record(pullback, wanted)

    def outline(self, specs: list[Spec], constants: list[Any]) -> list[Spec]:
        """The outputs' shapes and dtypes, from a run without data."""

        def function(*arrays: Any) -> list[Any]:
            args, kwargs = self.arguments([*arrays, *constants])
            is_new = self.results.template is None
            outputs = self.unpack(self.bridge.fn(*args, **kwargs), "it")
            if is_new:
                self.results.template = _without_data(self.results.template, (args, kwargs))
            return outputs

        try:
            if (own := autodiff_of(self.framework)) is None:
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
        pullback, places, grads = self._last_pass(record, inputs, count, passes)
        found = pullback(grads)
        return [found[places[position]] for position in passes[-1].wanted]

    def accumulate(
        self, record: Record, inputs: list[Any], count: int, passes: Sequence[Pass]
    ) -> None:
        """As `pull`, but add the gradients to those of the function's own parameters."""
        pullback, _, grads = self._last_pass(record, inputs, count, passes)
        assert isinstance(pullback, Tape)
        pullback.accumulate(grads)

    def _last_pass(
        self, record: Record, inputs: list[Any], count: int, passes: Sequence[Pass]
    ) -> tuple[Pullback, dict[int, int], Sequence[Any]]:
        """Return the last pass's graph, each array's place among its primals, and its gradients.

        Each earlier pass is differentiated in turn. The gradients that it was given become further
        primals of the next graph.
        """
        pullback, places = record.pullback, {each: n for n, each in enumerate(record.primals)}
        *earlier, last = passes
        for each in earlier:
            picked = [places[position] for position in each.wanted]
            pullback = pullback.derive(_grads(inputs, count, each), picked)
            for _ in range(sum(each.given)):
                places[count] = len(places)
                count += 1
        return pullback, places, _grads(inputs, count, last)

    def pull_by_hand(self, inputs: list[Any], count: int, passes: Sequence[Pass]) -> list[Any]:
        """As `pull`, through ``backward=``. Any further pass is by autodiff of that function."""
        if len(passes) == 1:
            return self._by_hand(inputs, count, passes[0])
        if autodiff_of(self.framework) is None:
            name = self.framework.name
            raise unsupported(
                f"forward mode or second-order gradients through {name}, which has no autodiff"
            )
        first, *others = passes
        start = count + sum(first.given)
        primals = wanted_of(others, start)
        _, pullback = self._vjp(lambda xs: self._by_hand(xs, count, first), inputs, primals)
        return self.pull(Record(pullback, primals), inputs, start, others)

    def _vjp(
        self, function: Callable[[list[Any]], list[Any]], inputs: list[Any], wanted: Sequence[int]
    ) -> tuple[list[Any], Pullback]:
        """Run a function of all the inputs under autodiff, with only the wanted ones as primals."""

        def of_primals(*primals: Any) -> list[Any]:
            merged = list(inputs)
            for position, primal in zip(wanted, primals, strict=True):
                merged[position] = primal
            return function(merged)

        own = autodiff_of(self.framework)
        assert own
        return own.vjp(of_primals, [inputs[position] for position in wanted])

    def arguments(
        self, inputs: Sequence[Any], protect: Callable[[Any], Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The function's ``args`` and ``kwargs``, with the inputs in their places."""
        protect = protect or _unchanged
        args = []
        for each in self.args:
            if type(each) is Slot:
                args.append(protect(inputs[each.position]))
            else:
                args.append(template.fill(each, inputs, protect))
        if not self.kwargs:
            return args, self.kwargs
        return args, {key: template.fill(x, inputs, protect) for key, x in self.kwargs.items()}

    def unpack(self, result: Any, who: str) -> list[Any]:
        """The arrays in a result, in the order of ``results`` if its structure is known."""
        if self.results.template is None and registry.owners.get(type(result)) is self.framework:
            self.results.template = _ONLY
            return [result]
        return self._unpack_tree(result, who)

    def _unpack_tree(self, result: Any, who: str) -> list[Any]:
        """The first result sets the template. Any later one has to match it."""
        arrays: list[Any] = []

        def take(leaf: Any, _: object = None) -> Any:
            array = self.framework.adopt(leaf)
            if not _is_array(array):
                return leaf
            arrays.append(array)
            return Slot(len(arrays) - 1)

        if self.results.template is None:
            self.results.template = template.Flattening(take).template(result)
            return arrays
        source = "out_like" if self.bridge.out_like else "its first run"
        for path, slot, leaf in self._pairs(self.results.template, result, source, "the result"):
            if (slot is None) != (leaf is None):
                raise self.error(f"{source} and fn disagree on whether the result{path} is None")
            if type(slot) is Slot:
                take(self._array(leaf, f"what {who} returned"))
            elif _is_array(leaf) or (type(slot) in ATOMS and slot != leaf):
                raise self.error(
                    f"the result{path} was {shorten(slot)} when the call was traced, and is now "
                    f"{shorten(leaf)}. Compiled code can only get a changing value as an array"
                )
        return arrays

    def _by_hand(self, inputs: list[Any], count: int, of: Pass) -> list[Any]:
        """`_hand_written`, through the callee's ``vmap`` if this call is for a batch."""
        own = None
        if self.batched:
            own = autodiff_of(self.framework)
        if own is None:
            return self._hand_written(inputs, count, of)
        batched = [*self.batched, *[True] * sum(of.given)]
        return own.vmap(lambda *xs: self._hand_written([*xs], count, of), inputs, batched)

    def _hand_written(self, inputs: list[Any], count: int, of: Pass) -> list[Any]:
        """Call ``backward=``, and check each gradient against its input."""
        assert self.bridge.backward
        args, kwargs = self.arguments(inputs, self.protect)
        if self.results.template is _ONLY and of.given[0]:
            grad_out = self.protect(inputs[count])
        else:
            grad_out = template.fill(self.results.template, _grads(inputs, count, of), self.protect)
        result = self.bridge.backward(grad_out, *args, **kwargs)
        result = result if isinstance(result, (tuple, list)) else (result,)
        if len(result) != len(args):
            problem = f"{len(result)}, against {len(args)} for the inputs"
            raise self.error(f"backward has the wrong count: {problem}")
        found: dict[int, tuple[object, Any]] = {}
        for number, argument in enumerate(self.args):
            if type(argument) is Slot:
                found[argument.position] = number, result[number]
            elif type(argument) is Tree:
                pairs = self._pairs(argument, result[number], "the inputs", f"backward[{number}]")
                found |= {x.position: (f"{number}{at}", g) for at, x, g in pairs if type(x) is Slot}
        checked = []
        for position in of.wanted:
            if position not in found:
                problem = (
                    "backward covers the positional inputs, and a keyword one needs a gradient"
                )
                raise self.error(problem)
            name, grad = found[position]
            x = inputs[position]
            plain = type(grad) is type(x) and grad.shape == x.shape and grad.dtype == x.dtype
            if not plain and grad is not None:
                what = f"backward's gradient for input {name}"
                grad = self._cast_like(self._array(grad, what), x)
                self.compare(Spec.of(grad), what, Spec.of(x), "the input")
            checked.append(grad)
        return checked

    def _pairs(self, expected: Any, tree: Any, first: str, second: str) -> list[Any]:
        """`template.pairs`, with an error that calls the two sides ``first`` and ``second``."""
        try:
            return list(template.pairs(expected, tree))
        except template.Mismatch as error:
            path, what, one, other = error.args
            problem = f"{second}{path} has the wrong {what}: {other}, against {one} for {first}"
            raise self.error(problem) from None

    def _array(self, leaf: Any, what: str) -> Any:
        """Return a leaf of what the user's function gave as an array, or raise."""
        leaf = self.framework.adopt(leaf)
        if not _is_array(leaf):
            raise self.error(f"{what} holds {shorten(leaf)}, which is not an array")
        return leaf

    def _cast_like(self, grad: Any, x: Any) -> Any:
        """A floating-point gradient in its input's dtype. Any other is left for the check."""
        old, new = dtype_name(grad.dtype), dtype_name(x.dtype)
        if old == new or not ("float" in old or ("complex" in old and "complex" in new)):
            return grad
        result = self.framework.cast_array(grad, new)
        return grad if result is None else result

    def compare(self, found: Spec, what: str, right: Spec, whose: str) -> None:
        """Raise if a shape or a dtype is not the right one, and say which of the two it is."""
        for field, mine, theirs in zip(Spec._fields, found, right, strict=True):
            if mine != theirs:
                problem = f"{what} has the wrong {field}: {mine}, where {whose} has {theirs}"
                raise self.error(problem)

    def error(self, problem: str) -> DevctxError:
        return DevctxError(f"the bridge to {self.bridge.__name__}: {problem}.")


def _grads(inputs: Sequence[Any], start: int, of: Pass) -> Sequence[Any]:
    """A pass's gradients, which begin at ``start``, with None for each that it is not given."""
    return interface.with_gaps(inputs[start:], of.given)


def _arrays_in_plain(containers: list[Any]) -> dict[int, Any]:
    """Return by their ids the arrays in nested dicts, lists and tuples."""
    arrays, waiting, seen = {}, list(containers), set()
    while waiting:
        node = waiting.pop()
        if registry.owner(type(node)):
            arrays[id(node)] = node
        elif isinstance(node, PLAIN) and id(node) not in seen:
            seen.add(id(node))
            waiting += node.values() if isinstance(node, dict) else node
    return arrays


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, (type, str, bytes))


def _without_data(results: Any, arguments: object) -> Any:
    """The template of a run without data, with nothing left in it that the run has made."""
    passed: set[int] = set()

    def note(leaf: Any, _: object) -> Any:
        passed.add(id(leaf))
        return leaf

    template.Flattening(note).template(arguments)

    def take(leaf: Any, _: object) -> Any:
        if type(leaf) is Slot:
            return Slot(leaf.position)
        is_constant = (
            type(leaf) in ATOMS
            or isinstance(leaf, (enum.Enum, type, Unavailable))
            or id(leaf) in passed
        )
        if is_constant:
            return leaf
        return Unavailable(type(leaf).__name__)

    slots = list(template.slots(results))
    for _ in range(2):  # A template's containers hold the old children, until they are rebuilt.
        results = template.Flattening(take).template(template.fill(results, slots))
    return results


def _unchanged(x: Any) -> Any:
    return x
