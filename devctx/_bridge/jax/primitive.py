"""An op as a JAX primitive. `rules` transforms it, and `callbacks` compiles it.

Where derivatives come from the callee's graph, a forward pass that is differentiated has a ticket
as its last result. Each derivative takes all of that pass's results before its arrays: the ticket
to find the graph by, and the outputs in case the function has to run again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.extend.core
import numpy
from jax.interpreters import mlir

from ..._base.errors import DevctxError
from ..._base.locations import CPU, Location
from .. import reruns, shapes
from ..call import Call
from ..crossing import on_host
from ..interface import Spec
from ..ops import Op
from .graphs import MIXED, TICKET, Graphs, state_in


@dataclass(frozen=True, eq=False)
class Job:
    """The primitive's one parameter."""

    op: Op
    #: Among JAX's virtual CPUs, the one of the block in which the call was traced.
    cpu: Location = CPU
    #: Whether the program may make the forward pass twice, so that the function has to be pure.
    repeated: bool = False
    #: Whether the forward pass is in a checkpoint, so that its graph should not be kept.
    checkpointed: bool = False
    #: The positions that the forward pass is differentiated for, and its graphs if it has any.
    wanted: tuple[int, ...] = ()
    graphs: Graphs | None = None
    #: How many operands come before the op's arrays.
    extra: int = 0
    #: How many of its graphs one run makes. A job that is in no program has graphs of its own.
    room: float = math.inf

    def __call__(self, *operands: Any) -> list[Any]:
        """JAX's caches hold a callable weakly, and would keep any other job's graphs alive."""
        return list(primitive.bind(*operands, job=self))

    @property
    def is_forward(self) -> bool:
        return not self.op.is_derivative

    def specs(self, operands: Sequence[Any]) -> Sequence[Spec]:
        """Return what its results are like."""
        op, arrays = self.op, operands[self.extra :]
        if op.is_derivative:
            return op.specs(arrays)
        specs = _predict(op.call, arrays, op.batched)
        if op.batched:
            size = arrays[op.batched.index(True)].shape[0]
            specs = [spec.times(size) for spec in specs]
        return [*specs, TICKET] if self.graphs else specs

    def run(self, call: Call, operands: Sequence[Any]) -> list[Any]:
        """Return the results of a forward pass or a derivative, with None for zeros."""
        op, arrays = self.op._replace(call=call), operands[self.extra :]
        if not op.is_derivative:
            return self._forward(op, arrays)
        if not self.graphs:
            return op.derivative(arrays, None)
        *outputs, ticket = operands[: self.extra]
        ticket = on_host(ticket)  # On a GPU, this is the one wait of a backward pass.
        if ticket[0] != self.graphs.label:
            # Under vmap, JAX goes back through every branch of a ``cond``, and then selects among
            # the gradients. A branch that was not taken gets zeros, or another branch's ticket.
            return [None] * len(op.specs(arrays))
        if ticket[1] == MIXED:
            raise DevctxError(
                "under vmap, the examples of a vectorised bridge come from several of its calls, "
                "as from two branches of a cond. Leave vectorize off, or use jax.numpy.where."
            )
        first = partial(_first, call, outputs, state_in(ticket))
        return reruns.derivative(op, arrays, self.graphs.find(ticket), first)

    def _forward(self, op: Op, arrays: Sequence[Any]) -> list[Any]:
        """In a checkpoint, the graph is kept only if the run changed more than generators."""
        effects = reruns.Effects(op.call)
        if self.graphs:
            self.graphs.make_room(self.room)
        if self.repeated:
            outputs, graph = reruns.again(op, arrays, None, self.wanted)
        elif self.graphs:
            watching = effects.watching(self.checkpointed)
            outputs, graph = op.forward(arrays, self.wanted, False, watching)
        else:
            outputs, graph = op.forward(arrays, self.wanted)
        if not self.graphs:
            return outputs  # type: ignore[no-any-return]
        if self.checkpointed and not effects.undos:
            graph = None
        return [*outputs, self.graphs.keep(graph, effects.state.key if effects.state else b"")]


def _first(call: Call, outputs: Sequence[Any], state: bytes) -> reruns.First:
    def restore() -> None:
        if state and call.autodiff:
            call.autodiff.set_random_state(call.crossing.site, state)

    return reruns.First([reruns.checksum(outputs)], restore)


def _predict(call: Call, arrays: Sequence[Any], batched: Sequence[bool]) -> list[Spec]:
    """The function's outputs for one example."""
    if call.results.specs is None:
        rows = [jax.ShapeDtypeStruct(*Spec.of(x)) for x in arrays]
        for position, is_batched in enumerate(batched):
            if is_batched:
                rows[position] = rows[position].update(shape=rows[position].shape[1:])
        found: list[Spec] = []
        jax.eval_shape(lambda *xs: found.extend(shapes.predict(call, xs)), *rows)
        if any(jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype for spec in found):
            raise DevctxError("a bridge's output has 64 bits; turn on jax_enable_x64, or cast it.")
        call.results.specs = found
    return call.results.specs


def zeros(spec: Spec) -> Any:
    return jax.numpy.zeros(*spec)


def _run_eagerly(*operands: Any, job: Job) -> list[Any]:
    """A ticket stays on the host here."""
    call, arrays = job.op.call, [*map(jax.numpy.asarray, operands[job.extra :])]
    if job.is_forward:
        call.cross(arrays)  # A traced function may be evaluated again, on another device.
    found = job.run(call, [*operands[: job.extra], *arrays])
    return found if job.is_forward else job.op.or_zeros(found, arrays, zeros)


def _abstract(*operands: Any, job: Job) -> list[Any]:
    specs = job.specs(operands)
    return [jax.core.ShapedArray(shape, jax.numpy.dtype(dtype)) for shape, dtype in specs]


primitive = jax.extend.core.Primitive("devctx_bridge")
primitive.multiple_results = True
primitive.def_impl(_run_eagerly)
primitive.def_abstract_eval(_abstract)


def traced(arrays: Sequence[Any]) -> bool:
    """Whether any of the arrays is being traced by a transformation."""
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def staging() -> bool:
    """Whether operations are being recorded in a program, and not run.

    Only then does a primitive without arguments give a tracer.
    """
    return traced([_probe.bind()])


_probe = jax.extend.core.Primitive("devctx_probe")
_probe.def_impl(lambda: numpy.zeros(0, bool))
_probe.def_abstract_eval(lambda: jax.core.ShapedArray((0,), numpy.dtype(bool)))
mlir.register_lowering(_probe, mlir.lower_fun(lambda: jax.numpy.zeros(0, bool), False))
