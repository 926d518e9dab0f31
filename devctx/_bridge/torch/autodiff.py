"""torch's part in a bridge. `eager` and `compiled` have its ways of calling one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ..._base.errors import DevctxError
from ..._base.locations import Location
from ..interface import (
    Autodiff,
    Function,
    Pullback,
    Spec,
    Tape,
    Undo,
    batch_axes,
    presence,
    unsupported,
    with_gaps,
    without_gaps,
)
from ..ops import Op
from . import compiled, direct, dry_runs, eager


class TorchAutodiff(Autodiff):
    """As a caller, torch gets a node or an operator. As a callee, it keeps its own graph."""

    compiles = has_parameters = True
    compiling = staticmethod(compiled.tracing)
    trace = staticmethod(compiled.trace)
    call_directly = staticmethod(direct.apply)
    outline = staticmethod(dry_runs.outline)

    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        """Record even if the callee's thread is under ``no_grad`` or in inference mode."""
        with torch.inference_mode(False), torch.enable_grad():
            leaves = list(map(_Tape.leaf, primals))
            outputs = function(*leaves)
        return outputs, _Tape(outputs, leaves)

    def zeros(self, spec: Spec) -> Any:
        return torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype))

    def vmap(self, function: Function, arrays: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        """Each example draws its own random numbers, as it would in a call of its own."""
        present: list[bool] = []

        def without_nones(*xs: Any) -> list[Any]:
            found = function(*xs)
            present.extend(presence(found))
            return without_gaps(found)

        axes = batch_axes(len(arrays), batched)
        return with_gaps(torch.vmap(without_nones, axes, randomness="different")(*arrays), present)

    def watching(self, note: Callable[[Undo], None]) -> AbstractContextManager[object]:
        return dry_runs.watching(note)

    def set_random_state(self, where: Location, key: bytes) -> None:
        """The key has the state of the CPU's generator, and then that of a GPU's, if any."""
        state, size = (
            torch.frombuffer(bytearray(key), dtype=torch.uint8),
            len(torch.get_rng_state()),
        )
        torch.set_rng_state(state[:size])
        if len(state) > size:
            torch.cuda.set_rng_state(state[size:], where.index)

    def is_marked_as_written(self, array: Any) -> bool:
        """Not every write shows: https://github.com/pytorch/pytorch/issues/13402"""
        return not array.is_inference() and array._version > 0

    def is_distributed(self) -> bool:
        return bool(torch.distributed.is_available() and torch.distributed.is_initialized())

    def call(self, op: Op, arrays: Sequence[Any]) -> Sequence[Any]:
        if torch.jit.is_tracing():  # It would record a constant.
            raise DevctxError("a bridge cannot be traced by torch.jit; use torch.export.")
        return eager.apply(eager.Job(op, []), 0, arrays)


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

    def parameters(self) -> set[int]:
        """The tensors at which the graph ends, but for the leaves."""
        ys = without_gaps(self.outputs)
        found = [y for y in ys if y.requires_grad and y.is_leaf]
        found += [node.variable for node in _nodes(ys) if hasattr(node, "variable")]
        return {*map(id, found)} - {*map(id, self.leaves)}

    def backward(self, ys: list[Any], given: list[Any]) -> list[Any]:
        torch.autograd.backward(ys, given, retain_graph=True)
        found = []
        for leaf in self.leaves:
            found.append(_dense(leaf.grad))
            leaf.grad = None
        return found

    def grad(self, ys: list[Any], xs: Sequence[Any], given: list[Any], record: bool) -> list[Any]:
        with ExitStack() as hooks:
            for node in _nodes(ys) if record else ():
                if isinstance(node, BackwardCFunction):
                    hooks.enter_context(node.register_hook(partial(_check_graph, node)))
            try:
                found = torch.autograd.grad(ys, xs, given, True, record, allow_unused=True)
            except RuntimeError as error:  # Its own words would name no bridge.
                if any(node.name() == "CheckpointFunctionBackward" for node in _nodes(ys)):
                    advice = "a reentrant checkpoint in its function. Pass use_reentrant=False"
                    raise unsupported(advice) from error
                raise
        return [*map(_dense, found)]


def _nodes(ys: Sequence[Any]) -> Iterator[Any]:
    """Yield each node of the graph that leads to these outputs, once."""
    seen = {y.grad_fn for y in ys if y.grad_fn is not None}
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
    if not (any(x.requires_grad for x in without_gaps(given)) and any(map(_is_cut, results))):
        return
    error = unsupported(
        f"forward mode or second-order gradients through {node.name()}, which torch cannot "
        "differentiate"
    )
    ones = [torch.ones_like(x, requires_grad=True) for x in without_gaps(given)]
    try:
        found = node.apply(*with_gaps(ones, presence(given)))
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
