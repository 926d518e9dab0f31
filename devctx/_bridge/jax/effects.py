"""Keeping JAX from treating a forward pass as the pure operation that it seems to be.

One rule has a checkpoint save the results, and not make the call again. The other keeps the call in
its loop. JAX's tables for them are private, so a trial registers them.
"""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import jax

from ..._base.private import confirm, in_a_new_thread, private_api
from ..interface import Spec
from ..ops import Op
from .primitive import Job, primitive

#: In JAX 0.6, the two places that hoist from a loop, each with the function that it calls for that.
#: Later releases have one function for both.
_HOISTING_CALLS = {
    ("_scan_partial_eval", "trace_to_jaxpr_nounits"),
    ("_scan_partial_eval_custom", "partial_eval_jaxpr_nounits"),
}


def _in_checkpoint(
    is_saveable: Any, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Any
) -> tuple[Any, Any, list[bool], list[bool], list[Any]]:
    """Have a checkpoint keep a pass's results, and the pass drop its graph.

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


def _partly_known(trace: Any, *tracers: Any, job: Job) -> Any:
    """JAX takes a call whose inputs never change out of a loop that it differentiates.

    A rule is not told why it is being evaluated in part, so that is read from the call stack.
    """
    stack = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
    names = [name for name in reversed(stack) if name != "wrapper"]
    is_hoisting = "_scan_known_hoisting" in names or _HOISTING_CALLS & {*pairwise(names)}
    if job.is_forward and is_hoisting:
        tracers = tuple(map(trace.instantiate_const, tracers))  # They then count as changing.
    return trace.default_process_primitive(primitive, tracers, {"job": job})


@private_api(
    "JAX's rules for checkpoints and loops",
    fallback="in compiled code, a bridge's function has to be pure, and runs more than once",
)
@in_a_new_thread
def makes_each_call_once() -> bool:
    """Register the rules, and trace a call in a loop, with and without a checkpoint."""
    from jax.interpreters import partial_eval

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _in_checkpoint
    partial_eval.custom_partial_eval_rules[primitive] = _partly_known
    x = jax.ShapeDtypeStruct((), "float32")
    call: Any = SimpleNamespace(results=SimpleNamespace(specs=[Spec.of(x)]))

    def loop(w: Any, x: Any) -> Any:
        return jax.lax.scan(lambda c, _: (c * Job(Op(call))(x)[0], None), w, length=2)[0]

    for function in (loop, jax.checkpoint(loop)):
        program = str(jax.make_jaxpr(jax.value_and_grad(function))(x, x))
        confirm(program.count(primitive.name) == 1, "a checkpoint makes the call again")
        confirm(program.index("scan[") < program.index(primitive.name), "it leaves its loop")
    return True
