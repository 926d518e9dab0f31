"""Gradients of gradients, and ``torch.func``, against the same function in one framework."""

import numpy
import pytest
from numpy.testing import assert_allclose

from devctx import DevctxError, bridge
from examples import pinn

from ..support import need, paddle_or_none

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
jnp, check_grads = jax.numpy, need("jax.test_util").check_grads
XP = {"torch": torch, "jax": jnp, "paddle": paddle}
X = numpy.array([0.5, -1.0, 2.0])


@pytest.fixture(autouse=True)
def x64():
    jax.config.update("jax_enable_x64", True)
    torch.compiler.reset()
    yield
    jax.config.update("jax_enable_x64", False)


def layer(xp):
    """With an integer output, an input that is not used, and one that enters linearly."""

    def function(x, options, unused):
        return xp.tanh(x * options["w"]) * x + options["b"], x.argmax(), x * x

    return function


def bridged(callee):
    if callee != "torch by hand":
        return bridge(layer(XP[callee]), callee)

    def backward(grads, x, options, unused):
        w, t = options["w"], torch.tanh(x * options["w"])
        inner = grads[0] * x * (1 - t * t)
        return grads[0] * t + inner * w + 2 * x * grads[2], {"w": inner * x, "b": grads[0]}, None

    return bridge(layer(torch), "torch", backward=backward)


def flat(function):
    return lambda x, w, b, unused: function(x, {"w": w, "b": b}, unused)[::2]


@pytest.mark.parametrize("callee", ["jax", "paddle", "torch", "torch by hand"])
def test_gradgradcheck(callee):
    inputs = [torch.tensor(X + n / 10, requires_grad=True) for n in range(4)]
    assert torch.autograd.gradgradcheck(flat(bridged(callee)), inputs)


def test_gradgradcheck_with_complex_numbers():
    z = torch.tensor([1 + 2j, -0.5j], dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradgradcheck(bridge(lambda z: z * z * z.conj(), "jax"), [z])


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("callee", ["torch", "paddle", "torch by hand"])
def test_check_grads_to_order_two(callee, jit):
    function = bridged(callee)
    function.out_like = layer(jnp) if callee == "paddle" else None
    function = jax.jit(flat(function)) if jit else flat(function)
    check_grads(function, [jnp.array(X + n / 10) for n in range(4)], order=2, modes=["rev"])


@pytest.mark.parametrize(
    ("caller", "callee"),
    [("torch", "jax"), ("jax", "torch"), ("paddle", "torch"), ("paddle", "jax")],
)
def test_the_fourth_derivative(caller, callee):
    sine = bridge(lambda x: XP[callee].sin(2 * x), callee)
    if caller == "jax":
        found = jax.grad(jax.grad(jax.grad(jax.grad(sine))))(0.5)
    else:
        on_torch = caller == "torch"
        x = (
            torch.tensor(X[:1], requires_grad=True)
            if on_torch
            else paddle.to_tensor(X[:1], stop_gradient=False)
        )
        found = sine(x)
        for _ in range(4):
            (found,) = (torch.autograd if on_torch else paddle).grad(found, x, create_graph=True)
    assert_allclose(found.item(), 16 * numpy.sin(1))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_in_jax_an_outer_gradient_may_want_what_the_inner_one_does_not(wrap):
    def through(function):
        def loss(w, xs):
            slopes = jax.vmap(jax.grad(lambda x: function(x, w)))(xs)
            return (slopes**2).sum()

        return wrap(jax.grad(loss))(0.7, jnp.array(X))

    ours = through(bridge(lambda x, w: torch.tanh(w * x), "torch"))
    assert_allclose(ours, through(lambda x, w: jnp.tanh(w * x)))


func = torch.func
TRANSFORMS = {
    "grad": lambda f: func.grad(lambda x, w: f(x, w).sum(), (0, 1)),
    "vmap": lambda f: func.vmap(f, (1, None)),
    "vmap vmap": lambda f: func.vmap(func.vmap(f, (0, None)), (0, None)),
    "jacrev": lambda f: func.jacrev(f, (0, 1)),
    "vmap grad": lambda f: func.vmap(func.grad(lambda x, w: f(x, w).sum(), 1), (0, None)),
    "grad vmap": lambda f: func.grad(lambda x, w: func.vmap(f, (0, None))(x, w).sum(), 1),
    "vmap jacrev": lambda f: func.vmap(func.jacrev(f), (0, None)),
    "jacrev jacrev": lambda f: func.jacrev(func.jacrev(f), 1),
    "vjp": lambda f: lambda x, w: func.vjp(f, x, w)[1](x),
    "backward of grad": lambda f: (
        lambda x, w: torch.autograd.grad(
            func.grad(lambda x, w: f(x, w).sum())(x, w.requires_grad_()).sum(), w
        )
    ),
}


@pytest.mark.parametrize("callee", ["jax", "paddle"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_agrees_with_the_twin(name, callee):
    def through(function):
        x, w = torch.tensor(numpy.stack([X, -X / 2])), torch.tensor(0.7, dtype=torch.float64)
        return TRANSFORMS[name](function)(x, w)

    ours = through(bridge(lambda x, w: XP[callee].tanh(x * w) * x, callee))
    torch.testing.assert_close(ours, through(lambda x, w: torch.tanh(x * w) * x))


def test_a_hand_written_backward_without_autodiff_serves_the_first_order_only():
    square = bridge(numpy.square, "numpy", backward=lambda grad, x: 2 * x * grad)
    x = torch.tensor(X, requires_grad=True)
    assert_allclose(func.vmap(func.grad(square))(x.detach()), 2 * X)
    (slope,) = torch.autograd.grad(square(x).sum(), x, create_graph=True)
    for second in (lambda: slope.sum().backward(), lambda: jax.grad(jax.grad(square))(1.0)):
        with pytest.raises(DevctxError, match="second-order gradients through numpy"):
            second()


def dual(f, x):
    with torch.autograd.forward_ad.dual_level():
        y = f(torch.autograd.forward_ad.make_dual(x, x))
        return tuple(torch.autograd.forward_ad.unpack_dual(y))


def twice(f, x):
    (slope,) = torch.autograd.grad(f(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum() + x.sum(), x)[0]


MODES = {
    "dual": dual,
    "jvp": lambda f, x: func.jvp(f, (x,), (x,)),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sum())(x),
    "func.grad": lambda f, x: func.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: func.vmap(f)(x),
    "twice": twice,
}


@pytest.mark.parametrize("how", ["eager", "compiled inside", "compiled around"])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_of_torchs_is_right_or_raises(mode, how):
    around = "eager" if mode == "twice" else "aot_eager"

    def through(f):
        run = MODES[mode]
        f = torch.compile(lambda x, f=f: f(x), backend="eager") if how == "compiled inside" else f
        run = torch.compile(run, backend=around) if how == "compiled around" else run
        return run(f, torch.tensor(X))

    cube = bridge(lambda x: x**3, "jax", out_like=lambda x: x)
    try:
        found = through(cube)
    except DevctxError as error:
        assert how != "eager" and mode not in ("func.grad", "vmap") and "not support" in str(error)
    else:
        torch.testing.assert_close(found, MODES[mode](lambda x: x**3, torch.tensor(X)))


@pytest.mark.parametrize("callee", ["torch", "paddle"])
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_mode_in_jax(compile, callee):
    def fn(xp):
        return lambda x, w: (xp.tanh(x * w) * x, x.argmax())

    def modes(f):
        x = jax.numpy.asarray(X)
        value = lambda x: f(x, x[::-1])[0]  # noqa: E731
        total = lambda x: value(x).sum()  # noqa: E731
        slope = lambda x: jax.jvp(total, (x,), (x,))[1]  # noqa: E731
        return [compile(g)(x) for g in (jax.jacfwd(value), jax.hessian(total), jax.grad(slope))]

    ours = modes(bridge(fn(XP[callee]), callee, out_like=fn(jax.numpy)))
    for found, expected in zip(ours, modes(fn(jax.numpy)), strict=True):
        assert_allclose(found, expected, atol=1e-5)


def test_forward_mode_with_complex_numbers_and_without_autodiff():
    z = jax.numpy.array([1 + 2j])
    found = jax.jvp(bridge(lambda z: z * z.conj() * z, "torch"), (z,), (1j * z + 1,))
    assert_allclose(found, jax.jvp(lambda z: z * z.conj() * z, (z,), (1j * z + 1,)))
    square = bridge(numpy.square, "numpy", backward=lambda grad, x: 2 * x * grad)
    with pytest.raises(DevctxError, match="forward mode"):
        jax.jacfwd(square)(1.0)


def test_the_physics_informed_network_matches_its_twin():
    (ours, error), (twin, _) = pinn.train(pinn.gate_in_jax), pinn.train(pinn.gate_in_torch)
    assert error < 0.05
    assert_allclose(ours, twin, rtol=0.02, atol=1e-5)


def test_paddle_may_ask_for_one_gradient_of_several():
    x, w = (paddle.to_tensor(X + n, stop_gradient=False) for n in range(2))
    for wanted, other in [(x, w), (w, x)]:
        (found,) = paddle.grad(bridge(torch.mul, "torch")(x, w), wanted)
        assert_allclose(found.numpy(), other.numpy())
