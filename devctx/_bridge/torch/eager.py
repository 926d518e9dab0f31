"""A bridged call in eager code, as a node of torch's graph. So is each of its derivatives.

A node has edges only to its inputs, and the function's own parameters are not among those, or are
not even torch's. So a leaf, the *anchor*, stands for them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from ..._adapters.torch import forward_mode
from ..._base.errors import DevctxError
from ..._base.private import confirm, in_a_new_thread, private_api
from ..._base.registry import registry
from .. import reruns
from ..interface import Spec, differentiable, spread, unsupported, with_gaps
from ..ops import Graph, Op

_HOST = torch.device("cpu")


class Job:
    """An op, with the graphs of its call. Under ``vmap`` each example has one.

    A *ticket* is a position among them. Under a transform it is a tensor, so that it is batched.
    """

    #: The positions of the arrays that need a gradient, or carry a tangent.
    wanted: Sequence[int] = ()
    #: What `run` gave, if it has been run ahead of its node.
    ahead: tuple[int, list[Any]] | None = None

    def __init__(self, op: Op, graphs: list[Graph | None], transformed: Sequence[int] = ()) -> None:
        self.op, self.graphs = op, graphs
        #: A node turns gradient mode off. `to` would then let a parameter's gradient get lost.
        self.has_gradient_mode = torch.is_grad_enabled() and op.call.callee is not op.call.caller
        #: The positions among the function's arrays that a transform differentiates.
        self.transformed = transformed

    def like(self, op: Op) -> Job:
        """The job for another op of the same call."""
        job = Job(op, self.graphs, self.transformed)
        job.wanted, job.has_gradient_mode = self.wanted, self.has_gradient_mode
        return job

    def run(
        self, ticket: int, arrays: Sequence[Any], trainable: bool = False
    ) -> tuple[int, list[Any]]:
        """Return the ticket, and the results. A derivative may give None for zeros."""
        if self.op.is_derivative:
            return ticket, self.op.derivative(arrays, self.graphs[ticket])
        with torch.set_grad_enabled(self.has_gradient_mode):
            outputs, graph = reruns.forward(self.op, arrays, self.wanted, trainable)
        self.graphs.append(graph)
        return len(self.graphs) - 1, outputs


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
    return in_transform, super(torch.autograd.Function, _PlainNode).apply


def may_be_in_transform() -> bool:
    """Whether a transform of ``torch.func`` is running, or there is no way to tell."""
    private = outside_transforms()
    return private is None or private[0]()


def is_plain() -> bool:
    """Whether nothing but autograd's reverse mode can be at work."""
    return not (forward_mode.may_be_on() or may_be_in_transform())


@private_api(
    "torch's flags of a backward pass",
    fallback="a bridge's graph is freed with its result, and its function cannot have trainable "
    "parameters of its own",
)
@in_a_new_thread
def _flags() -> tuple[Callable[[], bool], Callable[[], bool]]:
    """Return the tests of whether the running pass keeps its graph, and goes to every leaf.

    They are first asked for in a backward pass, since torch's first one starts the driver.
    """
    retains = torch._C._autograd._get_current_graph_task_keep_graph
    is_whole, seen = torch.autograd._is_checkpoint_valid, []
    x = torch.ones(1, requires_grad=True)
    y = x + 1
    y.register_hook(lambda _: seen.extend([retains(), is_whole()]))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    confirm(seen == [True, False, False, True], "they do not follow the pass's arguments")
    return retains, is_whole


def is_training() -> bool:
    """Whether the running pass is a ``backward()``, which would reach a function's parameters."""
    if flags := _flags():
        return flags[1]()
    raise unsupported("a function with trainable parameters of its own on this torch. Pass them in")


def apply(job: Job, ticket: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    """Run a job as a node of torch's graph, or without one if nothing needs a gradient."""
    if not is_plain() or type(ticket) is not int:
        has_tangents = forward_mode.may_be_on()
        floats = [i for i, x in enumerate(arrays) if differentiable(x.dtype)]
        job.wanted = [i for i in floats if has_tangents or _needs_gradient(arrays[i])]
        if not job.op.is_derivative:
            wrapped = [i for i in job.wanted if _is_wrapped(arrays[i])]
            job.transformed = [i for i in wrapped if has_tangents or arrays[i].requires_grad]
        return _Node.apply(job, torch.as_tensor(ticket, device=_HOST), None, *arrays)[1:]  # type: ignore[no-any-return]
    if not torch.is_grad_enabled():
        return job.run(ticket, arrays)[1]
    job.wanted = [i for i, x in enumerate(arrays) if x.requires_grad]
    anchor = _run_ahead(job, ticket, arrays) if job.op.may_have_parameters else None
    if not job.wanted and anchor is None:
        return (job.ahead or job.run(ticket, arrays))[1]
    _, apply_node = outside_transforms()  # type: ignore[misc]
    return apply_node(job, ticket, anchor, *arrays)[1:]  # type: ignore[no-any-return]


def _run_ahead(job: Job, ticket: int, arrays: Sequence[Any]) -> Any:
    """Run the job, and return an anchor if the function turns out to have parameters."""
    job.ahead = job.run(ticket, arrays, trainable=True)
    graph = job.graphs[job.ahead[0]]
    if graph and graph.parameters:
        return torch.zeros((), device=_HOST, requires_grad=True)
    return None


def _needs_gradient(x: Any) -> bool:
    """For any of the transforms that have wrapped it, or for autograd beneath them."""
    inner = torch.func.debug_unwrap(x, recurse=False)
    return bool(x.requires_grad) or (inner is not x and _needs_gradient(inner))


def _is_wrapped(x: Any) -> bool:
    """Whether a transform of ``torch.func`` has wrapped the tensor."""
    return torch.func.debug_unwrap(x, recurse=False) is not x


def zeros_beside(arrays: Sequence[Any]) -> Callable[[Spec], Any]:
    """Return what makes zeros on the first of the arrays' devices that is not the CPU."""
    first = next((x for x in arrays if not x.is_cpu), arrays[0])
    return lambda spec: first.new_zeros(spec.shape, dtype=getattr(torch, spec.dtype))


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """It takes a job, a ticket, an anchor or None, and the arrays. Its first result is a ticket."""

    @classmethod
    def apply(cls, job: Job, ticket: Any, anchor: Any, *arrays: Any) -> Any:
        """Each transform calls this again, a level down. Beneath the last, autograd takes over."""
        if job.op.may_have_parameters and torch.is_grad_enabled():
            # While a transform that differentiates is on, it wraps even a new tensor.
            if not any(map(_is_wrapped, (ticket, *arrays, torch.empty(0, device=_HOST)))):
                job = job.like(job.op)  # Under vmap, the examples have shared it so far.
                anchor = _run_ahead(job, int(ticket), arrays)
        return super().apply(job, ticket, anchor, *arrays)

    @staticmethod
    def forward(job: Job, ticket: Any, _: Any, *arrays: Any) -> tuple[Any, ...]:
        number, results = job.ahead or job.run(int(ticket), arrays)
        job.ahead = None
        if job.op.is_derivative:
            results = job.op.or_zeros(results, arrays, zeros_beside(arrays))
        if type(ticket) is int:
            return number, *results
        return torch.tensor(number, device=_HOST), *results

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        """torch raises if a residual is changed before the backward pass."""
        job, _, _, *arrays = inputs
        ctx.ticket, *results = outputs
        ctx.job, ctx.like = job, Spec.of(arrays[0])
        ctx.given = [differentiable(y.dtype) for y in results]
        ctx.save_for_backward(*job.op.residuals(arrays))
        if type(ctx.ticket) is not int:
            ctx.save_for_forward(*job.op.residuals(arrays))
            ctx.outputs = [*map(Spec.of, results)]
        if job.op.call.has_graph:  # Zero times an infinite slope would be NaN.
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, _: Any, *cotangents: Any) -> tuple[Any, ...]:
        """Each level of transforms wants its own gradients, so torch is asked which."""
        residuals, job = ctx.saved_tensors, ctx.job  # The first raises if the graph has been freed.
        _, _, has_anchor, *needs = ctx.needs_input_grad
        wanted = [*compress(range(len(needs)), needs)]
        found: list[Any] = []
        trains = has_anchor and is_training()
        if wanted or trains:
            given = [ok and x is not None for ok, x in zip(ctx.given, cotangents, strict=True)]
            derivative = Job(
                job.op.vjp(wanted, given, ctx.like, trains), job.graphs, job.transformed
            )
            found += apply(derivative, ctx.ticket, [*residuals, *compress(cotangents, given)])
        if residuals and (flags := _flags()) and not flags[0]():
            ctx.job = None  # The callee's graph goes when torch's does.
        return None, None, None, *spread(found, wanted, len(needs))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, ___: Any, *tangents: Any) -> tuple[Any, ...]:
        wanted = [i for i in ctx.job.wanted if tangents[i] is not None]
        derivative = ctx.job.like(ctx.job.op.jvp(wanted, ctx.outputs))
        arrays = [*ctx.saved_tensors, *(tangents[i] for i in wanted)]
        return None, *with_gaps(apply(derivative, ctx.ticket, arrays), ctx.given)

    @staticmethod
    def vmap(info: Any, axes: Any, job: Job, ticket: Any, _: None, *arrays: Any) -> Any:
        """Make one call if the bridge is vectorised, and otherwise one for each example."""
        size = info.batch_size
        if not size:
            raise DevctxError("a bridge cannot be mapped over an empty batch in eager code.")
        batched = [axis is not None for axis in axes[3:]]
        tickets, *columns = [
            x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip((ticket, *arrays), (axes[1], *axes[3:]), strict=True)
        ]
        if whole := job.op.mapped(batched, size, job.transformed):
            for position, is_batched in enumerate(whole.batched):
                if not is_batched:
                    columns[position] = arrays[position]
            ticket, *results = _Node.apply(job.like(whole), tickets[0], None, *columns)
            return (ticket.expand(size), *results), 0
        examples = zip(tickets.unbind(), *[x.unbind() for x in columns], strict=True)
        rows = [_Node.apply(job, own, None, *example) for own, *example in examples]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0


class _PlainNode(torch.autograd.Function):  # type: ignore[misc]
    """The same outside transforms. torch takes twice as long for one that has ``setup_context``."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        outputs = _Node.forward(*inputs)
        _Node.setup_context(ctx, inputs, outputs)
        return outputs

    backward = _Node.backward


# A backward pass that compiled code starts would otherwise be compiled, with the callee in it.
registry.eager("the backward pass of an eager bridge runs eagerly")(_Node.backward)
