"""A bridged call in eager code, as a node of torch's graph. So is each of its backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, count
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from ...plugin import DevctxError, private
from ...plugin.autodiff import Call, Pass, Record, differentiable, spread, unsupported

_keeps_graph = private("torch._C:_autograd._get_current_graph_task_keep_graph") or (lambda: True)
in_transform = private("torch._C:_are_functorch_transforms_active")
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


def refuse_forward_mode(tensors: Sequence[Any]) -> None:
    if getattr(forward_ad, "_current_level", 0) >= 0:
        if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise unsupported("forward mode")


def apply(job: Job, ticket: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    if not in_transform or in_transform() or type(ticket) is not int:
        job.wanted = [i for i, x in enumerate(arrays) if _needs_gradient(x)]
        return _Transformed.apply(job, torch.as_tensor(ticket, device=_HOST), *arrays)[1:]  # type: ignore[no-any-return]
    if torch.is_grad_enabled():
        job.wanted = [*compress(count(), map(_requires_grad, arrays))]
    return _apply_bridged(job, ticket, *arrays) if job.wanted else job.run(ticket, arrays)[1]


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
    if type(ticket) is int and not (torch.is_grad_enabled() or in_transform()):
        found: Sequence[Any] = job.call.backward(arrays, passes, job.records[ticket])
    else:
        found = apply(Job(job.call, passes, job.records), ticket, arrays)
    if not _keeps_graph():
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


# torch's own wrapper around this only looks for transforms, as `apply` has just done.
_apply_bridged = super(torch.autograd.Function, _Bridged).apply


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
