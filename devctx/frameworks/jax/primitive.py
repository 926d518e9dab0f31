"""A bridge's passes as a JAX primitive: run directly, mapped over a batch, or called back from XLA.

The callee's record is no array, so it stays here, and the program carries a *ticket* for it. That
holds the record's number, and a checksum of the outputs in case the function has to run again.
"""

from __future__ import annotations

import itertools
import threading
import zlib
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.experimental
import jax.extend.core
import numpy
from jax.interpreters import batching, mlir

from ... import cuda
from ...plugin import DevctxError, Location, confirm, in_a_new_thread, private_api
from ...plugin.autodiff import Call, Pass, Record, Spec, unrepeatable, wanted_of
from . import default_device

#: The most records that one place in a compiled program keeps, for each example of a batch.
MAX_RECORDS = 1024
_TICKET = Spec((2,), "uint32")
_lock = threading.RLock()


class Site:
    """One call in a program, with the records of its runs.

    In eager code they live as long as this does. A compiled program does not say when it is done
    with one, so it is dropped once it has been used and the program has run on.
    """

    #: Those that may still have records which compiled code has used.
    recent: deque[Site] = deque()

    def __init__(self, call: Call) -> None:
        self.call, self.batch = call, 1
        self.records: dict[int, Record] = {}
        #: The numbers of those that have been used, the oldest first, and how many of them stay.
        self.used: dict[int, None] = {}
        self.spare = 0
        self.unrecorded: deque[int] = deque(maxlen=MAX_RECORDS)
        self.numbers = itertools.count(1)
        self.specs: list[Spec] | None = None
        #: Among JAX's virtual CPUs, the one of the block in which the call was traced.
        self.cpu = default_device.cpu()

    def has_just_run(self, job: Job, arrays: Sequence[Any]) -> bool:
        """A checkpoint makes a pass without its ticket, and later the same one for the ticket."""
        if job.pruned:
            self.unrecorded.append(_checksum(arrays))
        return bool(job.wanted and self.unrecorded and _checksum(arrays) in self.unrecorded)

    def keep(self, record: Record | None, compiled: bool) -> int:
        if record is None:
            return 0
        with _lock:
            if compiled:
                self._make_room()
            self.records[number := next(self.numbers) % 2**32] = record
        return number

    def take(self, number: int) -> Record | None:
        with _lock:
            if number in self.records:
                self.used[number] = None
                if self not in self.recent:
                    self.recent.append(self)
            return self.records.get(number)

    def _make_room(self) -> None:
        self._drop_used(self.spare * self.batch)
        while len(self.recent) > 8:
            self.recent.popleft()._drop_used(0)
        while len(self.records) >= MAX_RECORDS * self.batch:
            del self.records[next(iter(self.records))]

    def _drop_used(self, spare: int) -> None:
        for number in [*self.used][: max(len(self.used) - spare, 0)]:
            del self.used[number]
            self.records.pop(number, None)


class Job(NamedTuple):
    """The forward pass of a call if there are no ``passes``, and otherwise the last of them."""

    site: Site
    passes: tuple[Pass, ...] = ()
    wanted: tuple[int, ...] = ()
    #: Whether the program makes this forward pass twice, so that no record can be kept.
    repeated: bool = False
    #: Whether it was differentiated, and its ticket then turned out not to be needed.
    pruned: bool = False


_primitive = jax.extend.core.Primitive("devctx_bridge")
_primitive.multiple_results = True


def traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays)


def bind(job: Job, arrays: Sequence[Any]) -> list[Any]:
    return list(_primitive.bind(*arrays, job=job))


def _run(call: Call, job: Job, arrays: list[Any], compiled: bool) -> list[Any]:
    site = job.site
    if not job.passes:
        repeated = job.repeated or site.has_just_run(job, arrays)
        wanted, expected = () if repeated else job.wanted, site.specs if compiled else None
        outputs, record = call.forward(arrays, wanted, expected, repeated)
        may_run_again = job.wanted and call.needs_record and (compiled or repeated)
        ticket = [site.keep(record, compiled), _checksum(outputs) if may_run_again else 0]
        return [numpy.array(ticket, "uint32"), *outputs]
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


def _checksum(outputs: Sequence[Any]) -> int:
    return zlib.crc32(b"".join(numpy.asarray(y).tobytes() for y in outputs))


def _directly(*arrays: Any, job: Job) -> list[Any]:
    start = bool(job.passes)
    return _run(
        job.site.call, job, [*arrays[:start], *map(jax.numpy.asarray, arrays[start:])], False
    )


def _specs(arrays: Sequence[Any], job: Job) -> list[Spec]:
    if job.passes:
        return [Spec.of(arrays[1 + position]) for position in job.passes[-1].wanted]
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


def _batched(arrays: Sequence[Any], axes: Sequence[Any], *, job: Job) -> tuple[Any, list[int]]:
    """One example at a time. With values at hand that is a plain loop, which needs no shapes."""
    mapped = {
        i: (numpy if isinstance(x, numpy.ndarray) else jax.numpy).moveaxis(x, axis, 0)
        for i, (x, axis) in enumerate(zip(arrays, axes, strict=True))
        if axis is not None
    }
    size = len(next(iter(mapped.values())))

    def one(example: dict[int, Any]) -> list[Any]:
        return bind(job, [example.get(i, x) for i, x in enumerate(arrays)])

    if not size or staging():
        job.site.batch *= 1 if job.passes else max(size, 1)
        outputs = jax.lax.map(one, mapped)
    else:
        rows = [one({i: x[n] for i, x in mapped.items()}) for n in range(size)]
        outputs = [_stack(column) for column in zip(*rows, strict=True)]
    return outputs, [0] * len(outputs)


def staging() -> bool:
    """Whether operations are being recorded in a program, and not run."""
    return traced([jax.lax.iota("uint8", 0)])


def _stack(column: Sequence[Any]) -> Any:
    return (numpy if isinstance(column[0], numpy.ndarray) else jax.numpy).stack(column)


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


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """If nothing takes the ticket, there will be no backward pass to keep a record for."""
    equation = rest[-1]  # From JAX 0.12, the live inputs come before it.
    job = equation.params["job"]
    if job.wanted and not used[0]:
        equation = equation.replace(params={"job": job._replace(wanted=(), pruned=True)})
    return [any(used)] * len(equation.invars), equation if any(used) else None


_primitive.def_impl(_directly)
_primitive.def_abstract_eval(_abstract)
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, _lower)


@private_api(
    "JAX's removal of dead code",
    fallback="in compiled code, a bridge's function runs again for its gradient",
)
@in_a_new_thread
def prunes_tickets() -> bool:
    """Register `_pruned`, and see that JAX calls it."""
    from jax.interpreters.partial_eval import dce_jaxpr, dce_rules

    site, x = Site(None), jax.ShapeDtypeStruct((), "float32")  # type: ignore[arg-type]
    site.specs = [Spec.of(x)]
    program = jax.make_jaxpr(lambda x: bind(Job(site, wanted=(0,)), [x])[1])(x).jaxpr
    dce_rules[_primitive] = _pruned
    try:
        (equation,) = dce_jaxpr(program, [True])[0].eqns
        confirm(equation.params["job"].pruned, "it does not use the bridge's rule")
    except Exception:
        del dce_rules[_primitive]
        raise
    return True
