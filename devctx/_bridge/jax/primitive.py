"""A bridge's passes as a JAX primitive. `rules` transforms it, and `callbacks` compiles it.

The callee's record stays with its `Site`, and the program carries a *ticket* for it. That
holds the record's number, and a checksum of the outputs in case the function has to run again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy
from jax.interpreters import mlir

from ..._base.errors import DevctxError
from ..interface import Call, Pass, Spec, count_inputs, or_zeros, unrepeatable, wanted_of
from .graphs import Site

_TICKET = Spec((3,), "uint32")
#: In place of a record's number, when the examples of one vectorised call have several.
MIXED = 2**32 - 1


class Ticket(NamedTuple):
    """The numbers that a program carries from a forward pass to its backward passes."""

    #: The `Site.label` of the call that it comes from.
    site: int
    #: Of the record, or 0 if there is none.
    number: int = 0
    #: Of the outputs, or 0 if it has not been worked out.
    checksum: int = 0


@dataclass(frozen=True, eq=False)
class Job:
    """The forward pass of a call if there are no ``passes``, and otherwise the last of them."""

    site: Site
    passes: tuple[Pass, ...] = ()
    wanted: tuple[int, ...] = ()
    #: Whether this forward pass is in a checkpoint, so that its record should be small.
    checkpointed: bool = False
    #: Whether the program may make this forward pass twice, so that no record can be kept.
    repeated: bool = False
    #: For passes that carry tangents forward: the shapes of the zeros that the first is given.
    #: Those are left out of the arrays, so that the job is linear in the tangents at their end.
    zeros: tuple[Spec, ...] = ()

    def __call__(self, *arrays: Any) -> list[Any]:
        """JAX's caches hold a callable weakly, and would keep any other job's records alive."""
        return list(primitive.bind(*arrays, job=self))

    def with_zeros(self, arrays: Sequence[Any]) -> tuple[Job, list[Any]]:
        """The same job, with its zeros among its arrays."""
        if not self.zeros:
            return self, list(arrays)
        start = len(arrays) - len(self.passes[-1].given)
        zeros = [jax.numpy.zeros(shape, dtype) for shape, dtype in self.zeros]
        return replace(self, zeros=()), [*arrays[:start], *zeros, *arrays[start:]]

    def forward(
        self, call: Call, arrays: Sequence[Any], *, compiled: bool, on_gpu: bool = False
    ) -> tuple[Ticket, list[Any]]:
        """Run the function. ``on_gpu``, the outputs are not read unless they have to be."""
        outputs, record = call.forward(
            arrays,
            () if self.repeated else self.wanted,
            self.site.specs if compiled else None,
            repeated=self.repeated,
            checkpointed=self.checkpointed,
        )
        label = self.site.label
        if not (self.wanted and call.needs_record):
            return Ticket(label), outputs
        if self.repeated:
            return Ticket(label, 0, call.checksum(outputs)), outputs
        if on_gpu:
            number = self.site.keep(record, compiled, partial(call.checksum, outputs))
            return Ticket(label, number), outputs
        number = self.site.keep(record, compiled)
        if not compiled:  # The record lives as long as the site, so no second run can be needed.
            return Ticket(label, number), outputs
        return Ticket(label, number, call.checksum(outputs)), outputs

    def backward(
        self, call: Call, ticket: Ticket, arrays: Sequence[Any], *, compiled: bool
    ) -> list[Any]:
        """A gradient, or None for zeros, for each array that the last pass wants.

        If the record is gone, the function runs again. The ticket's checksum then has to show that
        it gave the same outputs.
        """
        site = self.site
        if call.needs_record and ticket.site != site.label:
            # Under vmap, JAX goes back through every branch of a ``cond``, and then selects among
            # the gradients. A branch that was not taken gets zeros, or another branch's ticket.
            return [None] * len(self.passes[-1].wanted)
        if ticket.number == MIXED:
            raise DevctxError(
                "under vmap, the examples of a vectorised bridge come from several of its calls, "
                "as from two branches of a cond. Leave vectorize off, or use jax.numpy.where."
            )
        if compiled:
            record = site.take(ticket.number)
        else:
            record = site.records.get(ticket.number)
        if record is None and call.needs_record:
            checksum = ticket.checksum or site.checksums.get(ticket.number)
            if checksum is None:
                raise DevctxError(
                    "a bridge's record has been freed, since its backward pass had been made and "
                    "the program had run on. Call jax.vjp again."
                )
            count = count_inputs(arrays, self.passes)
            wanted = wanted_of(self.passes, count)
            outputs, record = call.forward(arrays[:count], wanted, repeated=True)
            if call.checksum(outputs) != checksum:
                raise unrepeatable("draws random numbers or has state")
        return call.backward(arrays, self.passes, record)


primitive = jax.extend.core.Primitive("devctx_bridge")
primitive.multiple_results = True


def _run_eagerly(*arrays: Any, job: Job) -> list[Any]:
    """A ticket stays on the host here."""
    call = job.site.call
    if not job.passes:
        ticket, outputs = job.forward(call, [*map(jax.numpy.asarray, arrays)], compiled=False)
        return [numpy.array(ticket, "uint32"), *outputs]
    job, (numbers, *rest) = job.with_zeros(arrays)
    xs = [*map(jax.numpy.asarray, rest)]
    grads = job.backward(call, Ticket(*numpy.asarray(numbers).tolist()), xs, compiled=False)
    return or_zeros(grads, xs, job.passes[-1], jax.numpy.zeros_like)


def result_specs(arrays: Sequence[Any], job: Job) -> list[Spec]:
    """Return what the primitive's results are like. For a forward pass, the ticket comes first."""
    if job.zeros:
        return list(job.zeros)
    if job.passes:
        return [Spec.of(arrays[1 + position]) for position in job.passes[-1].wanted]
    if job.site.specs is None:
        job.site.specs = _predict(arrays, job.site)
    return [_TICKET, *job.site.specs]


def _predict(arrays: Sequence[Any], site: Site) -> list[Spec]:
    """The function's outputs. For a vectorised call, those of one example with a batch axis."""
    if site.example:
        example, mask = site.example
        size = arrays[mask.index(True)].shape[0]
        rows = [
            Spec(x.shape[1:] if is_batched else x.shape, x.dtype)
            for x, is_batched in zip(arrays, mask, strict=True)
        ]
        _, *specs = result_specs(rows, Job(example))
        return [Spec((size, *shape), dtype) for shape, dtype in specs]
    found: list[Spec] = []
    abstract = [jax.ShapeDtypeStruct(*Spec.of(x)) for x in arrays]
    jax.eval_shape(lambda *xs: found.extend(site.call.predict(xs)), *abstract)
    if any(jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype for spec in found):
        raise DevctxError("a bridge's output has 64 bits; turn on jax_enable_x64, or cast it.")
    return found


def _abstract(*arrays: Any, job: Job) -> list[Any]:
    """The primitive's rule for abstract evaluation."""
    specs = result_specs(arrays, job)
    return [jax.core.ShapedArray(shape, jax.numpy.dtype(dtype)) for shape, dtype in specs]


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
