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


def unchanged(x, *_):
    return x


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
@pytest.mark.parametrize("callee", ["torch", "cupy"])
def test_under_jit_the_arrays_stay_on_xlas_stream(callee, dtype):
    if (callee, dtype) == ("cupy", "bfloat16"):
        dtype = "float16"
    seen = []

    def fn(x):
        seen.append((gpu_of(x), streams.handle(callee), driver.host_waits()))
        return x

    step = jax.jit(devctx.bridge(fn, callee, out_like=unchanged))
    values = numpy.array([[1, 0], [0, 1]], jax.numpy.dtype(dtype))
    x = put(values, FAR)
    jax.block_until_ready(step(step(x)))  # The first calls compile, and wait.
    waits = driver.host_waits()
    y = step(step(x))
    xlas = devctx._adapters.jax.gpu.compute_stream(*x.devices())
    assert (numpy.asarray(y) == values).all()
    assert seen[2:] == [(FAR, xlas, waits)] * 2
    assert step(put(values[:0], FAR)).shape == (0, 2)


@pytest.mark.simulator
@pytest.mark.parametrize(("callee", "most_waits"), [("cupy", 0), ("torch", 2)])
def test_under_jit_a_backward_pass_waits_only_to_find_its_graph(callee, most_waits):
    """The simulator counts the copy of the ticket to pageable memory, and the wait after it."""
    backward = (lambda grad, x, unused: (grad, None)) if callee == "cupy" else None
    bridged = devctx.bridge(unchanged, callee, backward=backward, out_like=unchanged)
    step = jax.jit(lambda x, grad: jax.vjp(bridged, x, x)[1](grad))
    x, grad = put(HOST * 7, FAR), put(HOST * 8, FAR)
    jax.block_until_ready(step(x, grad))
    waits = driver.host_waits()
    found, unused = step(x, grad)
    assert driver.host_waits() - waits == most_waits
    assert (found.tolist(), unused.tolist()) == ([8] * 3, [0] * 3)


def test_under_jit_the_graph_of_an_earlier_run_is_made_again():
    runs = []
    step = jax.jit(devctx.bridge(lambda x: runs.append(1) or x, "torch", out_like=unchanged))
    first, second = (jax.block_until_ready(jax.vjp(step, put(HOST * n, FAR)))[1] for n in (1, 2))
    grad = put(HOST * 8, FAR)
    assert second(grad)[0].tolist() == [8] * 3 and len(runs) == 2
    assert first(grad)[0].tolist() == [8] * 3 and len(runs) == 3


def test_under_jit_a_function_on_the_host_gets_copies():
    negative = jax.jit(devctx.bridge(numpy.negative, "numpy", out_like=unchanged))
    y = negative(put(HOST, FAR))
    assert (y.tolist(), gpu_of(y)) == ([-1] * 3, FAR)


def test_under_jit_a_cupy_function_that_writes_to_its_argument_raises():
    def clear(x):
        x.data.memset_async(0, x.nbytes, need("cupy").cuda.get_current_stream())
        return x

    step = jax.jit(devctx.bridge(clear, "cupy", out_like=unchanged))
    for _ in range(2):
        with pytest.raises(Exception, match="wrote to one of its arguments"):
            step(put(HOST, FAR)).block_until_ready()


@pytest.mark.parametrize("then", ["synchronize", "call"])
def test_under_jit_a_write_after_the_first_run_raises_later(then):
    writes = []

    def clear(x):
        if writes:
            x.data.memset_async(0, x.nbytes, cupy.cuda.get_current_stream())
        return x

    step, x = jax.jit(devctx.bridge(clear, "cupy", out_like=unchanged)), put(HOST, FAR)
    step(x).block_until_ready()
    writes.append(True)
    step(x).tolist()
    with pytest.raises(Exception, match="wrote to one of its arguments in an earlier call"):
        devctx.synchronize(FAR) if then == "synchronize" else step(x).block_until_ready()
