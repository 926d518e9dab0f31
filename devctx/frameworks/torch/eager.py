"""A bridged call in eager code, as a node of torch's graph. So is each of its backward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import attrgetter
from typing import Any

import torch

from ...plugin import DevctxError, confirm, in_a_new_thread, private_api
from ...plugin.autodiff import Call, Pass, Record, differentiable, spread, unsupported
from . import dynamo, forward_mode, keep_eager

_requires_grad, _dtype = attrgetter("requires_grad"), attrgetter("dtype")
_HOST = torch.device("cpu")


class Job:
    """The forward pass of a call if there are no ``passes``, and otherwise the last of them."""

    def __init__(self, call: Call, passes: Sequence[Pass], records: list[Record | None]) -> None:
        #: Under ``vmap`` each example has a record. A *ticket* is a position in this list.
        self.call, self.passes, self.records = call, passes, records
        self.wanted: Sequence[int] = ()

    def run(self, ticket: int, arrays: Sequence[Any]) -> tuple[int, list[Any]]:
        if not self.passes:
            outputs, record = self.call.forward(arrays, self.wanted)
            self.records.append(record)
            return len(self.records) - 1, outputs
        found = self.call.backward(arrays, self.passes, self.records[ticket])
        both = zip(found, self.passes[-1].wanted, strict=True)
        return ticket, [torch.zeros_like(arrays[i]) if grad is None else grad for grad, i in both]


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
    private = outside_transforms()
    return private is None or private[0]()


@private_api(
    "torch's flag for a retained graph",
    fallback="a bridge's record is freed with its result, and not by the backward pass",
)
@in_a_new_thread
def _retains_graph() -> Any:
    """It is first asked for in a backward pass, since torch's first one starts the driver."""
    ask, seen = torch._C._autograd._get_current_graph_task_keep_graph, []
    y = torch.ones(1, requires_grad=True) + 1
    y.register_hook(lambda _: seen.append(ask()))
    y.backward(retain_graph=True)
    y.backward()
    confirm(seen == [True, False], "it does not follow retain_graph")
    return ask


def refuse_forward_mode(tensors: Sequence[Any]) -> None:
    if forward_mode.may_be_on() and any(map(forward_mode.has_tangent, tensors)):
        raise unsupported("forward mode")


def apply(job: Job, ticket: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    if may_be_in_transform() or type(ticket) is not int:
        job.wanted = [i for i, x in enumerate(arrays) if _needs_gradient(x)]
        return _Transformed.apply(job, torch.as_tensor(ticket, device=_HOST), *arrays)[1:]  # type: ignore[no-any-return]
    if torch.is_grad_enabled():
        job.wanted = [*compress(count(), map(_requires_grad, arrays))]
    if not job.wanted:
        return job.run(ticket, arrays)[1]
    _, apply_bridged = outside_transforms()  # type: ignore[misc]
    return apply_bridged(job, ticket, *arrays)  # type: ignore[no-any-return]


def _needs_gradient(x: Any) -> bool:
    """For any of the transforms that have wrapped it, or for autograd beneath them."""
    inner = torch.func.debug_unwrap(x, recurse=False)
    return bool(x.requires_grad) or (inner is not x and _needs_gradient(inner))


def _backward(
    ctx: Any, ticket: Any, wanted: Sequence[int], inputs: Sequence[Any], grads: Sequence[Any]
) -> tuple[Any, ...]:
    job, given = ctx.job, ctx.given
    if job.call.needs_record:
        given = [ok and grad is not None for ok, grad in zip(given, grads, strict=True)]
    passes, arrays = (*job.passes, Pass(wanted, given)), (*inputs, *compress(grads, given))
    if type(ticket) is int and not (torch.is_grad_enabled() or may_be_in_transform()):
        found: Sequence[Any] = job.call.backward(arrays, passes, job.records[ticket])
    else:
        found = apply(Job(job.call, passes, job.records), ticket, arrays)
    retains_graph = _retains_graph()
    if retains_graph and not retains_graph():
        ctx.job = None  # The callee's graph goes when torch's does.
    return None, None, *(found if len(found) == len(inputs) else spread(found, wanted, len(inputs)))


class _Bridged(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, job: Job, ticket: int, *arrays: Any) -> tuple[Any, ...]:
        ctx.ticket, outputs = job.run(ticket, arrays)
        ctx.job, ctx.given = job, [*map(differentiable, map(_dtype, outputs))]
        ctx.save_for_backward(*arrays)
        if job.call.needs_record:  # Zero times an infinite slope would be NaN.
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors  # This raises if the graph has been freed.
        return _backward(ctx, ctx.ticket, ctx.job.wanted, saved, grads)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """The slower form that ``torch.func`` needs. The ticket is a tensor, so that it is batched."""

    @staticmethod
    def forward(job: Job, ticket: Any, *arrays: Any) -> tuple[Any, ...]:
        number, outputs = job.run(int(ticket), arrays)
        return torch.tensor(number, device=_HOST), *outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        ctx.job, ctx.given = inputs[0], [differentiable(y.dtype) for y in outputs[1:]]
        ctx.save_for_backward(outputs[0], *inputs[2:])

    @staticmethod
    def backward(ctx: Any, _: Any, *grads: Any) -> tuple[Any, ...]:
        ticket, *arrays = ctx.saved_tensors
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        return _backward(ctx, ticket, wanted, arrays, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise unsupported("forward mode")

    @staticmethod
    def vmap(info: Any, axes: Any, job: Job, *tensors: Any) -> Any:
        if not info.batch_size:
            raise DevctxError("a bridge cannot be mapped over an empty batch in eager code.")
        columns = [
            [x] * info.batch_size if axis is None else x.unbind(axis)
            for x, axis in zip(tensors, axes[1:], strict=True)
        ]
        rows = [_Transformed.apply(job, *example) for example in zip(*columns, strict=True)]
        outputs = tuple(map(torch.stack, zip(*rows, strict=True)))
        return outputs, (0,) * len(outputs)


# A backward pass that compiled code starts would otherwise be compiled, with the callee in it.
for _function in (_Bridged.backward, _Transformed.backward):
    keep_eager(_function, "the backward pass of an eager bridge runs eagerly")
    dynamo.keep_eager(_function)
