"""How JAX's transformations treat the bridge's primitive.

Its derivative is the same primitive with two more passes, which is linear in the tangents. Forward
mode runs that. Reverse mode transposes it, which gives an ordinary backward pass.

Three further rules keep JAX from treating a call as the pure operation that it seems to be. One has
a checkpoint save its results. One keeps it in its loop. One drops its record when no ticket is
used. JAX's tables for those are private, so each rule is registered by a trial.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any

import jax
import numpy
from jax.interpreters import ad, batching

from ..._base.private import confirm, in_a_new_thread, private_api
from ..interface import Pass, Spec, differentiable, mask_for_one_call, pushing
from .graphs import Site
from .primitive import MIXED, Job, Ticket, primitive, staging


def conjugate(x: Any) -> Any:
    """JAX's complex gradients are the conjugates of torch's."""
    if x is not None and x.dtype.kind == "c":
        return x.conj()
    return x


def _derivative(primals: Sequence[Any], tangents: Sequence[Any], *, job: Job) -> tuple[Any, Any]:
    """The rule for ``jvp``: the job itself, and then one that carries the tangents forward."""
    primals, tangents = [*map(_as_array, primals)], [*map(_as_array, tangents)]
    if job.zeros:
        start = len(primals) - len(job.passes[-1].given)
        tangents = [*tangents[:start], *[None] * len(job.zeros), *tangents[start:]]
        job, primals = job.with_zeros(primals)
    start = 1 if job.passes else 0  # A backward pass takes a ticket, and the forward one gives it.
    moving = {
        position: tangent
        for position, tangent in enumerate(tangents[start:])
        if tangent is not None
        and type(tangent) is not ad.Zero
        and tangent.dtype != jax.dtypes.float0
    }
    if job.passes:
        outputs = results = job(*primals)
        ticket = primals[0]
    else:
        if job.wanted:  # For a higher order, each record is used more than once.
            job.site.spare = 4
        wanted = tuple(sorted({*job.wanted, *moving}))
        job.site.wanted.update(wanted)
        job = replace(job, wanted=wanted, repeated=job.repeated or _cannot_keep_records())
        ticket, *results = outputs = job(*primals)
    found = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    given = [differentiable(y.dtype) for y in results]
    if moving and any(given):
        passes = *job.passes, *pushing(len(primals) - start, list(moving), given)
        zeros = tuple(map(Spec.of, compress(results, given)))
        push = Job(job.site, passes, job.wanted, zeros=zeros)
        pushed = push(ticket, *primals[start:], *moving.values())
        places = compress(range(len(outputs) - len(results), len(outputs)), given)
        for position, tangent in zip(places, pushed, strict=True):
            found[position] = tangent
    return outputs, found


def _as_array(x: Any) -> Any:
    """``jax.jvp`` passes Python's numbers on as they are."""
    if isinstance(x, (int, float, complex)):
        return jax.numpy.asarray(x)
    return x


def _transpose(cotangents: Sequence[Any], *arrays: Any, job: Job) -> list[Any]:
    """The rule for reverse mode: turn a job that carries tangents forward into a backward pass.

    It also notes on the site whether any gradient was wanted. If none ever is, the call is only a
    metric, and its records need not be kept.
    """
    if not job.zeros:
        raise NotImplementedError("a bridge cannot be transposed; differentiate it instead")
    *earlier, first, _ = job.passes
    known, tangents = arrays[: -len(first.wanted)], arrays[-len(first.wanted) :]
    is_used = [type(x) is not ad.Zero for x in cotangents]
    if not any(is_used):
        job.site.was_passed_over = True
        return [None] * len(arrays)
    job.site.is_needed = True
    if not job.site.call.needs_record:  # A hand-written backward is given zeros.
        is_used = [True] * len(is_used)
    grads = [
        conjugate(jax.numpy.asarray(ad.instantiate_zeros(x))) for x in compress(cotangents, is_used)
    ]
    used = iter(is_used)
    last = Pass(first.wanted, tuple(ok and next(used) for ok in first.given))
    found = Job(job.site, (*earlier, last), job.wanted)(*known, *grads)
    both = zip(tangents, found, strict=True)
    return [None] * len(known) + [
        conjugate(g) if ad.is_undefined_primal(x) else None for x, g in both
    ]


def _batched(arrays: Sequence[Any], axes: Sequence[Any], *, job: Job) -> tuple[Any, list[int]]:
    """The rule for ``vmap``: one call if the bridge is vectorised, or one for each example."""
    mapped = {
        i: _xp(x).moveaxis(x, axis, 0)
        for i, (x, axis) in enumerate(zip(arrays, axes, strict=True))
        if axis is not None
    }
    size = len(next(iter(mapped.values())))
    batched = [axis is not None for axis in axes] + [False] * len(job.zeros)
    if not job.passes:
        batched.insert(0, False)  # It stands for the ticket, which only a backward pass takes.
    # A pass may have been made before an outer derivative added to what its forward pass wants.
    wanted = [*job.site.wanted] if job.wanted else []
    mask = mask_for_one_call(job.site.call, job.passes, wanted, batched)

    def one(example: dict[int, Any]) -> list[Any]:
        return job(*[example.get(i, x) for i, x in enumerate(arrays)])

    if mask and size:
        outputs = _all_at_once(
            job, mask, size, [mapped.get(i, x) for i, x in enumerate(arrays)], axes
        )
    elif not size or staging():
        if not job.passes:
            job.site.batch *= max(size, 1)
        outputs = jax.lax.map(one, mapped)
    else:  # With values at hand it is a plain loop, which needs no shapes.
        rows = [one({i: x[n] for i, x in mapped.items()}) for n in range(size)]
        outputs = [_xp(column[0]).stack(column) for column in zip(*rows, strict=True)]
    return outputs, [0] * len(outputs)


def _all_at_once(job: Job, mask: tuple[bool, ...], size: int, arrays: list[Any], axes: Any) -> Any:
    """Bind one job for the whole batch, whose examples then share a ticket and a record."""
    zeros = tuple(Spec((size, *shape), dtype) for shape, dtype in job.zeros)
    whole = replace(job, site=job.site.mapped(mask, size), zeros=zeros)
    if not job.passes:
        ticket, *outputs = whole(*arrays)
        return [_xp(ticket).broadcast_to(ticket, (size, *ticket.shape)), *outputs]
    for position in range(1 + len(mask), len(arrays)):  # Every gradient is for a batch.
        if axes[position] is None:
            arrays[position] = jax.lax.broadcast(arrays[position], (size,))
    tickets, *rest = arrays
    return whole(_shared_ticket(tickets, job.site.label), *rest)


def _shared_ticket(tickets: Any, label: int) -> Any:
    """Return the batch's one ticket. After a ``cond``, only some of the examples have it."""
    xp, is_own = _xp(tickets), tickets[:, 0] == label
    ticket = tickets[is_own.argmax()]
    is_mixed = (is_own & (tickets[:, 1] != ticket[1])).any()
    return xp.where(is_mixed, numpy.array(Ticket(label, MIXED), "uint32"), ticket)


def _xp(x: Any) -> Any:
    """A ticket stays on the host."""
    return numpy if isinstance(x, numpy.ndarray) else jax.numpy


ad.primitive_jvps[primitive] = _derivative
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batched


def _cannot_keep_records() -> bool:
    """Whether a forward pass that is being differentiated now has to do without a record."""
    return not (prunes_tickets() and saves_forward_passes()) and staging()


def _site_for_a_trial() -> tuple[Site, Any]:
    """A site that is only ever traced, and what it takes and gives."""
    site, x = Site(None), jax.ShapeDtypeStruct((), "float32")  # type: ignore[arg-type]
    site.specs = [Spec.of(x)]
    return site, x


@contextmanager
def _on_trial(rules: Any, rule: Any) -> Iterator[None]:
    """Register a rule in one of JAX's tables, and take it out again if the block raises."""
    rules[primitive] = rule
    try:
        yield
    except Exception:
        del rules[primitive]
        raise


def _in_checkpoint(
    is_saveable: Any, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Any
) -> tuple[Any, Any, list[bool], list[bool], list[Any]]:
    """A checkpoint would make a pass twice. Have it keep the results, and make the record small.

    It returns the equation for now and the one for later, whether each result is unknown now,
    whether each is at hand later without being saved, and the inputs that have to be saved.
    """
    count = len(equation.outvars)
    if any(unknown):
        saved = [x for x, ok in zip(equation.invars, at_hand, strict=True) if not ok]
        return None, equation, [True] * count, [True] * count, saved
    job = equation.params["job"]
    if is_saveable(primitive, *[x.aval for x in equation.invars], job=job) is not True:
        equation = equation.replace(params={"job": replace(job, checkpointed=True)})
    return equation, None, [False] * count, [False] * count, []


@private_api(
    "JAX's rules for checkpoints",
    fallback="in compiled code, a bridge's function has to be pure, and runs more than once",
)
@in_a_new_thread
def saves_forward_passes() -> bool:
    """Register `_in_checkpoint`, and see that a checkpoint then makes a pass once."""
    from jax.interpreters.partial_eval import partial_eval_jaxpr_custom_rules as rules

    site, x = _site_for_a_trial()
    loss = jax.checkpoint(lambda w, x: (w * Job(site)(x)[1]) ** 2)
    with _on_trial(rules, _in_checkpoint):
        program = str(jax.make_jaxpr(jax.value_and_grad(loss))(x, x))
        runs = program.count(primitive.name), program.count("checkpointed=True")
        confirm(runs == (1, 1), "a checkpoint does not use the bridge's rule")
    return True


def _pruned(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """If nothing takes the ticket, there will be no backward pass to keep a record for."""
    equation = rest[-1]  # From JAX 0.12, the live inputs come before it.
    job = equation.params["job"]
    if not any(used):
        if job.zeros:
            job.site.was_passed_over = True
        return [False] * len(equation.invars), None
    if job.wanted and not job.passes and not used[0]:
        equation = equation.replace(params={"job": replace(job, wanted=())})
    return [True] * len(equation.invars), equation


@private_api(
    "JAX's removal of dead code",
    fallback="in compiled code, a bridge's function runs again for its gradient",
)
@in_a_new_thread
def prunes_tickets() -> bool:
    """Register `_pruned`, and see that JAX calls it."""
    from jax.interpreters.partial_eval import dce_jaxpr, dce_rules

    site, x = _site_for_a_trial()
    program = jax.make_jaxpr(lambda x: Job(site, wanted=(0,))(x)[1])(x).jaxpr
    with _on_trial(dce_rules, _pruned):
        (equation,) = dce_jaxpr(program, [True])[0].eqns
        confirm(not equation.params["job"].wanted, "it does not use the bridge's rule")
    return True


#: In JAX 0.6, the two places that hoist from a loop, each with the function that it calls for that.
#: Later releases have one function for both.
_HOISTING_CALLS = {
    ("_scan_partial_eval", "trace_to_jaxpr_nounits"),
    ("_scan_partial_eval_custom", "partial_eval_jaxpr_nounits"),
}


def _is_hoisting() -> bool:
    """Whether ``scan`` is looking for work that it can take out of its loop.

    A rule is not told why it is being evaluated in part, so that is read from the call stack.
    """
    stack = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
    names = [name for name in reversed(stack) if name != "wrapper"]
    return "_scan_known_hoisting" in names or not _HOISTING_CALLS.isdisjoint(pairwise(names))


def _partly_known(trace: Any, *tracers: Any, job: Job) -> Any:
    """JAX takes a call whose inputs never change out of a loop that it differentiates."""
    if not job.passes and _is_hoisting():
        tracers = tuple(map(trace.instantiate_const, tracers))  # They then count as changing.
    return trace.default_process_primitive(primitive, tracers, {"job": job})


@private_api(
    "JAX's hoisting from loops",
    fallback="in compiled code, a bridge's function has to be pure, and runs more than once",
)
@in_a_new_thread
def keeps_loops_whole() -> bool:
    """Register `_partly_known`, and see that a call then stays in its loop."""
    from jax.interpreters.partial_eval import custom_partial_eval_rules

    site, x = _site_for_a_trial()

    def loop(w: Any, x: Any) -> Any:
        return jax.lax.scan(lambda c, _: (c * Job(site)(x)[1], None), w, length=2)[0]

    with _on_trial(custom_partial_eval_rules, _partly_known):
        for function in (loop, jax.checkpoint(loop)):
            program = str(jax.make_jaxpr(jax.value_and_grad(function))(x, x))
            confirm(program.index("scan[") < program.index(primitive.name), "it is done elsewhere")
    return True
