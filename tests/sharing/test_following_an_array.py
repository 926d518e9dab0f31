"""`stream(array)`, and the example of a CuPy kernel on torch's tensors."""

import contextlib

import numpy
import pytest

import devctx
from devctx import to

from ..support import driver, need, streams
from ..support.driver import FAR, gpu_of

torch, cupy = need("torch"), need("cupy")
kernel = need("examples.kernel")
pytestmark = pytest.mark.gpu
VALUES = numpy.arange(1000, dtype="f") / 100


def on(gpu, values):
    return torch.from_numpy(values).to(f"cuda:{gpu}")


def launches():
    """Start to note where each kernel of the example is launched."""
    found = []

    def noting(original):
        def launch(grid, block, arguments):
            same_stream = streams.handle("cupy") == streams.handle("torch")
            found.append((cupy.cuda.Device().id, *{*map(gpu_of, arguments[:-1])}, same_stream))
            original(grid, block, arguments)

        return torch.compiler.disable(launch)

    kernel.cube, kernel.cube_grad = noting(kernel.cube), noting(kernel.cube_grad)
    return found


@pytest.mark.hardware
@pytest.mark.parametrize("how", ["plainly", "on a side stream", "compiled", "captured"])
def test_the_example_gives_its_values_and_gradient(how):
    found, graph, stack = launches(), None, contextlib.ExitStack()
    x, grad = on(FAR, VALUES * (how != "captured")).requires_grad_(), on(FAR, VALUES + 1)
    cube = kernel.Cube.apply
    if how == "compiled":
        cube = torch.compile(lambda x: kernel.Cube.apply(x), backend="aot_eager")
    elif how == "on a side stream":
        stack.enter_context(torch.cuda.device(FAR))
        stack.enter_context(streams.side("torch"))
        streams.delay("torch")
    elif how == "captured":
        stack.enter_context(torch.cuda.device(FAR))
        torch.autograd.grad(cube(x), x, grad)  # The kernels are compiled outside the capture.
        stack.enter_context(torch.cuda.graph(graph := torch.cuda.CUDAGraph()))
    with stack:
        y = cube(x)
        (dx,) = torch.autograd.grad(y, x, grad)
    if graph:
        x.detach().copy_(torch.from_numpy(VALUES))
        graph.replay()
    assert len(found) >= 2 and set(found) == {(FAR, FAR, True)}
    assert how == "compiled" or driver.contexts() == [FAR]
    streams.assert_computed(streams.download(y.detach()), VALUES**3)
    streams.assert_computed(streams.download(dx), 3 * VALUES**2 * (VALUES + 1))


@pytest.mark.hardware
@pytest.mark.gpu(2)
def test_the_example_under_data_parallel():
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernel.Cube.apply(x)

    found, x = launches(), on(0, VALUES).requires_grad_()
    y = torch.nn.DataParallel(Model(), device_ids=[0, 1])(x)
    y.backward(on(0, VALUES))
    assert sorted(found) == [(0, 0, True)] * 2 + [(1, 1, True)] * 2
    streams.assert_computed(streams.download(x.grad), 3 * VALUES**3)


@pytest.mark.parametrize(("owner", "other"), [("torch", "cupy"), ("cupy", "torch")])
@pytest.mark.parametrize("moved", ["the owner", "the other", "neither"])
def test_every_library_is_on_the_arrays_gpu_and_stream(owner, other, moved):
    with devctx.device(FAR):
        side = {"the owner": owner, "the other": other}.get(moved)
        around = streams.side(side) if side else contextlib.nullcontext()
    with torch.cuda.device(FAR) if side else contextlib.nullcontext(), around:
        with devctx.device_guard(FAR, frameworks=["torch"]):
            x, out = streams.late(owner, 7), streams.empty(owner)
            before = streams.handle(owner), streams.handle(other)
        with devctx.stream(x) as shared:
            assert shared.device == f"cuda:{FAR}" and cupy.cuda.Device().id == FAR
            assert streams.handle(owner) == streams.handle(other) == shared.handle == before[0]
            assert torch.empty(1).is_cpu and devctx.current_device() == "cpu"
            streams.copy(*(views := to((out, x), other)))
        with devctx.device_guard(FAR, frameworks=["torch"]):
            assert (streams.handle(owner), streams.handle(other)) == before
            assert set(streams.finish(out)) == {7} and views
    assert driver.contexts() == [FAR] and cupy.cuda.Device().id == 0


@pytest.mark.parametrize("x", ["numpy.ones(1)", "torch.ones(1)", "torch.ones(1, device='meta')"])
def test_for_an_array_on_the_host_it_does_nothing(x):
    with devctx.stream(eval(x)) as shared:
        assert shared is None and devctx.current_device() == "cpu"
    assert not driver.started()


def test_a_shared_stream_goes_wherever_a_library_takes_one():
    core = need("cuda.core")
    nothing = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    with devctx.device(FAR):
        with devctx.stream() as shared:
            pass
        nothing((1,), (1,), (), stream=shared)
        with torch.cuda.stream(shared):
            assert streams.handle("torch") == shared.handle
        assert cupy.cuda.Stream.from_external(shared).ptr == shared.handle
        core.Device().set_current()
        assert int(core.Device().create_stream(shared).handle) == shared.handle
        with pytest.raises(AttributeError, match="SharedStream has no"):
            shared.priority  # noqa: B018


def test_xp_is_cupy_on_a_gpu_and_numpy_on_the_host():
    t = on(FAR, VALUES)
    for _ in range(2):
        found = to([t, torch.ones(1), VALUES, to(t, "cupy")], "xp")
        assert list(map(type, found)) == [cupy.ndarray, *[numpy.ndarray] * 2, cupy.ndarray]
        assert found[0].data.ptr == t.data_ptr() and found[2] is VALUES
    assert gpu_of(to(VALUES, "XP", device=FAR)) == FAR
    assert type(to(t, "xp", device="cpu")) is numpy.ndarray


def test_empty_cache_frees_a_pool_of_the_users_plans_and_pinned_memory():
    pool = cupy.cuda.MemoryPool()
    cupy.cuda.set_allocator(pool.malloc)
    with devctx.device(FAR):
        cupy.empty(1024)
        address = torch.empty(1024, pin_memory=True).data_ptr()
        plans = cupy.fft.config.get_plan_cache()
        if not driver.SIMULATED:  # The simulator has no cuFFT.
            cupy.fft.fft(cupy.ones(4))
        assert pool.total_bytes() and devctx._cuda.driver.is_pinned(address)
        devctx.empty_cache()
        assert not (pool.total_bytes() or plans.get_curr_size())
    assert not devctx._cuda.driver.is_pinned(address) and driver.contexts() == [FAR]
