"""The values and gradients that real kernels compute across each bridge on a GPU."""

import numpy
import pytest

import devctx

from ..support import driver, installs, need, streams
from ..support.driver import FAR, gpu_of
from ..support.gpu_jax import jax, put
from ..support.streams import assert_computed

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.hardware, pytest.mark.isolated(env=installs.jax_on_gpus)]
X = numpy.linspace(-1, 1, 1024, dtype="float32")
XP = {"torch": torch, "cupy": cupy, "jax": jax.numpy, "numpy": numpy}


def bridged(callee):
    """``sin(x) * x``. A callee with a stream of its own is late with both passes."""
    xp = XP[callee]

    def be_late(x):
        if callee in ("torch", "cupy") and not getattr(x, "is_meta", False):
            streams.delay(callee)

    def forward(x):
        be_late(x)
        return xp.sin(x) * x

    def backward(grad, x):
        be_late(x)
        return grad * (xp.cos(x) * x + xp.sin(x))

    by_hand = backward if callee in ("cupy", "numpy") else None
    return devctx.bridge(forward, callee, backward=by_hand, out_like=lambda x: x)


def check(value, gradient, x):
    """Of ``3 * bridged(2 * x)``, which has kernels of the caller's on both sides."""
    assert_computed(value, 3 * numpy.sin(2 * x) * 2 * x)
    assert_computed(gradient, 6 * (numpy.cos(2 * x) * 2 * x + numpy.sin(2 * x)))


@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.parametrize("callee", ["cupy", "jax", "numpy"])
def test_from_torch(callee, backend):
    inner = bridged(callee)

    def function(x):
        return 3 * inner(2 * x)

    if backend:
        function = torch.compile(function, backend=backend, fullgraph=True)
    with devctx.device(FAR), streams.side("torch"), streams.side("cupy"):
        for values in (X, X / 2):  # Only the second finds everything compiled, and can race.
            x = streams.upload("torch", values).requires_grad_()
            streams.delay("torch")
            y = function(x)
            (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
            assert gpu_of(y) == gpu_of(gradient) == FAR
            check(y.detach().cpu().numpy(), gradient.cpu().numpy(), values)


@pytest.mark.parametrize("transform", ["eager", "jit", "vmap"])
@pytest.mark.parametrize("callee", ["torch", "cupy", "numpy"])
def test_from_jax(callee, transform):
    inner = bridged(callee)

    def function(x):
        y, pullback = jax.vjp(lambda x: 3 * inner(2 * x), x)
        return y, pullback(jax.numpy.ones_like(y))[0]

    function = {"eager": function, "jit": jax.jit(function), "vmap": jax.vmap(function)}[transform]
    with devctx.device(FAR), streams.side("torch"), streams.side("cupy"):
        for values in (X.reshape(2, -1), X.reshape(2, -1) / 2):
            y, gradient = function(put(values, FAR))
            assert gpu_of(y) == gpu_of(gradient) == FAR
            check(numpy.asarray(y), numpy.asarray(gradient), values)


def test_a_second_derivative_from_torch_through_jax():
    with devctx.device(FAR):
        x = streams.upload("torch", X).requires_grad_()
        (slope,) = torch.autograd.grad(bridged("jax")(x).sum(), x, create_graph=True)
        if driver.SIMULATED:  # The bridge would compare two runs' values, which no kernel wrote.
            return
        (curvature,) = torch.autograd.grad(slope.sum(), x)
    assert_computed(curvature.cpu().numpy(), 2 * numpy.cos(X) - X * numpy.sin(X))


def test_a_jitted_dropout_has_the_mask_of_its_forward_pass():
    dropout = devctx.bridge(torch.nn.functional.dropout, "torch")

    @jax.jit
    def function(x):
        y, pullback = jax.vjp(dropout, x)
        return y, pullback(x)[0]

    with devctx.device(FAR):
        y, gradient = map(numpy.asarray, function(put(numpy.ones_like(X), FAR)))
    assert_computed(gradient, y)
    assert driver.SIMULATED or set(y.tolist()) == {0, 2}
