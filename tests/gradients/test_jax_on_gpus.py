"""Bridges between JAX and torch on a GPU."""

import numpy
import pytest

import devctx
from devctx import to

from ..support import driver, installs, need, streams
from ..support.driver import FAR, gpu_of
from ..support.gpu_jax import jax, put

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.isolated(env=installs.jax_on_gpus)]
HOST = numpy.ones(3, "f")


def test_torch_calls_jax_forward_and_backward():
    seen = []
    bridged = devctx.bridge(lambda x: seen.append(devctx.current_device()) or x, "jax")
    with devctx.device(FAR), streams.side("torch"):
        x = streams.late("torch", 7).view(torch.float32).requires_grad_()
        y = bridged(x)
        (grad,) = torch.autograd.grad(y, x, streams.late("torch", 8).view(torch.float32))
        assert (streams.finish(y) == 7).all() and (streams.finish(grad) == 8).all()
    assert (gpu_of(y), gpu_of(grad), seen) == (FAR, FAR, [f"cuda:{FAR}"])


def test_torch_is_called_by_jax_in_stream_order_without_a_host_wait():
    bridged = devctx.bridge(lambda x: x, "torch")
    with devctx.device(FAR), streams.side("torch"), streams.side("cupy"):
        jax.vjp(bridged, put(HOST, FAR))[1](put(HOST, FAR))  # JAX's first calls compile, and wait.
        x, grad = (to(streams.late("cupy", n).view("f"), "jax") for n in (7, 8))
        waits = driver.host_waits()
        y, pullback = jax.vjp(bridged, x)
        (found,) = pullback(grad)
        assert driver.host_waits() == waits
        assert (numpy.asarray(y).view("u1") == 7).all()
        assert (numpy.asarray(found).view("u1") == 8).all()


@pytest.mark.parametrize("block", ["own", 0, "cpu"])
@pytest.mark.parametrize("compiled", [False, True])
def test_jax_calls_torch_forward_and_backward(compiled, block):
    seen = []
    bridged = devctx.bridge(lambda x: (x.is_meta or seen.append(gpu_of(x)), x)[1], "torch")

    def both(x, grad):
        y, pullback = jax.vjp(bridged, x)
        return y, pullback(grad)[0]

    with devctx.device(FAR if block == "own" else block):
        y, grad = (jax.jit(both) if compiled else both)(put(HOST * 7, FAR), put(HOST * 8, FAR))
    assert (y.tolist(), grad.tolist()) == ([7] * 3, [8] * 3)
    assert {gpu_of(y), gpu_of(grad), *seen} == {FAR}
