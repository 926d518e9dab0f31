"""The bridge's primitive in a compiled program, from which XLA calls back into Python.

``buffer_callback`` lends XLA's own buffers for the length of the call, on the host or on a GPU.
Where that cannot be used, JAX's ordinary callbacks copy every array through the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.experimental
import numpy
from jax.interpreters import mlir

from ... import cuda
from ..._base.buffer import Buffer
from ..._base.errors import CopyNeeded, DevctxError
from ..._base.framework import Framework
from ..._base.locations import Location, Stream
from ..._base.private import confirm, in_a_new_thread, private_api
from ..._base.registry import registry
from ..._cuda import streams
from ..interface import Call, Spec
from .primitive import Job, Ticket, primitive, result_specs


@private_api(
    "JAX's callback with buffers",
    fallback="under jax.jit, a bridge's arrays are copied through the host",
)
@in_a_new_thread
def _buffer_callback() -> Any:
    """The trial runs a small jitted program on the CPU, and looks for what the callback wrote."""
    from jax.experimental.buffer_callback import buffer_callback

    def negate(_: object, out: Any, x: Any) -> None:
        numpy.negative(x, out=numpy.asarray(out))

    x = jax.device_put(numpy.ones(2, "int32"), jax.local_devices(backend="cpu")[0])
    y = jax.jit(buffer_callback(negate, jax.ShapeDtypeStruct(x.shape, x.dtype)))(x)
    confirm(y.tolist() == [-1, -1], "it does not lend its results")
    return buffer_callback


def _lower(context: Any, *values: Any, job: Job) -> Any:
    """The primitive's rule for compilation. The way of calling back depends on the program."""
    program = context.module_context
    rule = mlir.lower_fun(partial(_call_back, program, job), multiple_results=True)
    return rule(context, *values)


def _call_back(program: Any, job: Job, *given: Any) -> Sequence[Any]:
    """The job as a JAX function, which is then lowered in the primitive's place."""
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in result_specs(given, job)]
    job, arrays = job.with_zeros(given)
    function = _with_buffers(program, job)
    # XLA would move a pure forward pass out of a loop, and so draw its random numbers only once.
    is_pure = bool(job.passes)
    if function and (buffer_callback := _buffer_callback()):
        return buffer_callback(function, shapes, has_side_effect=not is_pure)(*arrays)  # type: ignore[no-any-return]
    callback = jax.pure_callback if is_pure else jax.experimental.io_callback
    on_gpu = "cuda" in program.platforms
    return callback(_with_copies(job, shapes, on_gpu), shapes, *arrays)  # type: ignore[no-any-return]


def _with_buffers(program: Any, job: Job) -> Callable[..., None] | None:
    """The function for ``buffer_callback``, or None if this program cannot use that."""
    if not _runs_once(program.axis_context):
        return None
    call = job.site.call
    if [*program.platforms] == ["cpu"]:
        return partial(_on_cpu, job, call.through_host(job.site.cpu))
    # Work that JAX queued from inside the callback could wait for the callback to end.
    if [*program.platforms] == ["cuda"] and call.framework.name != "jax":
        if "cuda" in call.framework.kinds and not call.framework.lacks("cuda"):
            return partial(_on_gpu, job, cache(call.in_place))
    return None


def _runs_once(axes: Any) -> bool:
    """XLA would call back on each device of a sharded program, with whole arrays each time."""
    if hasattr(axes, "manual_axes"):  # In shard_map, a call for each shard is what is meant.
        return set(axes.manual_axes) == set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", None) == 1


def _on_host(job: Job, call: Call, buffers: Sequence[Any]) -> list[Any]:
    """The primitive's results as NumPy arrays, with None for zeros."""
    arrays = [*map(numpy.asarray, buffers)]
    if job.passes:
        return job.backward(call, Ticket(*arrays[0].tolist()), arrays[1:], compiled=True)
    ticket, outputs = job.forward(call, arrays, compiled=True)
    return [numpy.array(ticket, "uint32"), *outputs]


def _with_copies(job: Job, shapes: Sequence[Any], on_gpu: bool) -> Callable[..., list[Any]]:
    """The function for JAX's ordinary callbacks, which give and take NumPy arrays."""
    through_host = cache(job.site.call.through_host)

    def function(*arrays: Any) -> list[Any]:
        if on_gpu:
            with registry.gpu.called_back() as gpu:
                results = _on_host(job, through_host(Location("cuda", gpu)), arrays)
        else:
            results = _on_host(job, through_host(job.site.cpu), arrays)
        both = zip(results, shapes, strict=True)
        return [numpy.zeros(like.shape, like.dtype) if y is None else y for y, like in both]

    return function


def _on_cpu(job: Job, call: Call, _: object, outs: Sequence[Any], *buffers: Any) -> None:
    """The function for ``buffer_callback`` on the host."""
    for out, result in zip(outs, _on_host(job, call, buffers), strict=True):
        numpy.asarray(out)[...] = 0 if result is None else result


def _on_gpu(
    job: Job, in_place: Callable[[Location], Call], context: Any, outs: Sequence[Any], *buffers: Any
) -> None:
    """Everything is queued on XLA's stream. The host waits only to read a ticket."""
    with registry.gpu.called_back() as gpu:
        where, stream = Location("cuda", gpu), Stream(gpu, context.stream)
        call = in_place(where)
        framework = call.framework
        inputs, targets = [*map(_describe, buffers)], [*map(_describe, outs)]
        with call.on_stream(stream):
            own = framework.stream(where) or Stream(gpu, 0)
            cuda.order(stream, own)  # It is another only if the framework cannot share streams.
            if job.passes:
                if call.needs_record:
                    ticket = _read_ticket(inputs[0], stream)
                else:
                    ticket = Ticket(job.site.label)
                arrays = [framework.wrap(each, where) for each in inputs[1:]]
                results = job.backward(call, ticket, arrays, compiled=True)
            else:
                arrays = [framework.wrap(each, where) for each in inputs]
                ticket, results = job.forward(call, arrays, compiled=True, on_gpu=True)
                _write_ticket(targets.pop(0), ticket, stream)
            cuda.order(own, stream)
            for target, result in zip(targets, results, strict=True):
                _write(target, stream, framework, result, own)


def _describe(lent: Any) -> Buffer:
    """XLA's buffer. Its consumers have been put in order, so it need not be asked again."""
    buffer = Buffer.from_dlpack(lent)
    buffer.make_ready, buffer.for_adapter = None, True
    return buffer


def _read_ticket(buffer: Buffer, stream: Stream) -> Ticket:
    """Copy a ticket to the host. This is the one wait of a backward pass."""
    numbers = numpy.empty(buffer.shape, "uint32")
    streams.read(numbers.ctypes.data, buffer.pointer, numbers.nbytes, stream)
    return Ticket(*numbers.tolist())


def _write_ticket(target: Buffer, ticket: Ticket, stream: Stream) -> None:
    """Write a ticket by two fills, which unlike a copy need no memory on the host."""
    for position, number in enumerate(ticket):
        streams.fill(target.pointer + 4 * position, number, 1, stream, width=4)


def _write(target: Buffer, stream: Stream, framework: Framework, array: Any, own: Stream) -> None:
    """Queue a copy of the array, or zeros for None, into one of XLA's results."""
    size = target.size * target.itemsize
    if array is None:
        streams.fill(target.pointer, 0, size, stream)
        return
    try:
        source = framework.export(array, Stream(own.gpu, own.handle))
        if not source.c_ordered:
            raise CopyNeeded("it is not in C order")
    except CopyNeeded:
        source = framework.export(framework._normalize(array), Stream(own.gpu, own.handle))
    if Spec.of(source) != Spec.of(target) or not source.c_ordered:
        raise DevctxError(f"a bridge gave {Spec.of(source)}, where XLA needs {Spec.of(target)}.")
    cuda.copy(target.pointer, stream, source.pointer, own, size)


mlir.register_lowering(primitive, _lower)
