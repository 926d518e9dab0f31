"""A CuPy function inside torch's autograd."""

import math

import numpy
import pytest

import devctx
from examples import scatter as example

from ..support import driver, need, streams
from ..support.driver import FAR, gpu_of, pointer

torch, cupy = need("torch"), need("cupy")
scatter = need("tests.support.scatter")
pytestmark = pytest.mark.gpu


class Identity:
    """Copies its input forward and its gradient backward, and notes what it saw."""

    def __init__(self, **options):
        self.seen = []
        self.bridged = devctx.bridge(self.run, "cupy", backward=self.run, **options)

    def run(self, x, *_):
        out = cupy.empty_like(x)
        streams.delay("cupy")
        streams.copy(out, x)
        self.seen.append((pointer(x), pointer(out), gpu_of(out), str(devctx.current_device())))
        return out


def floats(value):
    """Filled late, on torch's current stream."""
    return streams.late("torch", value).view(torch.float32)


@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.imports("torch._dynamo")
def test_device_sharing_and_contexts(readonly, how):
    identity = Identity(readonly=readonly, out_like=lambda x: x)
    function = identity.bridged
    if how == "compiled":
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    with devctx.device(FAR):
        x, grad = floats(7).requires_grad_(), floats(8)
    if how == "compiled" and torch.__version__ >= "2.16":  # It gives the current GPU a context.
        devctx.set_device(FAR)
    y = function(x)
    (result,) = torch.autograd.grad(y, x, grad)
    for (given, made, gpu, block), source, out in zip(
        identity.seen, (x, grad), (y, result), strict=True
    ):
        assert (given == pointer(source)) == readonly
        assert made != pointer(out) and (gpu, block) == (FAR, f"cuda:{FAR}")
    assert (streams.download(y.detach()).view("u1") == 7).all()
    assert (streams.download(result).view("u1") == 8).all()
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("readonly", [False, True])
def test_stream_order_with_a_host_wait_only_to_look_for_writes(readonly):
    identity = Identity(readonly=readonly)
    with devctx.device(FAR), streams.side("torch"), streams.side("cupy"):
        x = floats(7).requires_grad_()
        waits = driver.host_waits()
        y = identity.bridged(x)
        assert (driver.host_waits() == waits) == readonly
        assert (streams.finish(y) == 7).all()
        grad = floats(8)
        waits = driver.host_waits()
        (result,) = torch.autograd.grad(y, x, grad)
        assert driver.host_waits() == waits
        assert (streams.finish(result) == 8).all()


def test_cupy_cannot_corrupt_an_input_or_alias_it():
    def vandal(x):
        streams.fill(x, 1)
        return x

    with devctx.device(FAR):
        x = floats(7)
        with pytest.raises(devctx.DevctxError, match="wrote to one of its arguments"):
            devctx.bridge(vandal, "cupy")(x)
        assert (streams.finish(x) == 7).all()
        assert pointer(devctx.bridge(lambda x: x, "cupy", readonly=True)(x)) != pointer(x)


@pytest.mark.parametrize("callee", ["cupy", "numba"])
@pytest.mark.parametrize("how", ["eager", "compiled", "from the host"])
def test_a_write_that_leaves_no_mark_is_found_in_the_values(callee, how):
    need("numba.cuda" if callee == "numba" else callee)

    def function(x, statistics, writes):
        if writes:
            cupy.asarray(statistics)[1:2].set(numpy.full(1, 5, "f"))
        return x

    bridged = devctx.bridge(function, callee, out_like=lambda x, *_: x)
    if how == "compiled":
        bridged = torch.compile(bridged, backend="aot_eager", fullgraph=True)
    devctx.set_device(FAR)
    device = "cpu" if how == "from the host" else "cuda"
    x, statistics = (torch.tensor([math.nan, 1], device=device) for _ in range(2))
    assert bridged(x, statistics, False).tolist()[1] == 1
    with pytest.raises(devctx.DevctxError, match="wrote to one of its arguments"):
        bridged(x, statistics, True)
    assert statistics.tolist()[1] == 1


@pytest.mark.hardware
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "complex128"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_large_or_strided_argument_is_compared_on_the_gpu(dtype, step):
    def overwrite_the_last(x):
        x[-1] = 1j if dtype == "complex128" else 0
        return x

    host = numpy.full(1 << 18, math.nan).astype(dtype)
    with devctx.device(FAR):
        x = torch.from_numpy(host).cuda()[::step]
        assert devctx.bridge(lambda x: x, "cupy")(x).shape == x.shape
        if not driver.SIMULATED:
            with pytest.raises(devctx.DevctxError, match="wrote to one of its arguments"):
                devctx.bridge(overwrite_the_last, "cupy")(x)


@pytest.mark.parametrize("rows", [2, 1 << 16])
def test_setting_an_arguments_shape_is_no_write(rows):
    def flatten(x):
        x.shape = (-1,)
        return x

    with devctx.device(FAR):
        x = torch.from_numpy(numpy.ones((rows, 2), "f")).cuda()
        assert devctx.bridge(flatten, "cupy")(x).shape == (2 * rows,) and x.shape == (rows, 2)


@pytest.mark.which_gpu
def test_for_host_arguments_backward_runs_where_forward_did():
    x = torch.ones(2, requires_grad=True)
    with devctx.device(FAR):
        y = devctx.bridge(lambda x: x, "cupy", backward=lambda grad, x: grad)(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist(), driver.contexts()) == ([1, 1], [1, 1], [FAR])


def test_a_numpy_callee_gets_host_copies_and_its_results_go_back():
    double = devctx.bridge(lambda x: 2 * x, "numpy", backward=lambda grad, x: 2 * grad)
    with devctx.device(FAR):
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        y = double(x)
        (grad,) = torch.autograd.grad(y, x, torch.tensor([3.0, 4.0]))
    assert (gpu_of(y), y.tolist(), gpu_of(grad), grad.tolist()) == (FAR, [2, 4], FAR, [6, 8])
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("case", scatter.CASES)
@pytest.mark.which_gpu
def test_the_scatter_example_runs_on_its_inputs_gpu(case):
    operation, keywords, shape, index = scatter.CASES[case]
    with devctx.device(FAR), devctx.device("cpu"):
        arguments = scatter.inputs(operation, shape, index, "cuda")
    y = example.by_hand(cupy)[operation](*arguments, **keywords)
    grads = torch.autograd.grad(y, arguments[::2], arguments[0].detach())
    assert [each.device.index for each in (y, *grads)] == [FAR] * 3
    assert driver.contexts() == [FAR]


@pytest.mark.hardware
@pytest.mark.parametrize("case", scatter.CASES)
@pytest.mark.imports("torch._dynamo")
def test_the_scatter_examples_values(case):
    operation, keywords, shape, index = scatter.CASES[case]
    function = example.by_hand(cupy)[operation]
    arguments = scatter.inputs(operation, shape, index, f"cuda:{FAR}")
    for each in (function, torch.compile(function, dynamic=True, fullgraph=True)):
        if driver.SIMULATED:  # torch's reference would read indices that no kernel has written.
            assert each(*arguments, **keywords).shape == shape
            return
        scatter.assert_matches_torch(each, operation, arguments, keywords)
    assert torch.autograd.gradcheck(lambda *a: function(*a, **keywords), arguments, fast_mode=True)


@pytest.mark.hardware
@pytest.mark.parametrize("training", [False, True])
def test_statistics_that_are_passed_as_arguments_are_not_lost_on_a_gpu(training):
    def normalise(x, mean, variance):
        with torch.backends.cudnn.flags(enabled=False):
            return torch.nn.functional.batch_norm(x, mean, variance, training=training)

    with devctx.device(FAR):
        arrays = cupy.ones((4, 2), "f"), cupy.zeros(2, "f"), cupy.ones(2, "f")
    if training and not driver.SIMULATED:  # It takes a kernel to change them.
        with pytest.raises(devctx.DevctxError, match="wrote to one of its arguments"):
            devctx.bridge(normalise, "torch")(*arrays)
    else:
        assert devctx.bridge(normalise, "torch")(*arrays).shape == (4, 2)


def test_xp_is_numpy_or_cupy_for_each_call():
    seen, host = [], numpy.ones(2, "f")

    def same(x):
        seen.append((type(x), str(devctx.current_device())))
        return x

    f = devctx.bridge(same, "xp", adjoint=same)
    for device in ("cpu", f"cuda:{FAR}", "cpu"):
        x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
        (grad,) = torch.autograd.grad(f(x), x, x.detach())
        assert (grad.device, grad.tolist()) == (x.device, [1, 2])
        assert seen[-2:] == [(numpy.ndarray if x.is_cpu else cupy.ndarray, device)] * 2
    with devctx.device(FAR):
        assert gpu_of(f(cupy.asarray(host))) == FAR and type(f(host)) is numpy.ndarray
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("first_writes", [True, False])
def test_a_write_of_torchs_that_leaves_no_mark_raises_at_once_or_at_a_wait(first_writes):
    def function(x, writes):
        if writes:
            x.data.copy_(torch.tensor([5.0, 6.0], device="cpu"))
        return x

    bridged = devctx.bridge(function, "torch")
    with devctx.device(FAR):
        x = cupy.asarray(numpy.ones(2, "f"))
        if not first_writes:
            bridged(x, False)
            bridged(x, True)
        with pytest.raises(devctx.DevctxError, match="wrote to one of its arguments"):
            bridged(x, True) if first_writes else devctx.synchronize()
        devctx.synchronize()
        assert x.tolist() == [1, 1]
