"""The callee's graphs do not pile up, whether or not a backward pass comes."""

import gc
import weakref

import numpy
import pytest

import devctx
from devctx import bridge

from ..support import eventually, need, paddle_or_none
from ..support.arrays import sample
from .test_random_and_stateful import IN_JAX, ONES, scanned, with_gradient

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
checkpoint = need("torch.utils.checkpoint").checkpoint


class Counted:
    """A bridge whose graphs each hold an array of their own, so that they can be counted."""

    def __init__(self, callee):
        self.callee, self.arrays = callee, []
        self.bridge = bridge(self.run, callee, out_like=lambda x: x)

    def run(self, x):
        values = sample("float32", tuple(x.shape))
        self.arrays.append(weakref.ref(values.base))
        return x * devctx.to(values, self.callee, readonly=True)

    def alive(self):
        gc.collect(), gc.collect()  # JAX lets go of an array in the first.
        return sum(each() is not None for each in self.arrays)

    def keeps_at_most(self, count):
        return eventually(lambda: self.alive() <= count)


def frozen(f):
    return lambda x: x * jax.lax.stop_gradient(f(x))


FROM_JAX = {
    **{name: transform for name, (_, transform) in IN_JAX.items()},
    "value only": lambda f: jax.jit(lambda x: with_gradient(f)(x)[1]),
    "a metric": lambda f: jax.grad(jax.jit(lambda x: (x.sum(), f(x))), has_aux=True),
    "a frozen teacher": lambda f: with_gradient(frozen(jax.jit(f))),
    "a frozen teacher, jitted": lambda f: jax.jit(with_gradient(frozen(jax.jit(f)))),
    "a frozen loop": lambda f: jax.jit(with_gradient(frozen(scanned(f)))),
    "a dropped pullback": lambda f: (lambda step: lambda x: jax.vjp(step, x)[0])(jax.jit(f)),
    "a loop of gradients": lambda f: jax.jit(scanned(with_gradient(f))),
    "a checkpoint": lambda f: jax.jit(with_gradient(jax.checkpoint(f))),
}


@pytest.mark.parametrize("name", FROM_JAX)
def test_jax_keeps_at_most_the_graphs_of_its_latest_run(name):
    counted = Counted("torch")
    step = FROM_JAX[name](counted.bridge)
    for _ in range(12):
        jax.block_until_ready(step(ONES))
    assert len(counted.arrays) >= 12 and counted.keeps_at_most(len(ONES))


def test_the_graphs_of_a_program_for_other_shapes_are_dropped():
    counted = Counted("torch")
    step = jax.jit(with_gradient(counted.bridge))
    for rows in range(1, 5):
        jax.block_until_ready(step(ONES[:rows]))
    assert counted.keeps_at_most(1)


def test_a_long_loop_runs_the_function_once_for_each_step():
    counted = Counted("torch")
    rows = jax.numpy.ones((1500, 64))
    jax.block_until_ready(jax.jit(with_gradient(scanned(counted.bridge)))(rows))
    assert len(counted.arrays) == len(rows)


FROM_TORCH = {
    "eager": lambda f: f,
    "compiled": lambda f: torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True),
    "vmap": torch.vmap,
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
}


@pytest.mark.parametrize("has_backward", [False, True])
@pytest.mark.parametrize("callee", ["jax", "paddle"])
@pytest.mark.parametrize("name", FROM_TORCH)
def test_a_graph_goes_with_torchs(name, callee, has_backward):
    torch.compiler.reset()
    counted = Counted(callee)
    y = FROM_TORCH[name](counted.bridge)(torch.ones(2, 64, requires_grad=True))
    assert counted.alive()
    if has_backward:
        y.sum().backward()
    else:
        del y
    assert counted.keeps_at_most(0)


@pytest.mark.parametrize("has_backward", [False, True])
@pytest.mark.parametrize("callee", ["jax", "torch"])
def test_a_graph_goes_with_paddles(callee, has_backward):
    counted = Counted(callee)
    y = counted.bridge(paddle.to_tensor(numpy.ones(64, "f"), stop_gradient=False))
    assert counted.alive()
    if has_backward:
        y.sum().backward()
    del y
    assert counted.keeps_at_most(0)


def test_a_jitted_bridge_that_a_program_uses_in_several_places_runs_once_for_each():
    counted = Counted("torch")
    inner = jax.jit(counted.bridge)

    def program(x):
        y = inner(x[0]) + scanned(lambda row: inner(inner(row)))(x)
        return jax.lax.cond(x[0, 0] > 0, scanned(inner), abs, y)

    step = jax.jit(with_gradient(program))
    for _ in range(3):
        jax.block_until_ready(step(ONES))
    assert len(counted.arrays) == 3 * 13 and counted.keeps_at_most(13)
