"""One call of a bridge: carrying arrays to the callee and back, forward and backward."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from .._blocks.device import Guard, device_at, device_guard
from .._catalog.registry import registry
from .._errors import DevctxError, shorten
from .._exchange.foreign import source_of
from .._exchange.routes import landing_place
from .._sharing import stream
from ..plugin import ANY, CPU, Framework, Location, Stream, autodiff
from ..plugin.autodiff import Pullback, Slot, Spec, mismatch
from . import trees
from .carry import Footprint, Narrowing, carry


class Bridge(autodiff.Bridge, Protocol):
    """What a call needs of its bridge."""

    fn: Callable[..., Any]
    framework: str
    backward: Callable[..., Any] | None
    readonly: bool


class Call:
    """The implementation of `devctx.plugin.autodiff.Call`, which describes its methods."""

    def __init__(self, bridge: Bridge, caller: Framework, inputs: Any, results: Any = None) -> None:
        self.bridge, self.caller, self.inputs, self.results = bridge, caller, inputs, results
        self.callee = registry.framework(bridge.framework)
        #: Where the callee runs, fixed by the forward pass.
        self.site: Location | None = None
        self.via_host, self.narrowing = False, Narrowing.of(caller)

    def on_host(self) -> Call:
        self.site = self.site or landing_place(self.callee, self.caller.current() or CPU)
        call = copy.copy(self)
        call.caller, call.via_host = registry.framework("numpy"), True
        return call

    def pack(self, outputs: Sequence[Any]) -> Any:
        return _fill(self.results, outputs)

    def predict(self, arrays: Sequence[Any]) -> list[Spec]:
        assert self.bridge.out_like
        args, kwargs = _fill(self.inputs, arrays)
        self.results = None
        return list(map(Spec.of, self._unpack(self.bridge.out_like(*args, **kwargs), "out_like")))

    def forward(
        self, arrays: Sequence[Any], wanted: Sequence[int] = (), expected: list[Spec] | None = None
    ) -> tuple[list[Any], Pullback | None]:
        origin, guard = self._place(arrays)
        with guard:
            if wanted:  # Nothing watches other frameworks' arrays until the backward pass.
                self.inputs = trees.map_leaves(lambda x: self._constant(x, True), self.inputs)
            inputs = list(map(self._lend, arrays))
            outputs, pullback = self._run(inputs, wanted)
            # The pullback may read the outputs, and the caller may write to what it is given.
            outputs = self._hand_back(outputs, [origin] * len(outputs), inputs, bool(pullback))
        if expected is not None:
            for n, (spec, y) in enumerate(zip(expected, outputs, strict=True)):
                self._fail(mismatch(spec, f"out_like's array {n}", Spec.of(y), "the output"))
        return outputs, pullback

    def backward(
        self,
        arrays: Sequence[Any],
        wanted: Sequence[int],
        grads: Sequence[Any],
        pullback: Pullback | None = None,
    ) -> list[Any]:
        if not (self.bridge.backward or self.callee.autodiff()):
            self._fail(f"{self.callee.name} has no autodiff, so bridge() needs backward=")
        with self._place(arrays)[1]:
            given = [None if grad is None else self._lend(grad) for grad in grads]
            inputs = [] if pullback else list(map(self._lend, arrays))
            if self.bridge.backward:
                found = self._hand_written(inputs, wanted, given)
            else:
                pullback = pullback or self._run(inputs, wanted)[1]
                assert pullback
                found = list(pullback(given))
            return self._hand_back(found, [self._locate(arrays[i]) for i in wanted], inputs + given)

    def _locate(self, array: Any) -> Location:
        where = self.caller.locate(array)
        return where._replace(index=0) if where.index == ANY else where

    def _place(self, arrays: Sequence[Any]) -> tuple[Location, AbstractContextManager[Any]]:
        """The arguments' device, and the callee's block there."""
        origin = next((where for where in map(self._locate, arrays) if where != CPU), CPU)
        self.site = self.site or landing_place(self.callee, origin)
        guard = _guard(self.site, self.callee.name)
        if origin.kind == registry.gpu.kind and origin == self.site:
            if captured := registry.gpu.capturing(origin.index).get(self.caller.name):
                return origin, _in_capture(guard, captured)
        return origin, guard

    def _lend(self, x: Any, copy: bool | None = None) -> Any:
        """The callee's view of an array, which only devctx's own code may hold unprotected."""
        where = self.site if self.via_host else None
        return carry(x, self.callee, Narrowing.of(self.callee), where, readonly=True, copy=copy)

    def _constant(self, leaf: Any, copy: bool | None = None) -> Any:
        """For the callee, an argument that is an array of some framework other than the caller."""
        source = None if type(leaf) is Slot else source_of(leaf)
        if source and source.requires_grad(leaf):
            self._fail(f"both {self.caller.name} and {source.name} arguments need gradients")
        return self._lend(leaf, None if source.immutable else copy) if source else leaf

    def _protect(self, x: Any) -> Any:
        trusted = self.bridge.readonly and not self.callee.keeps_readonly
        return x if x is None or trusted else self.callee.protect(x)

    def _arguments(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def prepare(leaf: Any) -> Any:
            if type(leaf) is Slot:
                return self._protect(inputs[leaf.position])
            return self._protect(self._constant(leaf)) if source_of(leaf) else leaf

        args, kwargs = trees.map_leaves(prepare, self.inputs)
        return args, kwargs

    def _run(self, inputs: list[Any], wanted: Sequence[int]) -> tuple[list[Any], Pullback | None]:
        def function(*primals: Any) -> list[Any]:
            merged = list(inputs)
            for position, primal in zip(wanted, primals, strict=False):
                merged[position] = primal
            args, kwargs = self._arguments(merged)
            return self._unpack(self.bridge.fn(*args, **kwargs), "it")

        own = None if self.bridge.backward or not wanted else self.callee.autodiff()
        if own is None:
            return function(), None
        return own.vjp(function, [inputs[i] for i in wanted])

    def _unpack(self, result: Any, who: str) -> list[Any]:
        """The arrays in a result, in the order of ``results`` if its structure is known."""
        arrays: list[Any] = []
        if self.results is not None:
            for path, slot, leaf in self._pairs(self.results, result, "out_like", "the result"):
                if (slot is None) != (leaf is None):
                    self._fail(f"out_like and fn disagree on whether the result{path} is None")
                if leaf is not None:
                    arrays.append(self._array(leaf, f"what {who} returned"))
            return arrays

        def take(leaf: Any) -> Any:
            if leaf is None:
                return None
            arrays.append(self._array(leaf, f"what {who} returned"))
            return Slot(len(arrays) - 1)

        self.results = trees.map_leaves(take, result)
        return arrays

    def _pairs(self, template: Any, tree: Any, first: str, second: str) -> list[trees.Pair]:
        try:
            return list(trees.pairs(template, tree))
        except trees.Mismatch as error:
            path, what, one, other = error.args
            problem = f"{second}{path} has the wrong {what}: {other}, against {one} for {first}"
            raise self._error(problem) from None

    def _array(self, leaf: Any, what: str) -> Any:
        leaf = self.callee.adopt(leaf)
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            self._fail(f"{what} holds {shorten(leaf)}, which is not an array")
        return leaf

    def _hand_written(
        self, inputs: list[Any], wanted: Sequence[int], grads: list[Any]
    ) -> list[Any]:
        assert self.bridge.backward
        args, kwargs = self._arguments(inputs)
        result = self.bridge.backward(self.pack(list(map(self._protect, grads))), *args, **kwargs)
        result, found = result if isinstance(result, (tuple, list)) else [result], {}
        for path, slot, grad in self._pairs(self.inputs[0], result, "the inputs", "backward"):
            if type(slot) is Slot and slot.position in wanted:
                if grad is not None:
                    what = f"backward's gradient for input {path[1:].replace(']', '', 1)}"
                    grad, given = self._array(grad, what), inputs[slot.position]
                    self._fail(mismatch(Spec.of(grad), what, Spec.of(given), "the input"))
                found[slot.position] = grad
        if len(found) < len(wanted):
            self._fail("backward covers the positional inputs, and a keyword one needs a gradient")
        return [found[position] for position in wanted]

    def _hand_back(
        self, results: list[Any], places: list[Location], lent: list[Any], kept: bool = False
    ) -> list[Any]:
        """To the caller, sharing only memory that nothing else in this call has."""
        # An immutable callee's arrays are read-only, so they are copied for whoever could write.
        aliasing = not (self.callee.immutable or self.caller.immutable)
        footprint, handed = Footprint(), []
        for x in lent if aliasing and not kept else ():
            footprint.add(x)
        for result, where in zip(results, places, strict=True):
            if result is not None:
                copy = aliasing and (kept or not footprint.add(result))
                result = carry(result, self.caller, self.narrowing, where, copy=copy or None)
            handed.append(result)
        return handed

    def _error(self, problem: str) -> DevctxError:
        return DevctxError(f"the bridge to {self.bridge.__name__}: {problem}.")

    def _fail(self, problem: str | None) -> None:
        if problem:
            raise self._error(problem)


def _fill(template: Any, arrays: Sequence[Any]) -> Any:
    return trees.map_leaves(lambda x: arrays[x.position] if type(x) is Slot else x, template)


@contextmanager
def _in_capture(guard: Guard, captured: Stream) -> Iterator[None]:
    """The callee's block, with its work recorded in the graph that the caller is capturing."""
    with guard, stream(captured):
        yield


@functools.cache
def _guard(where: Location, framework: str) -> Guard:
    return device_guard(device_at(where), frameworks=[framework])
