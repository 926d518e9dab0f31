"""torch's part in a bridge. `eager` and `compiled` have its ways of calling one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ..._base.errors import DevctxError
from ..interface import (
    Autodiff,
    Call,
    Function,
    Notice,
    Pullback,
    Spec,
    Tape,
    batch_axes,
    unsupported,
    with_gaps,
)
from . import batching, compiled, eager


class TorchAutodiff(Autodiff):
    """As a caller, torch gets a node or an operator. As a callee, its record is its own graph."""

    compiles = has_parameters = True
    compiling = staticmethod(compiled.tracing)
    trace = staticmethod(compiled.trace)

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        """Record even if the callee's thread is under ``no_grad`` or in inference mode."""
        with torch.inference_mode(False), torch.enable_grad():
            leaves = list(map(_Tape.leaf, primals))
            outputs = function(*leaves)
        return outputs, _Tape(outputs, leaves)

    def vmap(self, function: Function, arrays: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        return batching.vmap(function, arrays, batch_axes(len(arrays), batched))

    def outline(self, function: Function, specs: Sequence[Spec]) -> list[Spec]:
        from .dry_runs import outline

        return outline(function, specs)

    def watching(self, draws: Notice, changes: Notice) -> AbstractContextManager[object]:
        from .dry_runs import watching

        return watching(draws, changes)

    def marking_writes(self, inputs: Sequence[Any]) -> AbstractContextManager[object] | None:
        """On the host, the values themselves are compared."""
        vectors = [x for x in inputs if not x.is_cpu and x.ndim == 1]
        if not vectors:
            return None
        return _MarkingStatistics(vectors)

    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        if torch.jit.is_tracing():  # It would record a constant.
            raise DevctxError("a bridge cannot be traced by torch.jit; use torch.export.")
        return eager.apply(eager.Job(call, (), []), 0, arrays)


class _MarkingStatistics(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Gives a new version to those of some tensors that a normalisation updates.

    In torch 2.8 to 2.16, the running statistics are written to without one:
    https://github.com/pytorch/pytorch/issues/13402
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors = tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _NORMALISATIONS and not torch.compiler.is_compiling():
            # These two pass their options on by name.
            if kwargs.get("training") or kwargs.get("use_input_stats"):
                if len(args) > 1:
                    mean = args[1]
                else:
                    mean = kwargs.get("running_mean")
                if any(mean is x for x in self.tensors):
                    torch.autograd.graph.increment_version(mean)
        return result


_NORMALISATIONS = (torch.nn.functional.batch_norm, torch.nn.functional.instance_norm)


class _Tape(Tape):
    """The graph that torch has recorded from the leaves to the outputs."""

    @staticmethod
    def leaf(array: Any) -> Any:
        with torch.inference_mode(False):
            if array.is_inference():  # Such a tensor can never be part of a graph.
                return array.clone().requires_grad_()
            return array.detach().requires_grad_()

    @staticmethod
    def tracked(array: Any) -> bool:
        return bool(array.requires_grad)

    def _parameters(self, ys: Sequence[Any]) -> list[Any]:
        """The tensors at which the graph ends, but for the leaves."""
        found = [y for y in ys if y is not None and y.requires_grad and y.grad_fn is None]
        found += [node.variable for node in _nodes(ys) if hasattr(node, "variable")]
        own = set(map(id, self.leaves))
        return [each for each in found if id(each) not in own]

    def has_parameters(self) -> bool:
        return bool(self._parameters(self.outputs))

    def backward(self, ys: list[Any], grads: list[Any]) -> None:
        if parameters := self._parameters(ys):
            with _explaining_checkpoints(ys):
                torch.autograd.backward(ys, grads, retain_graph=True, inputs=parameters)

    def grad(self, ys: list[Any], xs: Sequence[Any], grads: list[Any], record: bool) -> list[Any]:
        options = {"retain_graph": True, "create_graph": record, "allow_unused": True}
        with _explaining_checkpoints(ys), ExitStack() as hooks:
            if record:
                for node in _nodes(ys):
                    if isinstance(node, BackwardCFunction):
                        hooks.enter_context(node.register_hook(partial(_check_graph, node)))
            found = torch.autograd.grad(ys, xs, grads, **options)
        return [*map(_dense, found)]


@contextmanager
def _explaining_checkpoints(ys: Sequence[Any]) -> Iterator[None]:
    """A reentrant checkpoint refuses a pass that names its inputs, in words that name no bridge."""
    try:
        yield
    except RuntimeError as error:
        if any(node.name() == "CheckpointFunctionBackward" for node in _nodes(ys)):
            advice = "a reentrant checkpoint in its function. Pass use_reentrant=False"
            raise unsupported(advice) from error
        raise


def _nodes(ys: Sequence[Any]) -> Iterator[Any]:
    """Yield each node of the graph that leads to these outputs, once."""
    seen = {y.grad_fn for y in ys if y is not None and y.grad_fn is not None}
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


def _check_graph(node: Any, results: Sequence[Any], given: Sequence[Any]) -> None:
    """Raise if the backward pass of a custom ``Function`` has cut the graph of a gradient.

    Its derivative would otherwise pass for zero. That is right only if the gradient is always zero,
    so the pass is tried again with ones: forward mode gives it zeros.
    """
    if not any(x is not None and x.requires_grad for x in given):
        return
    if not any(map(_is_cut, results)):
        return
    error = unsupported(
        f"forward mode or second-order gradients through {node.name()}, which torch cannot "
        "differentiate"
    )
    present = [x is not None for x in given]
    ones = [torch.ones_like(x, requires_grad=True) for x in compress(given, present)]
    try:
        found = node.apply(*with_gaps(ones, present))
    except Exception as cause:
        raise error from cause
    if not isinstance(found, tuple):
        found = (found,)
    if any(_is_cut(x) and x.any() for x in compress(found, node.needs_input_grad)):
        raise error


def _is_cut(grad: Any) -> bool:
    """``once_differentiable`` leaves a node, which raises only if something lies beyond it."""
    if grad is None:
        return False
    is_error = grad.grad_fn is not None and grad.grad_fn.name() == "torch::autograd::Error"
    return is_error or not grad.requires_grad


def _dense(grad: Any) -> Any:
    """An embedding can give a sparse gradient, which no other framework takes for a dense input."""
    if grad is not None and grad.is_sparse:
        return grad.to_dense()
    return grad
