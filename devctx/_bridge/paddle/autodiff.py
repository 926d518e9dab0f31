"""Paddle as a bridge's caller and callee, in eager mode.

Paddle's graph is much like torch's, and so is this file. A job runs before its node is made, since
only its record can tell whether the function has parameters of its own that need one.
"""

from __future__ import annotations

import pickle
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import paddle

from ..._base.errors import DevctxError
from ..._base.hooks import Hook, Hooks
from ..interface import (
    Autodiff,
    Call,
    Function,
    Notice,
    Pass,
    Pullback,
    Record,
    Tape,
    differentiable,
    or_zeros,
    unsupported,
)

_GRADS_MODULE = paddle.grad.__module__
#: The nodes that a second pass would find freed, or at which it would add to a gradient again.
_GOOD_FOR_ONE_PASS = {
    "GradNodePyLayer_RecomputeFunction": "through Paddle's recompute. Pass use_reentrant=False",
    "Dy2StGradNode": "through paddle.jit.to_static. Bridge the layer as it is",
}


class PaddleAutodiff(Autodiff):
    """As a caller, Paddle gets a ``PyLayer``. As a callee, its record is its own graph."""

    has_parameters = True

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        leaves = list(map(_Tape.leaf, primals))
        with paddle.enable_grad():
            outputs = _with_own_nodes(function(*leaves))
        return outputs, _Tape(outputs, leaves)

    @contextmanager
    def watching(self, draws: Notice, changes: Notice) -> Iterator[None]:
        """Paddle has no mode that sees its operators, so the state is compared afterwards."""
        before, thread = pickle.dumps(paddle.get_rng_state()), threading.get_ident()
        _watchers[thread] = changes
        _hooks.install()
        try:
            yield
        finally:
            _watchers.pop(thread, None)
            _hooks.reduce(lambda: len(_watchers))
        if before != pickle.dumps(paddle.get_rng_state()):
            draws()

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        """Make a node if an argument, or a parameter of the function's, may need a gradient."""
        is_tracked = call.may_have_parameters or not all(x.stop_gradient for x in arrays)
        if not (is_tracked and paddle.is_grad_enabled()):
            return call.forward(arrays)[0]
        return _apply(_Job(call, (), None), arrays)


def _reporting_changes(original: Any) -> Any:
    """For ``Layer.__call__``. Running statistics are parameters that are not trained."""

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        changes = _watchers.get(threading.get_ident())
        if changes is None:
            return original(layer, *args, **kwargs)
        state = [x for x in (*layer.parameters(False), *layer.buffers(False)) if x.stop_gradient]
        before = [x.numpy().tobytes() for x in state]
        result = original(layer, *args, **kwargs)
        if before != [x.numpy().tobytes() for x in state]:
            changes()
        return result

    return call


#: By thread, where a change to a layer's state is reported.
_watchers: dict[int, Notice] = {}
_hooks = Hooks()
_hooks.add([Hook(paddle.nn.Layer, "__call__", _reporting_changes)])


def _with_own_nodes(outputs: Sequence[Any]) -> list[Any]:
    """``paddle.grad`` refuses an output that is a leaf, or that is given twice."""
    return [y if y is None or y.stop_gradient else y.clone() for y in outputs]


class _Tape(Tape):
    """The graph that Paddle has recorded from the leaves to the outputs."""

    @staticmethod
    def leaf(array: Any) -> Any:
        leaf = array.detach()
        leaf.stop_gradient = False
        return leaf

    @staticmethod
    def tracked(array: Any) -> bool:
        return not array.stop_gradient

    def has_parameters(self) -> bool:
        """Paddle's nodes do not show their tensors, so the leaves are told by their own nodes."""
        with paddle.enable_grad():
            own = {x.clone().grad_fn.next_functions[0].node_ptr() for x in self.leaves}
        nodes = list(_nodes(self.outputs))
        ends = (node for node in nodes if "Accumulation" in node.name())
        if all(node.node_ptr() in own for node in ends):
            return False
        # The leaves' gradients take one pass through the graph, and the parameters' another.
        for node in nodes if self.leaves else ():
            if remedy := _GOOD_FOR_ONE_PASS.get(node.name()):
                raise unsupported(f"gradients of both arguments and own parameters {remedy}")
        return True

    def backward(self, ys: list[Any], grads: list[Any]) -> None:
        paddle.autograd.backward(ys, grads, retain_graph=True)

    def grad(self, ys: list[Any], xs: Sequence[Any], grads: list[Any], record: bool) -> list[Any]:
        _refuse_to_nest()
        with paddle.set_grad_enabled(record):
            if record:
                if any("PyLayer" in node.name() for node in _nodes(ys)):
                    _check_graph(ys, xs)
                grads = _with_own_nodes(grads)
            options = {"retain_graph": True, "create_graph": record, "allow_unused": True}
            found = paddle.grad(ys, list(xs), grads, **options)
            if record:
                return _with_own_nodes(found)
            return list(found)


def _refuse_to_nest() -> None:
    """In Paddle 3.3, ``paddle.grad`` crashes if another is called during its backward pass."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "grad" and frame.f_globals.get("__name__") == _GRADS_MODULE:
            raise DevctxError(
                "paddle.grad cannot go through a bridge that calls back into Paddle. "
                "Use backward(), or call the Paddle function directly."
            )


def _nodes(ys: Sequence[Any]) -> Iterator[Any]:
    """Yield each node of the graph that leads to these outputs, once."""
    waiting = [y.grad_fn for y in ys if y is not None and not y.stop_gradient]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node.node_ptr() not in seen:
            seen.add(node.node_ptr())
            yield node
            waiting += node.next_functions


def _check_graph(ys: list[Any], xs: Sequence[Any]) -> None:
    """Raise if a ``PyLayer``'s backward pass cuts the graph, so that its derivative is lost.

    Paddle has no hook on a node. But a backward pass is linear, so its derivative, applied to the
    gradients that it was given, has to give its own result. That is tried for one set of them.
    """
    given = [_Tape.leaf(_pattern_like(y)) for y in ys]
    options = {"retain_graph": True, "allow_unused": True}
    found = paddle.grad(ys, list(xs), _with_own_nodes(given), create_graph=True, **options)
    squares = [_dot(x, x.detach()) for x in found if x is not None]
    total, recovered = paddle.add_n([paddle.zeros([]), *squares]), 0.0
    if not total.stop_gradient:
        for slope, grad in zip(paddle.grad(total, given, **options), given, strict=True):
            if slope is not None:
                recovered += float(_dot(slope, grad))
    is_single = all(x.element_size() >= 4 for x in (*ys, *xs))
    if abs(float(total) - recovered) > float(total) * (1e-3 if is_single else 0.1):
        raise unsupported(
            "forward mode or second-order gradients through a PyLayer that Paddle cannot "
            "differentiate"
        )


def _pattern_like(y: Any) -> Any:
    """Return values that differ from one element to the next, and in both parts if complex."""
    angles = paddle.arange(y.size).astype("float32").reshape(y.shape)
    if y.is_complex():
        return paddle.complex(angles.cos(), (angles + 1).sin()).astype(y.dtype)
    return angles.cos().astype(y.dtype)


def _dot(first: Any, second: Any) -> Any:
    """The inner product, in which a complex number counts as two real ones."""
    if first.is_complex():
        return _dot(first.real(), second.real()) + _dot(first.imag(), second.imag())
    return (first * second).sum().astype("float32")


class _Job:
    """The forward pass of a call if there are no ``passes``, and otherwise the last of them."""

    def __init__(self, call: Call, passes: Sequence[Pass], record: Record | None) -> None:
        self.call, self.passes, self.record = call, passes, record
        self.wanted: Sequence[int] = ()
        #: Its arrays and its outputs, until its node has taken them.
        self.arrays: Sequence[Any] = ()
        self.outputs: list[Any] = []
        #: For the function's own parameters, the backward pass that is yet to be added to them.
        self.pending: list[tuple[Any, ...]] = []
        self.has_anchor = False

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """Return the outputs of the forward pass, or the gradients of a backward one."""
        if not self.passes:
            records = self.call.may_have_parameters
            outputs, self.record = self.call.forward(arrays, self.wanted, records=records)
            return outputs
        found = self.call.backward(arrays, self.passes, self.record)
        return or_zeros(found, arrays, self.passes[-1], paddle.zeros_like)


def _apply(job: _Job, arrays: Sequence[Any]) -> Sequence[Any]:
    """Run a job, and then join its outputs to Paddle's graph if anything needs a gradient."""
    job.wanted = [i for i, x in enumerate(arrays) if not x.stop_gradient]
    with paddle.no_grad():
        outputs = job.run(arrays)
    tracked = [arrays[i] for i in job.wanted]
    if job.record and job.record.has_parameters:
        tracked.append(_anchor(job))
    if not tracked:
        return outputs
    # paddle.grad refuses a gradient that it has no use for, but of a list it looks only at the
    # first. So that is one which depends on all the others.
    if len(tracked) > 1:
        sums = [(x.real() if x.is_complex() else x).sum().astype("float32") for x in tracked]
        tracked.insert(0, paddle.add_n(sums))
    job.arrays, job.outputs = arrays, outputs
    outputs = _Bridged.apply(job, tracked)
    if isinstance(outputs, (tuple, list)):
        outputs = list(outputs)
    else:
        outputs = [outputs]
    for y in outputs:
        if not y.stop_gradient:
            y.register_hook(partial(_refuse_a_used_node, weakref.ref(job)))
    return outputs


def _anchor(job: _Job) -> Any:
    """A leaf that stands for the function's own parameters, which only ``backward()`` reaches."""
    anchor = _Tape.leaf(paddle.zeros([], "float32"))
    pending, call = job.pending, job.call  # The hook must not keep the job alive.

    def accumulate(_: object) -> None:
        while pending:
            call.accumulate(*pending.pop())

    anchor.register_hook(accumulate)
    job.has_anchor = True
    return anchor


def _refuse_a_used_node(job: weakref.ref[_Job], _: object) -> None:
    """In Paddle 3.3, ``backward()`` frees a PyLayer's context even with ``retain_graph``."""
    if job() is None:
        raise DevctxError(
            "Paddle cannot run backward() through a bridge twice. Use paddle.grad with "
            "retain_graph=True, or call the bridge again."
        )


class _Bridged(paddle.autograd.PyLayer):  # type: ignore[misc]
    """The node. Its job has run already, so its forward pass only takes the outputs."""

    @staticmethod
    def forward(ctx: Any, job: _Job, tracked: list[Any]) -> tuple[Any, ...]:
        """Save the inputs with their versions, since a ``PyLayer`` does not check those itself."""
        arrays, outputs = job.arrays, job.outputs
        job.arrays, job.outputs = (), []
        ctx.job, ctx.given = job, [differentiable(y.dtype) for y in outputs]
        ctx.mark_non_differentiable(*(y for y in outputs if not differentiable(y.dtype)))
        ctx.save_for_backward(*arrays)
        ctx.versions = [x.inplace_version for x in arrays]
        if job.call.needs_record:  # Zero times an infinite slope would be NaN.
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        """Return a gradient for each tensor that `_apply` has tracked, in that order."""
        saved, earlier = ctx.saved_tensor(), ctx.job
        if ctx.versions != [x.inplace_version for x in saved]:
            raise DevctxError("an input of a bridge was changed in place before the backward pass.")
        given = [ok and grad is not None for ok, grad in zip(ctx.given, grads, strict=True)]
        passes = *earlier.passes, Pass(earlier.wanted, given)
        job = _Job(earlier.call, passes, earlier.record)
        arrays = [*saved, *compress(grads, given)]
        found: list[Any] = []
        if earlier.wanted and paddle.is_grad_enabled():  # It is to be differentiated in turn.
            found += _apply(job, arrays)
        elif earlier.wanted:
            found += job.run(arrays)
        if earlier.has_anchor:
            earlier.pending[:] = [(arrays, passes, earlier.record)]
            found.append(paddle.zeros([], "float32"))
        # This is for the sum that `_apply` has put first. In Paddle 3.3, the second derivative of a
        # sum crashes if the gradient that the first was given is not tracked.
        if len(found) > 1:
            found.insert(0, _Tape.leaf(paddle.zeros([], "float32")))
        return (found,)
