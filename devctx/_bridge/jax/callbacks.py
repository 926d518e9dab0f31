"""The bridge's primitive in a compiled program, from which XLA calls back into Python.

``buffer_callback`` lends XLA's own buffers for the length of the call, on the host or on a GPU.
Where that cannot be used, JAX's ordinary callbacks copy every array through the host.
"""

from __future__ import annotations

import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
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
from ..._base.locations import CPU, GPU, Location, Stream
from ..._base.private import confirm, in_a_new_thread, private_api
from ..._base.registry import registry
from ..._blocks.sharing import stream
from ..._cuda import streams
from ..._exchange.places import can_use, host_framework
from ..call import Call, callee_of
from ..interface import Spec
from .graphs import Graphs
from .primitive import Job, primitive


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


def _call_back(program: Any, job: Job, *operands: Any) -> Any:
    """The job as a JAX function, which is then lowered in the primitive's place."""
    callback = _Callback(program, job, job.specs(operands))
    shapes = [jax.ShapeDtypeStruct(*spec) for spec in callback.specs]
    # XLA would move a pure forward pass out of a loop, and so draw its random numbers only once.
    is_pure = job.op.is_derivative
    function = callback.for_buffers(program)
    if function and (buffer_callback := _buffer_callback()):
        return buffer_callback(function, shapes, has_side_effect=not is_pure)(*operands)
    ordinary = jax.pure_callback if is_pure else jax.experimental.io_callback
    return ordinary(callback.with_copies, shapes, *operands)


def _passes_in_a_run(graphs: Graphs) -> int:
    """Return how often the program that is being compiled makes a forward pass for these.

    A rule is not given the whole program, so that is read from the call stack. Without it, the
    function would only have to run again for more of its gradients.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "lower_jaxpr_to_module":
            return _forward_passes(frame.f_locals["jaxpr"])[graphs.label] or 1
    return 1


_counted: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()


def _forward_passes(jaxpr: Any) -> Counter[int]:
    """Count them by their graphs' label. A loop has a ``length``, if it has a backward pass."""
    if jaxpr not in _counted:
        counts: Counter[int] = Counter()
        for equation in jaxpr.eqns:
            params = equation.params
            if equation.primitive is primitive and params["job"].graphs:
                counts[params["job"].graphs.label] += params["job"].is_forward
            for inner in (*params.values(), *params.get("branches", ())):
                if hasattr(inner, "eqns"):
                    for label, count in _forward_passes(inner).items():
                        counts[label] += count * params.get("length", 1)
        _counted[jaxpr] = counts
    return _counted[jaxpr]


class _Callback:
    """One job in one program."""

    def __init__(self, program: Any, job: Job, specs: Sequence[Spec]) -> None:
        self.job, self.specs, self.is_on_gpu = job, specs, GPU in program.platforms
        #: Stands for the program, which has one such list, without holding on to its module.
        self.program = program.keepalives
        self.relayed = cache(job.op.call.relayed)
        if job.graphs and job.is_forward:
            axes = program.axis_context
            shards = axes.mesh.size if hasattr(axes, "manual_axes") else 1
            self.job = replace(job, room=shards * _passes_in_a_run(job.graphs))

    def for_buffers(self, program: Any) -> Callable[..., None] | None:
        """The function for ``buffer_callback``, or None if this program cannot use that."""
        axes, platforms = program.axis_context, [*program.platforms]
        # XLA would call back on each device of a sharded program, with whole arrays each time.
        if hasattr(axes, "manual_axes"):  # In shard_map, a call for each shard is what is meant.
            if set(axes.manual_axes) != set(axes.mesh.axis_names):
                return None
        elif getattr(axes, "num_devices", None) != 1:
            return None
        if platforms == ["cpu"]:
            return self.on_cpu
        callee = callee_of(self.job.op.call.bridge.framework, Location(platforms[0], 0))
        # Work that JAX queued from inside the callback could wait for the callback to end.
        if platforms == [GPU] and callee.name != "jax" and can_use(callee, GPU):
            return partial(self.on_gpu, callee)
        return None

    def run(self, call: Call, operands: Sequence[Any]) -> list[Any]:
        """Return the job's results, with None for zeros."""
        job = self.job
        if job.graphs and job.is_forward:
            job.graphs.enter(call.bridge, self.program)
        results = job.run(call, operands)
        if job.is_forward:
            call.results.check(self.specs, results)
        return results

    def on_host(self, where: Location, buffers: Sequence[Any]) -> list[Any]:
        return self.run(self.relayed(host_framework(), CPU, where), [*map(numpy.asarray, buffers)])

    def with_copies(self, *arrays: Any) -> list[Any]:
        """The function for JAX's ordinary callbacks, which give and take NumPy arrays."""
        if self.is_on_gpu:
            with registry.gpu.called_back() as gpu:
                results = self.on_host(Location(GPU, gpu), arrays)
        else:
            results = self.on_host(self.job.cpu, arrays)
        both = zip(results, self.specs, strict=True)
        return [numpy.zeros(*spec) if y is None else y for y, spec in both]

    def on_cpu(self, _: object, outs: Sequence[Any], *buffers: Any) -> None:
        for out, result in zip(outs, self.on_host(self.job.cpu, buffers), strict=True):
            numpy.asarray(out)[...] = 0 if result is None else result

    def on_gpu(self, callee: Framework, context: Any, outs: Sequence[Any], *buffers: Any) -> None:
        """Everything is queued on XLA's stream. The host waits only to read a ticket."""
        with registry.gpu.called_back() as gpu:
            where, xlas = Location(GPU, gpu), Stream(gpu, context.stream)
            with stream(xlas) if registry.gpu.shares_streams(callee) else nullcontext():
                own = callee.stream(where) or Stream(gpu, 0)
                cuda.order(xlas, own)  # It is another only if the callee cannot share streams.
                operands = [callee.wrap(_describe(each), where) for each in buffers]
                results = self.run(self.relayed(callee, where, where), operands)
                cuda.order(own, xlas)
                for out, result in zip(outs, results, strict=True):
                    _write(_describe(out), xlas, callee, result, own)


def _describe(lent: Any) -> Buffer:
    """XLA's buffer. Its consumers have been put in order, so it need not be asked again."""
    buffer = Buffer.from_dlpack(lent)
    buffer.make_ready, buffer.for_adapter = None, True
    return buffer


def _write(target: Buffer, xlas: Stream, callee: Framework, array: Any, own: Stream) -> None:
    """Queue a copy of the array, or zeros for None, into one of XLA's results."""
    size = target.size * target.itemsize
    if array is None:
        return streams.fill(target.pointer, 0, size, xlas)
    if type(array) is numpy.ndarray:  # It is a ticket. The driver takes up to 64 KB without a wait.
        return streams.upload(target.pointer, Buffer.from_dlpack(array), xlas)
    try:
        source = callee.export(array, Stream(own.gpu, own.handle))
        if not source.c_ordered:
            raise CopyNeeded("it is not in C order")
    except CopyNeeded:
        source = callee.export(callee._normalize(array), Stream(own.gpu, own.handle))
    if Spec.of(source) != Spec.of(target) or not source.c_ordered:
        raise DevctxError(f"a bridge gave {Spec.of(source)}, where XLA needs {Spec.of(target)}.")
    return cuda.copy(target.pointer, xlas, source.pointer, own, size)


mlir.register_lowering(primitive, _lower)
