"""A call as an operation on the caller's arrays. Its derivatives and its batches are ops too.

A backward pass is a function of the inputs and the cotangents, so a backward pass through it gives
the next order. It is also linear in the cotangents, so that a backward pass through it for those
alone is forward mode. Every derivative is therefore a list of passes over the callee's one graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from .._base.locations import CPU
from .._exchange.places import one_device
from . import by_hand
from .call import Call
from .interface import Pullback, Spec, differentiable, with_gaps

_UNWATCHED = nullcontext()
#: In a distributed program, the parameters that have had a forward pass since their last gradient.
_awaiting: set[int] = set()


class Graph(NamedTuple):
    """What a forward pass leaves for its derivatives."""

    pullback: Any
    #: The positions of its primals among the arrays.
    primals: Sequence[int]
    #: The function's own trainable parameters, if they were looked for.
    parameters: set[int] | None = None


class Pass(NamedTuple):
    """A derivative of the function, or of the pass before it."""

    #: The positions of the arrays that it is with respect to.
    wanted: Sequence[int]
    #: For each output of what it goes through, whether that takes part.
    given: Sequence[bool]
    #: In forward mode, what those outputs are like. It then takes tangents, and not cotangents.
    pushes: tuple[Spec, ...] = ()


class Op(NamedTuple):
    """The function if there are no ``passes``, and otherwise the last of them.

    Its arrays are the function's, and then those that each pass is given. The derivatives of a
    linear function are that function or its adjoint, and have no passes.
    """

    call: Call
    passes: tuple[Pass, ...] = ()
    #: Under ``vmap``, whether each of the function's arrays has a leading batch axis.
    batched: tuple[bool, ...] = ()
    #: For a linear function's derivative, what its result is like, and whether it is the adjoint.
    like: Spec | None = None
    is_adjoint: bool = False
    #: Whether this backward pass also adds to the gradients of the function's own parameters.
    trains: bool = False

    @property
    def is_derivative(self) -> bool:
        return bool(self.passes or self.like)

    @property
    def may_have_parameters(self) -> bool:
        return self.call.has_graph and self.call.autodiff.has_parameters  # type: ignore[union-attr]

    def residuals(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """The arrays that its derivatives take first, and that the caller therefore has to save."""
        return () if self.call.bridge.is_linear else arrays

    def vjp(
        self, wanted: Sequence[int], given: Sequence[bool], like: Spec, trains: bool = False
    ) -> Op:
        """From the residuals and the given outputs' cotangents, to the wanted arrays' cotangents.

        ``like`` is that of its first array, which a linear function does not save.
        """
        if self.call.bridge.is_linear:
            return Op(self.call, (), self.batched, like, not self.is_adjoint)
        return Op(self.call, (*self.passes, Pass(wanted, given)), self.batched, trains=trains)

    def jvp(self, wanted: Sequence[int], outputs: Sequence[Spec]) -> Op:
        """From the residuals and the wanted arrays' tangents, to those of the inexact outputs."""
        if self.call.bridge.is_linear:
            return self._replace(like=outputs[0])
        given = [differentiable(y.dtype) for y in outputs]
        last = Pass(wanted, given, tuple(compress(outputs, given)))
        return Op(self.call, (*self.passes, last), self.batched)

    def mapped(self, batched: Sequence[bool], size: int, wanted: Sequence[int]) -> Op | None:
        """The op for a whole batch, or None if each example needs a call of its own.

        One call would sum the examples' cotangents for a wanted array that they share. The caller
        has to give every tangent and cotangent the batch's axis.
        """
        mask = tuple(batched[: self.count(batched)])
        if self.batched or not (self.call.bridge.vectorize and any(mask)):
            return None
        if not all(mask[position] for position in (*wanted, *self.primals(len(mask)))):
            return None
        passes = [x._replace(pushes=tuple(y.times(size) for y in x.pushes)) for x in self.passes]
        like = self.like and self.like.times(size)
        return self._replace(passes=tuple(passes), batched=mask, like=like)

    def count(self, arrays: Sequence[Any]) -> int:
        """How many of its arrays are the function's."""
        count = len(arrays)
        for each in self.passes:
            count -= len(each.wanted) if each.pushes else sum(each.given)
        return count

    def primals(self, count: int) -> list[int]:
        """The positions among the function's ``count`` arrays that any pass wants."""
        return sorted({n for each in self.passes for n in each.wanted if n < count})

    def specs(self, arrays: Sequence[Any]) -> Sequence[Spec]:
        """What a derivative's results are like."""
        if self.like:
            return [self.like]
        last = self.passes[-1]
        return last.pushes or [Spec.of(arrays[position]) for position in last.wanted]

    def or_zeros(
        self, found: Sequence[Any], arrays: Sequence[Any], zeros: Callable[[Spec], Any]
    ) -> list[Any]:
        """A derivative's results with zeros in place of None, for a node that must give arrays."""
        both = zip(found, self.specs(arrays), strict=True)
        return [zeros(spec) if x is None else x for x, spec in both]

    def forward(
        self,
        arrays: Sequence[Any],
        wanted: Sequence[int] = (),
        trainable: bool = False,
        watching: AbstractContextManager[object] = _UNWATCHED,
    ) -> tuple[list[Any], Graph | None]:
        """Run the function, and keep its graph for the wanted positions.

        If it is ``trainable``, the graph is also kept for any parameters of its own. The user's
        code, and nothing else, runs in the ``watching`` block.
        """
        crossing = self.call.crossing or self.call.cross(arrays)
        return crossing.run(self._forward, arrays, wanted, trainable, watching)

    def _forward(
        self, arrays: Sequence[Any], wanted: Sequence[int], trainable: bool, watching: Any
    ) -> tuple[list[Any], Graph | None]:
        call, graph = self.call, None
        records = call.has_graph and bool(wanted or trainable)
        inputs = call.lend(arrays, records, is_kept=bool(wanted or trainable))
        with watching:
            if records:
                outputs, pullback = by_hand.vjp(
                    call, partial(call.run, self.batched), inputs, wanted
                )
                graph = Graph(pullback, wanted, self._parameters(pullback) if trainable else None)
            else:
                outputs = call.run(self.batched, *inputs)
        return [*map(call.crossing.give_back, outputs)], graph

    def derivative(self, arrays: Sequence[Any], graph: Graph | None) -> list[Any]:
        """Run a derivative, which may give None for zeros. `reruns` can stand in for a graph."""
        crossing = self.call.crossing or self.call.cross(arrays)
        return crossing.run(self._derivative, arrays, graph)

    def _derivative(self, arrays: Sequence[Any], graph: Graph | None) -> list[Any]:
        call, way, bridge = self.call, self.call.crossing, self.call.bridge
        if self.like:
            function = bridge.adjoint if self.is_adjoint else bridge.fn
            inputs = call.lend(arrays, False, False)
            return [way.give_back(by_hand.linear(call, function, self.batched, self.like, *inputs))]
        count, last = self.count(arrays), self.passes[-1]
        trains = self.trains and self._starts_training(graph)
        # The callee may keep a cotangent as a parameter's gradient.
        given = [*map(way.lend_copy if trains else way.lend, arrays[count:])]
        if bridge.backward:
            inputs, primals = call.lend(arrays[:count], False, False), self.primals(count)
            graph = Graph(by_hand.Backward(call, self.batched, inputs, primals), primals)
        elif graph is None:
            name = bridge.framework
            raise call.error(f"{name} has no autodiff, so bridge() needs backward= or adjoint=")
        pullback, cotangents, picked = self._last_pass(graph, given, count)
        found = pullback(cotangents, trains=True) if trains else pullback(cotangents)
        carriers = [way.give_back] * len(picked)
        if way.origin != CPU and not (way.relay or last.pushes):  # Each goes to its array's device.
            places = [one_device(call.caller.locate(arrays[n])) for n in last.wanted]
            carriers = [*map(way.carrier_to, places)]
        both = zip(picked, carriers, strict=True)
        return [None if found[n] is None else carry(found[n]) for n, carry in both]

    def _last_pass(self, graph: Graph, given: list[Any], count: int) -> tuple[Any, Any, Any]:
        """Return the last pass's pullback, its cotangents, and the primals that it wants.

        Each earlier pass is differentiated in turn, and its cotangents become further primals.
        """
        pullback: Pullback = graph.pullback
        places = {position: n for n, position in enumerate(graph.primals)}
        size, rest = len(places), iter(given)
        for each in self.passes:
            picked, present = [places[position] for position in each.wanted], each.given
            if each.pushes:
                zeros = map(self.call.autodiff.zeros if self.call.autodiff else id, each.pushes)
                pullback = pullback.derive(with_gaps(zeros, present), picked)
                present, picked = [True] * len(picked), [*range(size, size + len(each.pushes))]
                size += len(picked)
            cotangents = with_gaps(rest, present)
            if each is self.passes[-1]:
                break
            pullback = pullback.derive(cotangents, picked)
            for _ in range(sum(present)):
                places[count] = size
                count, size = count + 1, size + 1
        return pullback, cotangents, picked

    def _parameters(self, tape: Any) -> set[int]:
        parameters: set[int] = tape.parameters()
        if parameters and self.call.autodiff and self.call.autodiff.is_distributed():
            _awaiting.update(parameters)
        return parameters

    def _starts_training(self, graph: Any) -> bool:
        """Whether the function has parameters of its own, to which a pass can now add.

        Each call makes a backward pass of its own, and a wrapper such as `DistributedDataParallel`
        averages only the first after a forward pass.
        """
        if graph.parameters and self.call.autodiff and self.call.autodiff.is_distributed():
            if not graph.parameters <= _awaiting:
                raise self.call.error(
                    "its parameters would get a second backward pass, whose gradients a "
                    "distributed wrapper does not average. Call it once for each backward(), or "
                    "pass the parameters in"
                )
            _awaiting.difference_update(graph.parameters)
        return bool(graph.parameters)
