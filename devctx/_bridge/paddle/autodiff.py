"""Paddle as a bridge's caller and callee, in eager mode.

Paddle's graph is much like torch's, and so is this file. An op runs before its node is made, since
only its graph can tell whether the function has parameters of its own that need one.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import paddle

from ..._base.errors import DevctxError
from ..._base.hooks import Hook, Hooks
from ..._base.locations import Location
from .. import reruns
from ..interface import (
    Autodiff,
    Function,
    Pullback,
    Spec,
    Tape,
    Undo,
    differentiable,
    is_called_from,
    unsupported,
)
from ..ops import Graph, Op


class PaddleAutodiff(Autodiff):
    """As a caller, Paddle gets a ``PyLayer``. As a callee, it keeps its own graph."""

    has_parameters = True

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        leaves = list(map(_Tape.leaf, primals))
        with paddle.enable_grad():
            outputs = _with_own_nodes(function(*leaves))
        return outputs, _Tape(outputs, leaves)

    def zeros(self, spec: Spec) -> Any:
        return paddle.zeros(*spec)

    @contextmanager
    def watching(self, note: Callable[[Undo], None]) -> Iterator[None]:
        """Paddle has no mode that sees its operators, so only its layers' state is looked at."""
        thread = threading.get_ident()
        _watchers[thread] = note
        _hooks.install()
        try:
            yield
        finally:
            _watchers.pop(thread, None)
            _hooks.reduce(lambda: len(_watchers))

    def set_random_state(self, where: Location, key: bytes) -> None:
        paddle.set_rng_state(pickle.loads(key))

    def is_marked_as_written(self, array: Any) -> bool:
        return bool(array.inplace_version)

    def is_distributed(self) -> bool:
        return bool(paddle.distributed.is_initialized())

    def call(self, op: Op, arrays: Sequence[Any]) -> Sequence[Any]:
        return _apply(op, None, arrays)


def _noting_changes(original: Any) -> Any:
    """For ``Layer.__call__``. Running statistics are parameters that are not trained."""

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        note = _watchers.get(threading.get_ident())
        if note is None:
            return original(layer, *args, **kwargs)
        state = [x for x in (*layer.parameters(False), *layer.buffers(False)) if x.stop_gradient]
        before = [x.numpy().copy() for x in state]
        result = original(layer, *args, **kwargs)
        for x, values in zip(state, before, strict=True):
            if x.numpy().tobytes() != values.tobytes():
                note(partial(x.set_value, values))
        return result

    return call


#: By thread, where a change to a layer's state is noted.
_watchers: dict[int, Callable[[Undo], None]] = {}
_hooks = Hooks()
_hooks.add([Hook(paddle.nn.Layer, "__call__", _noting_changes)])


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

    def parameters(self) -> set[int]:
        """Paddle's nodes do not show their tensors, so the leaves are told by their own nodes."""
        with paddle.enable_grad():
            own = {_node_of(x.clone()).next_functions[0].node_ptr() for x in self.leaves}
        return {x.node_ptr() for x in _nodes(self.outputs) if "Accumulation" in x.name()} - own

    def backward(self, ys: list[Any], given: list[Any]) -> list[Any]:
        paddle.autograd.backward(ys, given, retain_graph=True)
        found = []
        for leaf in self.leaves:
            found.append(None if leaf.grad is None else leaf.grad.clone())
            leaf.clear_gradient(False)
        return found

    def grad(self, ys: list[Any], xs: Sequence[Any], given: list[Any], record: bool) -> list[Any]:
        if _is_in_grad():  # In Paddle 3.3, a second one would crash.
            raise DevctxError(
                "paddle.grad cannot go through a bridge that calls back into Paddle. "
                "Use backward(), or call the Paddle function directly."
            )
        with paddle.set_grad_enabled(record):
            if not record:
                return _grad(ys, xs, given, False)
            if any("PyLayer" in node.name() for node in _nodes(ys)):
                _check_graph(ys, xs)
            return _with_own_nodes(_grad(ys, xs, _with_own_nodes(given), True))


def _grad(ys: Any, xs: Sequence[Any], given: Any, record: bool) -> list[Any]:
    return list(paddle.grad(ys, list(xs), given, True, record, allow_unused=True))


def _is_in_grad() -> bool:
    """Whether ``paddle.grad`` is running, which unlike ``backward()`` leaves parameters alone."""
    return is_called_from("grad", paddle.grad.__module__)


def _node_of(y: Any) -> Any:
    """In Paddle 3.3, each look-up of ``grad_fn`` leaks a reference, and with it the whole graph."""
    node = y.grad_fn
    count = sys.getrefcount(node)
    if y.grad_fn is node and sys.getrefcount(node) > count:
        for _ in range(2):
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def _nodes(ys: Sequence[Any]) -> Iterator[Any]:
    """Yield each node of the graph that leads to these outputs, once."""
    waiting = [_node_of(y) for y in ys if y is not None and not y.stop_gradient]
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
    found = _grad(ys, xs, _with_own_nodes(given), True)
    squares = [_dot(x, x.detach()) for x in found if x is not None]
    total, recovered = paddle.add_n([paddle.zeros([]), *squares]), 0.0
    if not total.stop_gradient:
        for slope, grad in zip(_grad(total, given, None, False), given, strict=True):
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
    """What a node needs. Paddle would take a tensor among its arguments for an input."""

    def __init__(
        self, op: Op, graph: Graph | None, arrays: Sequence[Any], results: list[Any], wanted: Any
    ) -> None:
        self.op, self.graph, self.wanted, self.like = op, graph, wanted, Spec.of(arrays[0])
        self.given = [differentiable(y.dtype) for y in results]
        #: These two are here only until the node has taken them.
        self.residuals, self.results = op.residuals(arrays), results
        #: A ``PyLayer`` does not check for itself that they are unchanged.
        self.versions = [x.inplace_version for x in self.residuals]


def _apply(op: Op, graph: Graph | None, arrays: Sequence[Any]) -> Sequence[Any]:
    """Run an op, and then join its results to Paddle's graph if anything needs a gradient."""
    is_recording = paddle.is_grad_enabled()
    wanted = [i for i, x in enumerate(arrays) if is_recording and not x.stop_gradient]
    # In gradient mode, `to` refuses a parameter whose gradient the function would lose.
    is_foreign = not op.is_derivative and op.call.callee is not op.call.caller
    with paddle.set_grad_enabled(is_recording and is_foreign):
        if op.is_derivative:
            found = op.derivative(arrays, graph)
            results = op.or_zeros(found, arrays, lambda spec: _zeros_beside(arrays[0], spec))
        else:
            trainable = is_recording and op.may_have_parameters
            results, graph = reruns.forward(op, arrays, wanted, trainable)
    tracked = [arrays[i] for i in wanted]
    if is_recording and graph and graph.parameters:  # A leaf stands for them.
        tracked.append(_new_leaf())
    if not (tracked and results):
        return results
    # paddle.grad refuses a gradient that it has no use for, but of a list it looks only at the
    # first. So that is one which depends on all the others.
    if len(tracked) > 1:
        sums = [(x.real() if x.is_complex() else x).sum().astype("float32") for x in tracked]
        tracked.insert(0, paddle.add_n(sums))
    job = _Job(op, graph, arrays, results, wanted)
    outputs = _Node.apply(job, tracked)
    if not isinstance(outputs, (tuple, list)):
        outputs = [outputs]
    for y in outputs:
        if not y.stop_gradient:
            y.register_hook(partial(_refuse_a_used_node, weakref.ref(job)))
    return list(outputs)


def _zeros_beside(array: Any, spec: Spec) -> Any:
    return array.new_zeros(spec.shape, dtype=spec.dtype)


def _new_leaf() -> Any:
    return _Tape.leaf(paddle.zeros([], "float32"))


def _refuse_a_used_node(job: weakref.ref[_Job], _: object) -> None:
    """In Paddle 3.3, ``backward()`` frees a PyLayer's context even with ``retain_graph``."""
    if job() is None:
        raise DevctxError(
            "Paddle cannot run backward() through a bridge twice. Use paddle.grad with "
            "retain_graph=True, or call the bridge again."
        )


class _Node(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Its op has run already, so its forward pass only takes the results."""

    @staticmethod
    def forward(ctx: Any, job: _Job, tracked: list[Any]) -> tuple[Any, ...]:
        ctx.job, results = job, job.results
        ctx.save_for_backward(*job.residuals)
        job.residuals, job.results = (), []
        ctx.mark_non_differentiable(*(y for y in results if not differentiable(y.dtype)))
        if job.op.call.has_graph:  # Zero times an infinite slope would be NaN.
            ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        """Return a gradient for each tensor that `_apply` has tracked, in that order."""
        job = ctx.job
        residuals = ctx.saved_tensor() if job.versions else ()
        if job.versions != [x.inplace_version for x in residuals]:
            raise DevctxError("an input of a bridge was changed in place before the backward pass.")
        given = [ok and x is not None for ok, x in zip(job.given, cotangents, strict=True)]
        has_parameters = bool(job.graph and job.graph.parameters)
        op = job.op.vjp(job.wanted, given, job.like, has_parameters and not _is_in_grad())
        found = [*_apply(op, job.graph, [*residuals, *compress(cotangents, given)])]
        if has_parameters:
            found.append(paddle.zeros([], "float32"))
        # This is for the sum that `_apply` has put first. In Paddle 3.3, the second derivative of a
        # sum crashes if the gradient that the first was given is not tracked.
        if len(found) > 1:
            found.insert(0, _new_leaf())
        return (found,)
