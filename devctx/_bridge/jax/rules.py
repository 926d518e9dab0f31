"""How JAX's transformations treat the bridge's primitive.

Its derivative is the same primitive with an op that is linear in the tangents. Forward mode runs
that. Reverse mode transposes it, which gives a backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import numpy
from jax.interpreters import ad, batching

from ..interface import Spec, differentiable, with_gaps
from ..ops import Pass
from .graphs import MIXED, Graphs
from .primitive import Job, primitive, staging


def conjugate(x: Any) -> Any:
    """JAX's complex cotangents are the conjugates of torch's."""
    if x is not None and x.dtype.kind == "c":
        return x.conj()
    return x


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> tuple[Any, Any]:
    """The job itself, and then one that carries the tangents forward."""
    extras, arrays = primals[: job.extra], [*map(_as_array, primals[job.extra :])]
    moving = {
        position: tangent
        for position, tangent in enumerate(map(_as_array, tangents[job.extra :]))
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    }
    if not job.is_forward:
        outputs = results = job(*extras, *arrays)
    else:
        has_ticket = bool(job.graphs)
        job = _differentiated(job, moving)
        outputs = results = extras = job(*arrays)
        if job.graphs:
            outputs = results[:-1]
            results = results if has_ticket else outputs
        else:
            extras = []
    found = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    places = [n for n, y in enumerate(outputs) if differentiable(y.dtype)]
    if moving and places:
        op = job.op.jvp([*moving], [*map(Spec.of, outputs)])
        push = replace(job, op=op, extra=len(extras))
        pushed = push(*extras, *op.residuals(arrays), *moving.values())
        for position, tangent in zip(places, pushed, strict=True):
            found[position] = tangent
    return results, found


def _differentiated(job: Job, moving: Any) -> Job:
    """Return a forward pass that keeps its graphs for these positions too."""
    job = replace(job, wanted=tuple(sorted({*job.wanted, *moving})))
    if job.op.call.has_graph and not job.graphs:
        job = replace(job, graphs=Graphs(), room=1 if staging() else job.room)
    if job.graphs:
        job.graphs.wanted.update(moving)
    return job


def _as_array(x: Any) -> Any:
    """``jax.jvp`` passes Python's numbers on as they are."""
    if isinstance(x, (int, float, complex)):
        return jax.numpy.asarray(x)
    return x


def _transpose(cotangents: Sequence[Any], *operands: Any, job: Job) -> list[Any]:
    """Turn a job that is linear in its last operands into the backward pass for those."""
    op, used = job.op, [type(x) is not ad.Zero for x in cotangents]
    if not any(used):
        return [None] * len(operands)
    if not op.call.has_graph:  # A hand-written backward is given zeros.
        used = [True] * len(used)
    if op.call.bridge.is_linear:
        count, op = 1, op.vjp([0], used, Spec.of(operands[0].aval))
    elif op.passes and op.passes[-1].pushes:
        *earlier, (wanted, given, _) = op.passes
        count, given = len(wanted), [*map(bool, with_gaps(used, given))]
        op = op._replace(passes=(*earlier, Pass(wanted, given)))
    else:
        raise NotImplementedError("only a bridge with adjoint= can be transposed")
    given = [jax.numpy.asarray(ad.instantiate_zeros(x)) for x in compress(cotangents, used)]
    found = replace(job, op=op)(*operands[:-count], *map(conjugate, given))
    both = zip(operands[-count:], found, strict=True)
    linear = [conjugate(y) if ad.is_undefined_primal(x) else None for x, y in both]
    return [None] * (len(operands) - count) + linear


def _batched(operands: Sequence[Any], axes: Sequence[Any], *, job: Job) -> tuple[Any, list[int]]:
    """The rule for ``vmap``: one call if the bridge is vectorised, or one for each example."""
    mapped = {
        i: _xp(x).moveaxis(x, axis, 0)
        for i, (x, axis) in enumerate(zip(operands, axes, strict=True))
        if axis is not None
    }
    size = len(next(iter(mapped.values())))
    # A derivative may have been made before an outer one added to what its forward pass wants.
    wanted = [*job.graphs.wanted] if job.graphs else job.wanted
    whole = job.op.mapped([axis is not None for axis in axes[job.extra :]], size, wanted)

    def filled(some: dict[int, Any]) -> list[Any]:
        return [some.get(i, x) for i, x in enumerate(operands)]

    if whole and size:
        for position in range(job.extra + len(whole.batched), len(operands)):
            if position not in mapped:
                mapped[position] = jax.lax.broadcast(operands[position], (size,))
        if job.graphs and (last := job.extra - 1) in mapped:
            mapped[last] = _shared_ticket(mapped[last], job.graphs.label)
        outputs = replace(job, op=whole)(*filled(mapped))
        if job.graphs and job.is_forward:
            outputs[-1] = _xp(outputs[-1]).broadcast_to(outputs[-1], (size, *outputs[-1].shape))
    elif not size or staging():
        outputs = jax.lax.map(lambda example: job(*filled(example)), mapped)
    else:  # With values at hand it is a plain loop, which needs no shapes.
        job = replace(job, room=job.room * size)
        rows = [job(*filled({i: x[n] for i, x in mapped.items()})) for n in range(size)]
        outputs = [_xp(column[0]).stack(column) for column in zip(*rows, strict=True)]
    return outputs, [0] * len(outputs)


def _shared_ticket(tickets: Any, label: int) -> Any:
    """Return the batch's one ticket. After a ``cond``, only some of the examples have it."""
    xp, is_own = _xp(tickets), tickets[:, 0] == label
    ticket = tickets[is_own.argmax()]
    is_mixed = (is_own & (tickets[:, 1] != ticket[1])).any()
    return xp.where(is_mixed & (xp.arange(len(ticket)) == 1), MIXED, ticket)


def _xp(x: Any) -> Any:
    """A ticket stays on the host."""
    return numpy if isinstance(x, numpy.ndarray) else jax.numpy


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batched
