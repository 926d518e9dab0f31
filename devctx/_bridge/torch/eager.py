"""A bridged call in eager code, as a node of torch's graph. So is each of its backward passes.

There are two nodes. `_Bridged` is the quick one, for ordinary autograd. `_Transformed` has the form
that ``torch.func`` and forward mode need.

A node has edges only to its inputs, and the function's own parameters are not among those, or are
not even torch's. So a leaf, the *anchor*, stands for them, and its hook passes the gradients on.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from ..._adapters.torch import forward_mode
from ..._base.errors import DevctxError
from ..._base.private import confirm, in_a_new_thread, private_api
from ..._base.registry import registry
from ..interface import (
    Call,
    Pass,
    Record,
    differentiable,
    mask_for_one_call,
    or_zeros,
    pushing,
    spread,
    with_gaps,
)

_HOST = torch.device("cpu")


class Job:
    """The forward pass of a call if there are no ``passes``, and otherwise the last of them."""

    #: The positions of the arrays that need a gradient, or carry a tangent.
    wanted: Sequence[int] = ()
    #: Of a forward pass, those for which a transform of ``torch.func`` wants one.
    transformed: Sequence[int] = ()
    #: What `run` gave, if it has been run ahead of its node.
    ahead: tuple[int, list[Any]] | None = None
    #: For the function's own parameters, the backward pass that is yet to be added to them.
    pending: tuple[Any, ...] | None = None
    #: In `_Transformed`, whether an anchor for those parameters follows the arrays.
    has_anchor = False

    def __init__(self, call: Call, passes: Sequence[Pass], records: list[Record | None]) -> None:
        #: Under ``vmap`` each example has a record. A *ticket* is a position in this list.
        self.call, self.passes, self.records = call, passes, records

    def further(self, *passes: Pass) -> Job:
        """The job that goes through these further passes, from the same records."""
        job = Job(self.call, (*self.passes, *passes), self.records)
        job.transformed = self.transformed
        return job

    def run(
        self, ticket: int, arrays: Sequence[Any], records: bool = False
    ) -> tuple[int, list[Any]]:
        """The ticket, and the outputs or the gradients."""
        if self.ahead:
            result, self.ahead = self.ahead, None
            return result
        if not self.passes:
            outputs, record = self.call.forward(arrays, self.wanted, records=records)
            self.records.append(record)
            return len(self.records) - 1, outputs
        found = self.call.backward(arrays, self.passes, self.records[ticket])
        return ticket, or_zeros(found, arrays, self.passes[-1], torch.zeros_like)


@private_api(
    "torch's test for a torch.func transform",
    fallback="a bridge is slower, and breaks torch.compile's graph",
)
@in_a_new_thread
def outside_transforms() -> tuple[Callable[[], bool], Callable[..., Any]]:
    """The test, and ``Function.apply`` without the wrapper that makes the same test slowly."""
    in_transform, seen = torch._C._are_functorch_transforms_active, []

    def look(x: Any) -> Any:
        seen.append(in_transform())
        return x

    torch.func.vmap(look)(torch.zeros(1))
    confirm(seen == [True] and not in_transform(), "it does not tell whether vmap is running")

    class Double(torch.autograd.Function):  # type: ignore[misc]
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    y = super(torch.autograd.Function, Double).apply(torch.ones(1, requires_grad=True))
    confirm(y.item() == 2 and y.grad_fn, "a Function cannot be applied without its wrapper")
    return in_transform, super(torch.autograd.Function, _Bridged).apply


def may_be_in_transform() -> bool:
    """Whether a transform of ``torch.func`` is running, or there is no way to tell."""
    private = outside_transforms()
    return private is None or private[0]()


@private_api(
    "torch's flag for a retained graph",
    fallback="a bridge's record is freed with its result, and not by the backward pass",
)
@in_a_new_thread
def _retains_graph() -> Any:
    """Return the function that says whether the running backward pass keeps its graph.

    It is first asked for in a backward pass, since torch's first one starts the driver.
    """
    ask, seen = torch._C._autograd._get_current_graph_task_keep_graph, []
    y = torch.ones(1, requires_grad=True) + 1
    y.register_hook(lambda _: seen.append(ask()))
    y.backward(retain_graph=True)
    y.backward()
    confirm(seen == [True, False], "it does not follow retain_graph")
    return ask


def apply(job: Job, ticket: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    """Run a job as a node of torch's graph, or without one if nothing needs a gradient."""
    has_tangents = forward_mode.may_be_on()
    if has_tangents or may_be_in_transform() or type(ticket) is not int:
        floats = [i for i, x in enumerate(arrays) if differentiable(x.dtype)]
        job.wanted = [i for i in floats if has_tangents or _needs_gradient(arrays[i])]
        if not job.passes:
            job.transformed = [
                i for i in job.wanted if _is_differentiated_by_a_transform(arrays[i])
            ]
        return _Transformed.apply(job, torch.as_tensor(ticket, device=_HOST), *arrays)[1:]  # type: ignore[no-any-return]
    anchor = None
    if torch.is_grad_enabled():
        job.wanted = [i for i, x in enumerate(arrays) if x.requires_grad]
        if job.call.may_have_parameters:
            anchor = _anchor_for_parameters(job, ticket, arrays)
    if not job.wanted and anchor is None:
        return job.run(ticket, arrays)[1]
    _, apply_bridged = outside_transforms()  # type: ignore[misc]
    return apply_bridged(job, ticket, anchor, *arrays)  # type: ignore[no-any-return]


def _anchor_for_parameters(job: Job, ticket: int, arrays: Sequence[Any]) -> Any:
    """Run the job. If the function has parameters of its own, return a leaf that stands for them.

    torch reaches it in ``backward()`` and not in ``grad()``, as it would the parameters.
    """
    job.ahead = job.run(ticket, arrays, records=True)
    ticket, _ = job.ahead
    record = job.records[ticket]
    if record is None or not record.has_parameters:
        return None
    anchor, alive = torch.zeros((), device=_HOST, requires_grad=True), weakref.ref(job)

    def accumulate(_: object) -> None:
        if (job := alive()) and job.pending:
            pending, job.pending = job.pending, None
            job.call.accumulate(*pending)

    anchor.register_post_accumulate_grad_hook(accumulate)
    return anchor


def _needs_gradient(x: Any) -> bool:
    """For any of the transforms that have wrapped it, or for autograd beneath them."""
    inner = torch.func.debug_unwrap(x, recurse=False)
    return bool(x.requires_grad) or (inner is not x and _needs_gradient(inner))


def _is_wrapped(x: Any) -> bool:
    """Whether a transform of ``torch.func`` has wrapped the tensor."""
    return torch.func.debug_unwrap(x, recurse=False) is not x


def _is_differentiated_by_a_transform(x: Any) -> bool:
    """Whether the tensor's gradient is wanted by a transform, and not only by autograd."""
    return _is_wrapped(x) and bool(x.requires_grad or forward_mode.may_be_on())


def _backward(
    ctx: Any, ticket: Any, wanted: Sequence[int], inputs: Sequence[Any], grads: Sequence[Any]
) -> list[Any]:
    """A node's backward pass: a gradient or None for each input.

    It is a node itself if torch is recording, so that it can be differentiated in turn.
    """
    job, given = ctx.job, ctx.given
    if job.call.needs_record:
        given = [ok and grad is not None for ok, grad in zip(given, grads, strict=True)]
    last, arrays = Pass(wanted, given), (*inputs, *compress(grads, given))
    if ctx.has_anchor:
        job.pending = arrays, (*job.passes, last), job.records[ticket]
    if not wanted:
        found: Sequence[Any] = []
    elif type(ticket) is int and not (torch.is_grad_enabled() or may_be_in_transform()):
        found = job.call.backward(arrays, (*job.passes, last), job.records[ticket])
    else:
        found = apply(job.further(last), ticket, arrays)
    retains_graph = _retains_graph()
    if retains_graph and not retains_graph():  # The callee's graph goes when torch's does.
        if ctx.has_anchor:
            job.records = []  # The anchor is yet to need the job.
        else:
            ctx.job = None
    if len(found) == len(inputs):
        return [*found]
    return spread(found, wanted, len(inputs))


class _Bridged(torch.autograd.Function):  # type: ignore[misc]
    """The node for ordinary autograd."""

    @staticmethod
    def forward(ctx: Any, job: Job, ticket: int, anchor: Any, *arrays: Any) -> tuple[Any, ...]:
        """Save the inputs, so that torch raises if one is changed before the backward pass."""
        ctx.ticket, outputs = job.run(ticket, arrays)
        ctx.job, ctx.given = job, [differentiable(y.dtype) for y in outputs]
        ctx.has_anchor = anchor is not None
        ctx.save_for_backward(*arrays)
        if job.call.needs_record:  # Zero times an infinite slope would be NaN.
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        """The anchor gets a zero, which is only there to have its hook called."""
        saved = ctx.saved_tensors  # This raises if the graph has been freed.
        found = _backward(ctx, ctx.ticket, ctx.job.wanted, saved, grads)
        for_anchor = None
        if ctx.has_anchor:
            for_anchor = torch.zeros((), device=_HOST)
        return None, None, for_anchor, *found


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """The slower form that ``torch.func`` needs. The ticket is a tensor, so that it is batched."""

    @classmethod
    def apply(cls, job: Job, ticket: Any, *arrays: Any) -> Any:
        """Add an anchor, once no transform is left to peel off.

        Each transform calls this again, a level down. Beneath the last, autograd takes over.
        """
        if job.call.may_have_parameters and torch.is_grad_enabled() and not job.ahead:
            # While a transform that differentiates is on, it wraps even a new tensor.
            if not any(map(_is_wrapped, (ticket, *arrays, torch.empty(0, device=_HOST)))):
                job = copy.copy(job)  # Under vmap, the examples have shared it so far.
                if (anchor := _anchor_for_parameters(job, int(ticket), arrays)) is not None:
                    job.has_anchor, arrays = True, (*arrays, anchor)
        return super().apply(job, ticket, *arrays)

    @staticmethod
    def forward(job: Job, ticket: Any, *arrays: Any) -> tuple[Any, ...]:
        number, outputs = job.run(int(ticket), arrays)
        return torch.tensor(number, device=_HOST), *outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        """Save the ticket and the inputs, for reverse mode and for forward mode."""
        ctx.job, _, *arrays = inputs
        ctx.given = [differentiable(y.dtype) for y in outputs[1:]]
        ctx.has_anchor = ctx.job.has_anchor
        if ctx.has_anchor:
            arrays.pop()
        ctx.likes = [(y.shape, y.dtype, y.device) for y in compress(outputs[1:], ctx.given)]
        ctx.save_for_backward(outputs[0], *arrays)
        ctx.save_for_forward(outputs[0], *arrays)
        if ctx.job.call.needs_record:
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: Any) -> tuple[Any, ...]:
        """Each level of transforms wants its own gradients, so torch is asked which."""
        ticket, *arrays = ctx.saved_tensors
        wanted = [i for i in range(len(arrays)) if ctx.needs_input_grad[2 + i]]
        found = _backward(ctx, ticket, wanted, arrays, grads)
        if ctx.has_anchor:
            found.append(torch.zeros((), device=_HOST))
        return None, None, *found

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Any) -> tuple[Any, ...]:
        """Carry the tangents forward by the two passes of `pushing`."""
        ticket, *arrays = ctx.saved_tensors
        wanted = [i for i in ctx.job.wanted if tangents[i] is not None]
        zeros = [
            torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.likes
        ]
        job = ctx.job.further(*pushing(len(arrays), wanted, ctx.given))
        found = apply(job, ticket, [*arrays, *zeros, *(tangents[i] for i in wanted)])
        return None, *with_gaps(found, ctx.given)

    @staticmethod
    def vmap(info: Any, axes: Any, job: Job, *tensors: Any) -> Any:
        """Make one call if the bridge is vectorised, and otherwise one for each example."""
        size, axes = info.batch_size, axes[1:]
        if not size:
            raise DevctxError("a bridge cannot be mapped over an empty batch in eager code.")
        batched = [axis is not None for axis in axes]
        if mask := mask_for_one_call(job.call, job.passes, job.transformed, batched):
            outputs = _all_at_once(job, mask, size, axes, tensors)
        else:
            columns = [
                [x] * size if axis is None else x.unbind(axis)
                for x, axis in zip(tensors, axes, strict=True)
            ]
            rows = [_Transformed.apply(job, *example) for example in zip(*columns, strict=True)]
            outputs = tuple(map(torch.stack, zip(*rows, strict=True)))
        return outputs, (0,) * len(outputs)


def _all_at_once(job: Job, mask: Sequence[bool], size: int, axes: Any, tensors: Any) -> Any:
    """Apply one job to the whole batch, whose examples then share a ticket and a record."""
    whole = Job(job.call.mapped(mask), job.passes, job.records)
    whole.wanted, whole.transformed = job.wanted, job.transformed
    ticket, *arrays = [
        x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)
    ]
    for position in range(len(mask), len(arrays)):  # Every gradient is for a batch.
        if axes[1 + position] is None:
            arrays[position] = arrays[position].expand(size, *arrays[position].shape)
    if job.passes:  # The examples all have the forward pass's one ticket.
        ticket = ticket[0]
    ticket, *outputs = _Transformed.apply(whole, ticket, *arrays)
    return ticket.expand(size), *outputs


# A backward pass that compiled code starts would otherwise be compiled, with the callee in it.
for _function in (_Bridged.backward, _Transformed.backward):
    registry.eager("the backward pass of an eager bridge runs eagerly")(_function)
