"""Generated programs that call an impure function through a bridge.

    python -m tests.gradients.impure [COUNT [FIRST_SEED]]

Each function gives ``sin(x) * factor``, and the factor that it happened to use. The same program
is then run in the caller's own framework with those factors, and has to give the same.
"""

import collections
import enum
import functools
import itertools
import random
import sys
import traceback
from typing import NamedTuple

import numpy
import pytest
from numpy.testing import assert_allclose

import devctx

from ..support import need, paddle_or_none
from ..support.arrays import make, read

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
checkpoint = need("torch.utils.checkpoint").checkpoint
XP = {"torch": torch, "jax": jax.numpy, "numpy": numpy, "paddle": paddle}
X = numpy.linspace(0.1, 1.5, 3 * 32, dtype="float32").reshape(3, 32)
WEIGHT = numpy.float32(1.5)


class Mode(str, enum.Enum):
    TRIPLE = "triple"


#: What a function does besides, with the frameworks in which it can be written.
HABITS = {
    "pure": ("torch", "jax", "numpy", "paddle"),
    "dropout": ("torch", "numpy", "paddle"),
    "own generator": ("torch", "numpy", "paddle"),
    "counter": ("torch", "numpy", "paddle"),
    "buffer": ("numpy",),
    "parameter": ("torch", "paddle"),
    "unused output": ("torch", "jax", "paddle"),
    "enum": ("torch", "jax", "numpy", "paddle"),
}
#: What may go around the call, and what may go around the whole step.
WRAPPERS = {
    "jax": ("jit", "checkpoint", "scan", "vmap"),
    "torch": ("checkpoint", "reentrant checkpoint", "hooks", "vmap"),
    "paddle": ("recompute",),
}
#: What a program may do besides. With "write", it is also run with a function that has to raise.
MOVES = (None, None, "method", "frozen teacher", "z += A(z)", "write")


class Program(NamedTuple):
    caller: str
    callee: str
    habit: str
    wrappers: tuple[str, ...]
    is_compiled: bool
    is_forward_mode: bool
    move: str | None

    @property
    def is_ordinary(self):
        """Reverse mode, with default generators, and at most one checkpoint and one loop.

        ``torch.compile`` recomputes a checkpoint's calls with no sign of which first run each is.
        """
        repeats = [x for x in self.wrappers if "checkpoint" in x or x in ("hooks", "recompute")]
        if self.is_forward_mode or self.habit in ("own generator", "counter") or len(repeats) > 1:
            return False
        is_recompiled = self.caller == "torch" and self.is_compiled and repeats
        return not (self.habit == "dropout" and is_recompiled)


def generate(seed):
    choose = random.Random(seed)
    frameworks = [name for name in XP if XP[name] is not None]
    caller = choose.choice([x for x in ("jax", "jax", "torch", "torch", "paddle") if XP[x]])
    callee = choose.choice([name for name in frameworks if name != caller])
    habit = choose.choice([name for name in HABITS if callee in HABITS[name]])
    options = WRAPPERS[caller]
    wrappers = choose.sample(options, choose.randint(0, min(2, len(options))))
    is_compiled = caller != "paddle" and choose.random() < 0.4
    is_forward_mode = caller != "paddle" and choose.random() < 0.2
    move = choose.choice(MOVES)
    return Program(caller, callee, habit, tuple(wrappers), is_compiled, is_forward_mode, move)


def make_parameter(callee):
    if callee == "torch":
        return torch.tensor(WEIGHT, requires_grad=True)
    return paddle.to_tensor(WEIGHT, stop_gradient=False)


def as_method(fn, callee, out_like):
    class Model:
        @devctx.bridge(callee, out_like=lambda self, *args: out_like(*args))
        def call(self, *args):
            return fn(*args)

    return Model().call


def with_move(program, f, is_native):
    """Put the program's move before ``f``, by bridges or by the caller's own operations."""
    caller, callee = program.caller, program.callee
    half, cosine = (lambda z: z / 2), XP[caller].cos
    if not is_native:
        half = devctx.bridge(half, callee, adjoint=half, out_like=lambda z: z)
        backward = (lambda grad, x: None) if callee == "numpy" else None
        cosine = devctx.bridge(
            lambda x: XP[callee].cos(x), callee, backward=backward, out_like=lambda x: x
        )

    def moved(x, given):
        if program.move == "frozen teacher" and caller == "jax":
            x = x * jax.lax.stop_gradient(jax.jit(cosine)(x))
        elif program.move == "frozen teacher":
            x = x * cosine(x).detach()
        elif program.move == "z += A(z)":
            x = x * 1
            x += half(x)
        return f(x, given)

    return moved


def assert_that_a_write_raises(program):
    def double(x):
        if program.callee in ("torch", "paddle"):
            (x.data if program.callee == "torch" else x).add_(x + 1)
        else:
            x[...] = x * 2
        return x

    bridged = devctx.bridge(double, program.callee, out_like=lambda x: x)
    with pytest.raises(Exception, match=r"read-only|wrote to one of its|immutable|forward mode"):
        run(program, lambda x, given: (bridged(x), given * 1), X)


def make_bridge(callee, habit, parameter, make_one):
    xp, calls, generator = XP[callee], itertools.count(1), numpy.random.default_rng(0)
    buffer = functools.cache(lambda shape: numpy.empty(shape, "float32"))

    def factor_for(x, mode):
        ones = xp.ones_like(x)
        if habit == "dropout" and callee != "numpy":
            return xp.nn.functional.dropout(ones)
        if habit in ("dropout", "own generator"):
            draw = numpy.random.random if habit == "dropout" else generator.random
            return make(callee, draw(tuple(x.shape)).astype("float32"))
        if habit == "counter":
            return ones * next(calls)
        if habit == "enum":
            return ones * {id(Mode.TRIPLE): 3}[id(mode)]
        return ones * parameter if habit == "parameter" else ones

    def fn(x, mode):
        factor = factor_for(x, mode)
        y = xp.sin(x) * factor
        if habit == "buffer":
            y = numpy.positive(y, out=buffer(y.shape))
        return y, factor, xp.sqrt(x - x) if habit == "unused output" else x

    if callee != "numpy":
        bridged = make_one(fn, callee, out_like=lambda x, mode: (x, x, x))
        return lambda x: bridged(x, Mode.TRIPLE)[:2]
    # NumPy has no graph, so its factor goes to its gradient as an argument.
    draw = devctx.bridge(
        lambda x, mode: fn(x, mode)[1],
        callee,
        backward=lambda grad, x, mode: (None, None),
        out_like=lambda x, mode: x,
    )
    product = devctx.bridge(
        lambda x, factor: numpy.multiply(numpy.sin(x), factor, out=buffer(x.shape)),
        callee,
        backward=lambda grad, x, factor: (grad * numpy.cos(x) * factor, None),
        out_like=lambda x, factor: x,
    )

    def both(x):
        factor = draw(x, Mode.TRIPLE)
        return product(x, factor), factor

    return both


def wrap(caller, name, f):
    """``f`` takes ``x`` and a second array like it, and gives two such arrays."""

    def with_hooks(*arrays):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.clone):
            return f(*arrays)

    if caller == "paddle":
        return functools.partial(need("paddle.distributed.fleet.utils").recompute, f)
    if caller == "jax" and name == "scan":
        return lambda *arrays: jax.lax.scan(lambda _, rows: (0, f(*rows)), 0, arrays)[1]
    if caller == "jax":
        return getattr(jax, name)(f)
    if name == "vmap":
        return torch.vmap(f, randomness="different")
    if name == "hooks":
        return with_hooks
    return functools.partial(checkpoint, f, use_reentrant="reentrant" in name)


def run(program, inner, given):
    """The result, the factors, and the derivative of the result's sum or along ones."""
    caller = program.caller

    def f(x, given):
        y, factor = inner(x, given)
        return y * y, factor

    for name in program.wrappers:
        f = wrap(caller, name, f)
    x, given = make(caller, X.copy()), make(caller, given)
    if caller == "jax":

        def step(x):
            if program.is_forward_mode:
                (y, factor), (slope, _) = jax.jvp(lambda x: f(x, given), (x,), (x * 0 + 1,))
                return y, factor, slope
            y, pullback, factor = jax.vjp(lambda x: f(x, given), x, has_aux=True)
            return y, factor, pullback(x * 0 + 1)[0]

        return [*map(read, (jax.jit(step) if program.is_compiled else step)(x))]
    torch.compiler.reset()
    step = torch.compile(f, backend="aot_eager") if program.is_compiled else f
    if program.is_forward_mode:
        (y, factor), (slope, _) = torch.func.jvp(lambda x: step(x, given), (x,), (x * 0 + 1,))
        return [*map(read, (y, factor, slope))]
    x.requires_grad = True
    y, factor = step(x, given)
    y.sum().backward()
    return [*map(read, (y.detach(), factor.detach(), x.grad))]


def check(program):
    """Returns "right" or "raises", or "impossible" if the caller itself cannot run the program."""
    caller, callee, habit, *_ = program

    def natively(x, factor):
        return XP[caller].sin(x) * factor, factor * (x * 0 + 1)

    try:
        natively = with_move(program, natively, True)
        run(program, natively, X)
    except Exception:
        return "impossible"
    parameter = make_parameter(callee) if habit == "parameter" else None
    make_one = as_method if program.move == "method" else devctx.bridge
    bridged = make_bridge(callee, habit, parameter, make_one)
    if program.move == "write":
        assert_that_a_write_raises(program)
    try:
        y, factors, slope = run(program, with_move(program, lambda x, _: bridged(x), False), X)
    except Exception:
        if "DevctxError" not in traceback.format_exc():  # A compiler wraps it in its own error.
            raise
        return "raises"
    own_y, _, own_slope = run(program, natively, factors)
    assert_allclose([y, slope], [own_y, own_slope], rtol=1e-4, atol=1e-6)
    if habit in ("dropout", "own generator"):
        assert len(numpy.unique(factors, axis=0)) == len(X), "a draw was reused"
    if habit == "parameter" and caller != "jax" and not program.is_forward_mode:
        assert parameter.grad is not None, "the parameter's gradient was dropped"
        assert_allclose(read(parameter.grad), (2 * y / WEIGHT).sum(), rtol=1e-4)
    return "right"


def main(count=1000, first=0):
    outcomes = collections.Counter()
    for seed in range(first, first + count):
        program = generate(seed)
        try:
            outcome = check(program)
        except Exception as error:
            outcome = "WRONG"
            print(seed, program, " ".join(f"{error!r}".split())[:300], flush=True)
        if outcome == "raises" and program.is_ordinary:
            print(seed, program, "raises", flush=True)
        outcomes["ordinary" if program.is_ordinary else "other", outcome] += 1
    for (kind, outcome), number in sorted(outcomes.items()):
        print(f"{kind}, {outcome}: {number}")
    sys.exit(
        any(outcome == "WRONG" for _, outcome in outcomes) or outcomes["ordinary", "raises"] > 0
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
