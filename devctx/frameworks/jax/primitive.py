"""A bridge's passes as a JAX primitive: run directly, or called back from XLA.

The callee's record stays with its `Site`, and the program carries a *ticket* for it. That
holds the record's number, and a checksum of the outputs in case the function has to run again.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.experimental
import jax.extend.core
import numpy
from jax.interpreters import mlir

from ... import cuda
from ...plugin import DevctxError, Location
from ...plugin.autodiff import Call, Pass, Spec, unrepeatable, wanted_of
from .records import Site

_TICKET = Spec((2,), "uint32")


@dataclass(frozen=True, eq=False)
class Job:
    """The forward pass of a call if there are no ``passes``, and otherwise the last of them."""

    site: Site
    passes: tuple[Pass, ...] = ()
    wanted: tuple[int, ...] = ()
    #: Whether the program makes this forward pass twice, so that no record can be kept.
    repeated: bool = False
    #: Whether it was differentiated, and its ticket then turned out not to be needed.
    pruned: bool = False
    #: For passes that carry tangents forward: the shapes of the zeros that the first is given.
    #: Those are left out of the arrays, so that the job is linear in the tangents at their end.
    zeros: tuple[Spec, ...] = ()

    def __call__(self, *arrays: Any) -> list[Any]:
        """JAX's caches hold a callable weakly, and would keep any other job's records alive."""
        return list(primitive.bind(*arrays, job=self))

    def with_zeros(self, arrays: Sequence[Any], xp: Any) -> tuple[Job, list[Any]]:
        start = len(arrays) - len(self.passes[-1].given) if self.zeros else 0
        zeros = [xp.zeros(shape, jax.numpy.dtype(dtype)) for shape, dtype in self.zeros]
        return replace(self, zeros=()), [*arrays[:start], *zeros, *arrays[start:]]


primitive = jax.extend.core.Primitive("devctx_bridge")
primitive.multiple_results = True


def traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def _run(call: Call, job: Job, arrays: list[Any], compiled: bool) -> list[Any]:
    site = job.site
    if not job.passes:
        repeated = job.repeated or _has_just_run(job, arrays)
        wanted, expected = () if repeated else job.wanted, site.specs if compiled else None
        outputs, record = call.forward(arrays, wanted, expected, repeated)
        may_run_again = job.wanted and call.needs_record and (compiled or repeated)
        ticket = [site.keep(record, compiled), _checksum(outputs) if may_run_again else 0]
        return [numpy.array(ticket, "uint32"), *outputs]
    job, arrays = job.with_zeros(arrays, numpy if compiled else jax.numpy)
    (number, checksum), xs = numpy.asarray(arrays[0]).tolist(), arrays[1:]
    record = site.take(number) if compiled else site.records.get(number)
    if record is None and checksum:
        count = len(xs) - sum(sum(each.given) for each in job.passes)
        outputs, record = call.forward(xs[:count], wanted_of(job.passes, count), repeated=True)
        if _checksum(outputs) != checksum:
            raise unrepeatable("draws random numbers or has state")
    found = zip(call.backward(xs, job.passes, record), job.passes[-1].wanted, strict=True)
    xp = numpy if compiled else jax.numpy
    return [xp.zeros_like(xs[i]) if grad is None else grad for grad, i in found]


def _has_just_run(job: Job, arrays: Sequence[Any]) -> bool:
    """A checkpoint makes a pass without its ticket, and later the same one for the ticket."""
    unrecorded = job.site.unrecorded
    if job.pruned:
        unrecorded.append(_checksum(arrays))
    return bool(job.wanted and unrecorded and _checksum(arrays) in unrecorded)


def _checksum(outputs: Sequence[Any]) -> int:
    return zlib.crc32(b"".join(numpy.asarray(y).tobytes() for y in outputs))


def _directly(*arrays: Any, job: Job) -> list[Any]:
    start = bool(job.passes)
    return _run(
        job.site.call, job, [*arrays[:start], *map(jax.numpy.asarray, arrays[start:])], False
    )


def _specs(arrays: Sequence[Any], job: Job) -> list[Spec]:
    if job.zeros:
        return list(job.zeros)
    if job.passes:
        return [Spec.of(arrays[1 + position]) for position in job.passes[-1].wanted]
    if job.site.specs is None and job.site.example:
        example, mask = job.site.example
        size = arrays[mask.index(True)].shape[0]
        rows = [
            Spec(x.shape[1:] if on else x.shape, x.dtype)
            for x, on in zip(arrays, mask, strict=True)
        ]
        _, *specs = _specs(rows, Job(example))
        job.site.specs = [Spec((size, *shape), dtype) for shape, dtype in specs]
    if job.site.specs is None:
        found: list[Spec] = []
        abstract = [jax.ShapeDtypeStruct(*Spec.of(x)) for x in arrays]
        jax.eval_shape(lambda *xs: found.extend(job.site.call.predict(xs)), *abstract)
        if any(jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype for spec in found):
            raise DevctxError("a bridge's output has 64 bits; turn on jax_enable_x64, or cast it.")
        job.site.specs = found
    return [_TICKET, *job.site.specs]


def _abstract(*arrays: Any, job: Job) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, jax.numpy.dtype(x.dtype)) for x in _specs(arrays, job)]


def staging() -> bool:
    """Whether operations are being recorded in a program, and not run."""
    return traced([_probe.bind()])


_probe = jax.extend.core.Primitive("devctx_probe")
_probe.def_impl(lambda: numpy.zeros(0, bool))
_probe.def_abstract_eval(lambda: jax.core.ShapedArray((0,), numpy.dtype(bool)))
mlir.register_lowering(_probe, mlir.lower_fun(lambda: jax.numpy.zeros(0, bool), False))


def _called_back(on_gpu: bool, *arrays: Any, job: Job) -> list[Any]:
    on_host = cache(job.site.call.on_host)

    def function(*given: Any) -> list[Any]:
        xs = list(map(numpy.asarray, given))
        if not on_gpu:
            return _run(on_host(job.site.cpu), job, xs, True)
        with cuda.called_back() as index:
            return _run(on_host(Location("cuda", index)), job, xs, True)

    shapes = [jax.ShapeDtypeStruct(*spec) for spec in _specs(arrays, job)]
    # XLA would move a pure forward pass out of a loop, and so draw its random numbers only once.
    callback = jax.pure_callback if job.passes else jax.experimental.io_callback
    return list(callback(function, shapes, *arrays))


def _lower(context: Any, *values: Any, job: Job) -> Any:
    on_gpu = "cuda" in context.module_context.platforms
    rule = mlir.lower_fun(lambda *xs: _called_back(on_gpu, *xs, job=job), multiple_results=True)
    return rule(context, *values)


primitive.def_impl(_directly)
primitive.def_abstract_eval(_abstract)
mlir.register_lowering(primitive, _lower)
