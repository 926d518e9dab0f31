"""Bridges with ``adjoint=``, on real operators."""

import gc
import weakref

import numpy
import pytest
from numpy.testing import assert_allclose

from devctx import DevctxError, bridge

from ..support import need, paddle_or_none
from ..support.arrays import make, read
from .test_bridge import X, compiled, gradients

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
jnp = jax.numpy
MATRIX = numpy.array([[1, 2, 3], [0, -1, 4]], "f")


def product(matrix=MATRIX, **options):
    return bridge(lambda x: matrix @ x, "xp", adjoint=lambda y: matrix.conj().T @ y, **options)


def from_pylops(name, dtype):
    pylops = need("pylops")
    if name == "derivative":
        return pylops.FirstDerivative(6, dtype=dtype)
    if name == "restriction":
        return pylops.Restriction(6, [0, 2, 5], dtype=dtype)
    return pylops.signalprocessing.FFT(6, dtype=numpy.result_type(dtype, "F"))


def operator(name, dtype):
    """A function of six numbers, and its adjoint."""
    if name.startswith("pylops"):
        op = from_pylops(name.split()[1], dtype)
        return op.matvec, op.rmatvec
    linop = need("sigpy").linop
    op = linop.FiniteDifference([6])
    if name == "sigpy chain":
        op = linop.Resize([4], [6]) * linop.Multiply([6], numpy.exp(1j * numpy.arange(6)))
    return op, op.H


OPERATORS = ["derivative", "restriction", "fft"]
OPERATORS = [*(f"pylops {name}" for name in OPERATORS), "sigpy difference", "sigpy chain"]


@pytest.mark.filterwarnings("ignore:numpy backend always returns")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", OPERATORS)
def test_torchs_checks_of_a_real_operator(name, dtype):
    forward, adjoint = operator(name, dtype)
    f = bridge(forward, "xp", adjoint=adjoint)
    x = torch.randn(6, dtype=getattr(torch, dtype), requires_grad=True)
    assert torch.autograd.gradcheck(f, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: f(x).abs() ** 2, x, check_fwd_over_rev=True)


@pytest.mark.filterwarnings("ignore:numpy backend always returns")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", OPERATORS)
def test_jaxs_checks_of_a_real_operator(name, dtype):
    forward, adjoint = operator(name, dtype)
    x = numpy.linspace(1, 2, 6).astype(dtype)
    y = forward(x)
    f = bridge(forward, "xp", adjoint=adjoint, out_like=lambda x: y)
    with jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        need("jax.test_util").check_grads(lambda x: abs(f(x) + 9) ** 2, [jnp.asarray(x)], order=2)


def loss(f):
    return lambda x: (f(x) ** 3).sum()


IN_JAX = {
    "grad": lambda f: jax.grad(loss(f)),
    "hessian": lambda f: jax.hessian(loss(f)),
    "third order": lambda f: jax.jacrev(jax.hessian(loss(f))),
    "transpose": lambda f: lambda x: jax.linear_transpose(f, x)(x[:2])[0],
    "checkpoint": lambda f: jax.grad(jax.checkpoint(loss(f))),
    "vmap": lambda f: lambda x: jax.vmap(jax.grad(loss(f)))(jnp.stack([x, -2 * x])),
    "solver": lambda f: (
        lambda x: jax.scipy.sparse.linalg.cg(lambda v: v + jax.vjp(f, v)[1](f(v))[0], x)[0]
    ),
}


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", IN_JAX)
def test_every_order_and_mode_from_jax(name, wrap):
    found = wrap(IN_JAX[name](product(out_like=lambda x: x[:2])))(jnp.asarray(X))
    assert_allclose(found, IN_JAX[name](lambda x: MATRIX @ x)(jnp.asarray(X)), 1e-4)


IN_TORCH = {
    "hessian": lambda f: torch.func.hessian(loss(f)),
    "third order": lambda f: torch.func.jacrev(torch.func.hessian(loss(f))),
    "autograd's hessian": lambda f: lambda x: torch.autograd.functional.hessian(loss(f), x),
    "vmap": lambda f: lambda x: torch.vmap(torch.func.grad(loss(f)))(torch.stack([x, -2 * x])),
}


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("name", IN_TORCH)
def test_every_order_and_mode_from_torch(name, vectorize):
    f = bridge(lambda x: x @ MATRIX.T, "xp", adjoint=lambda y: y @ MATRIX, vectorize=vectorize)
    x, matrix = torch.tensor(X), torch.tensor(MATRIX)
    assert_allclose(IN_TORCH[name](f)(x), IN_TORCH[name](lambda x: matrix @ x)(x), 1e-5)


def test_a_second_derivative_from_paddle():
    x = paddle.to_tensor(X, stop_gradient=False)
    y = product()(x)
    (slope,) = paddle.grad((y * y).sum(), x, create_graph=True)
    slope.sum().backward()
    assert_allclose(read(x.grad), 2 * (MATRIX.T @ MATRIX).sum(0))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_torch_compile(backend):
    torch.compiler.reset()
    f = compiled(loss(product(out_like=lambda x: x[:2])), backend=backend, fullgraph=True)
    assert_allclose(gradients("torch", f, X)[0], MATRIX.T @ (3 * (MATRIX @ X) ** 2))


@pytest.mark.parametrize("caller", ["torch", "paddle"])
def test_the_input_may_be_changed_in_place(caller):
    square = MATRIX.T @ MATRIX

    def iterate(x):
        z = x * 1
        for _ in range(2):
            z.add_(product(square)(z))
        return z.sum()

    step = numpy.eye(3) + square
    assert_allclose(gradients(caller, iterate, X)[0], (step @ step).sum(0))


def test_nothing_is_saved():
    values = X.copy()
    alive, x = weakref.ref(values), torch.zeros(3, requires_grad=True)
    y = product()(torch.from_numpy(values).add_(x))
    del values
    gc.collect()
    assert alive() is None
    y.sum().backward()
    assert_allclose(x.grad, MATRIX.sum(0))


@pytest.mark.parametrize("caller", ["torch", "jax", "paddle"])
def test_other_arguments_reach_the_adjoint_too(caller):
    roll = bridge(numpy.roll, "numpy", adjoint=lambda y, shift: numpy.roll(y, -shift))
    (found,) = gradients(caller, lambda x: (roll(x, shift=1) * make(caller, X)).sum(), X)
    assert_allclose(found, numpy.roll(X, -1))


def test_what_cannot_be_linear_in_one_array_is_refused():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(TypeError, match="and not both"):
        product(backward=numpy.negative)
    with pytest.raises(TypeError, match="adjoint must be callable"):
        bridge(numpy.negative, "numpy", adjoint=MATRIX)
    with pytest.raises(DevctxError, match="takes one torch array, not 2"):
        bridge(numpy.add, "numpy", adjoint=numpy.add)(x, x)
    with pytest.raises(DevctxError, match="returns one array"):
        bridge(lambda x: (x, x), "numpy", adjoint=numpy.negative)(x)
    with pytest.raises(DevctxError, match=r"adjoint's result has the wrong shape: \(2,\)"):
        bridge(lambda x: MATRIX @ x, "numpy", adjoint=numpy.negative)(x).sum().backward()


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("kind", ["new", "kept", "weakly kept", "view of a buffer", "input"])
def test_a_result_is_copied_unless_nobody_else_can_reach_it(kind, readonly):
    buffer, kept, addresses = numpy.empty(3, "f"), [], []

    def double(x):
        y = x if kind == "input" else 2 * x
        if kind == "view of a buffer":
            y = numpy.multiply(x, 2, out=buffer)[:]
        kept.append({"kept": y, "weakly kept": kind == "weakly kept" and weakref.ref(y)}.get(kind))
        addresses.append(y.ctypes.data)
        return y

    x = torch.tensor(X, requires_grad=True)
    y = bridge(double, "xp", adjoint=double, readonly=readonly)(x)
    (grad,) = torch.autograd.grad(y, x, x.detach())
    assert [y.data_ptr() == addresses[0], grad.data_ptr() == addresses[1]] == [kind == "new"] * 2
    assert_allclose(grad, X if kind == "input" else 2 * X)
