"""Streams that outlive their blocks, graph capture, copies, and contexts of the user's own."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy
import pytest

import devctx
from devctx import ExchangeError, to

from ..support import driver, need, streams
from ..support.driver import FAR, gpu_of, pointer

torch, cupy, api = need("torch"), need("cupy"), need("cuda.bindings.driver")
pytestmark = pytest.mark.gpu


def filled(value):
    x = streams.empty("torch")
    streams.fill(x, value)
    return x


def replayed(graph, source, result, value):
    streams.fill(source, value)
    graph.replay()
    return (streams.download(result.detach()).view("u1") == value).all()


def test_autograd_finds_the_stream_alive_after_its_block():
    with devctx.device(FAR):
        w = torch.ones(3, requires_grad=True)
        with devctx.stream():
            y = (w * w).sum()
        gc.collect()
        y.backward()
    assert gpu_of(w.grad) == FAR


def test_one_block_after_another_reuses_memory_and_nested_ones_differ():
    with devctx.device(FAR):
        for _ in range(5):
            with devctx.stream():
                torch.empty(64 << 20, dtype=torch.uint8)
        assert torch.cuda.memory_reserved() < 2 * (64 << 20)
        with devctx.stream() as outer, devctx.stream() as inner:
            assert outer.handle != inner.handle


def test_a_decorator_suspends_a_stream_block():
    @devctx.device(FAR)
    def generator():
        with devctx.stream() as shared:
            yield shared.handle
            yield streams.handle("torch"), streams.handle("cupy")

    with devctx.device(FAR):
        steps = generator()
        handle = next(steps)
        assert streams.handle("torch") == streams.handle("cupy") == 0
        assert list(steps) == [(handle, handle)]


@pytest.mark.parametrize("source", ["None", "torch.cuda.current_stream()"])
def test_cupys_work_is_captured_in_torchs_graph(source):
    os.environ["SIMCUDA_UNSAFE_QUERY"] = "1"
    with devctx.device(FAR):
        x, graph, allocator = filled(0), torch.cuda.CUDAGraph(), cupy.cuda.get_allocator()
        with torch.cuda.graph(graph), devctx.stream(eval(source)):
            middle = streams.empty("cupy")
            streams.copy(middle, to(x, "cupy"))
            out = to(to(middle, copy=True), "torch", copy=True)
        assert cupy.cuda.get_allocator() == allocator
        del middle
        assert replayed(graph, x, out, 7) and replayed(graph, x, out, 8)
        assert cupy.get_default_memory_pool().total_bytes() == 0
    assert driver.contexts() == [FAR]


def test_torchs_work_is_captured_in_cupys_graph():
    with devctx.device(FAR), streams.side("cupy") as own:
        x, out = filled(7), filled(0)
        devctx.synchronize()
        own.begin_capture()
        with devctx.stream():
            out.copy_(x)
        graph = own.end_capture()
        assert (streams.download(out) == 0).all()
        graph.launch()
        assert (streams.download(out) == 7).all()


UNSAFE = [
    "to(x, 'cupy')",
    "to(c, 'torch')",
    "to(c, copy=True)",
    "to(x, 'numpy')",
    "to(c, 'numpy')",
    "to(numpy.ones(2), 'cupy')",
    "to(torch.from_numpy(numpy.ones(2)), device=FAR)",
    "devctx.stream(cupy.cuda.Stream.null).__enter__()",
    "devctx.synchronize()",
    "devctx.empty_cache()",
]


@pytest.mark.parametrize("call", UNSAFE)
def test_what_cannot_be_captured_raises_and_the_capture_holds(call):
    with devctx.device(FAR):
        x, c, graph = filled(0), streams.empty("cupy"), torch.cuda.CUDAGraph()  # noqa: F841
        streams.empty("cupy")
        with torch.cuda.graph(graph):
            with pytest.raises(devctx.DevctxError, match="captured"):
                eval(call)
            out = x.clone()
        assert replayed(graph, x, out, 7)


@pytest.mark.parametrize("source", ["torch", "cupy", "foreign"])
@pytest.mark.parametrize("capture_on", ["the warm-up's stream", "another stream"])
def test_a_view_from_the_warm_up_is_dropped_during_the_capture(source, capture_on):
    os.environ["SIMCUDA_UNSAFE_QUERY"] = "1"
    with devctx.device(FAR):
        x, graph, side = filled(0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            lent = streams.empty("torch" if source == "torch" else "cupy")
            if source == "foreign":
                lent = devctx.Buffer.from_dlpack(lent)
            view = to(lent, "cupy" if source == "torch" else "torch")
        pool = cupy.get_default_memory_pool()
        with torch.cuda.graph(graph, stream=side if "warm-up" in capture_on else None):
            del lent, view
            out = x.clone()
            if source != "torch":
                assert bool(pool.used_bytes()) == ("warm-up" in capture_on)
        assert replayed(graph, x, out, 7)
        devctx.synchronize()
        assert pool.used_bytes() == 0


def test_a_cupy_bridge_is_captured_forward_and_backward():
    def copy(x, *_):
        out = cupy.empty_like(x)
        streams.copy(out, x)
        return out

    bridged = devctx.bridge(copy, "cupy", backward=copy)
    with devctx.device(FAR):
        x, grad = (filled(0).view(torch.float32) for _ in range(2))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = bridged(x.requires_grad_())
            (back,) = torch.autograd.grad(y, x, grad)
        assert replayed(graph, x, y, 7) and replayed(graph, grad, back, 8)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.clone()
            with pytest.raises(ExchangeError, match="captured"):
                devctx.bridge(numpy.negative, "numpy")(x.detach())


@pytest.mark.gpu(3)
@pytest.mark.simulator
@pytest.mark.parametrize("peers", [False, True])
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_copy_between_gpus_is_direct_where_it_can_be(framework, peers):
    os.environ.update({"SIMCUDA_PEERS": "1"} if peers else {})
    x = to(to(numpy.arange(4.0), framework, device=1), device=2)
    assert to(x, "numpy").tolist() == [0, 1, 2, 3]
    assert driver.staged_copies() == (not peers)
    assert driver.contexts() == [1, 2]


def checked(results):
    assert not results[0]
    return results[-1]


def test_a_context_of_the_users_own_is_ordered_and_stays_current():
    with devctx.device(FAR):
        x, out = filled(0), streams.empty("cupy")
    own = checked(api.cuCtxCreate(None, 0, FAR))
    stream = checked(api.cuStreamCreate(1))
    assert to(x, "numpy").size == to(out, "numpy").size == streams.SIZE
    assert int(checked(api.cuCtxGetCurrent())) == int(own)
    checked(api.cuMemsetD8Async(pointer(x), 7, streams.SIZE, stream))
    foreign = devctx.Stream(FAR, int(stream))
    devctx.cuda.order(foreign, devctx.Stream(FAR, 0))
    assert int(checked(api.cuCtxGetCurrent())) == int(own)
    assert (to(x, "numpy") == 7).all()


@pytest.mark.parametrize("call", ["to(c, 'torch')", "to(c, 'numpy')", "to(x, 'cupy')"])
def test_a_capture_on_the_per_thread_stream_is_refused_first_and_holds(call):
    with devctx.device(FAR), cupy.cuda.Stream.ptds as own:
        x, c = filled(0), streams.empty("cupy")  # noqa: F841
        own.begin_capture()
        with pytest.raises(devctx.DevctxError, match="captured"):
            eval(call)
        streams.fill(c, 7)
        own.end_capture().launch()
        assert (streams.download(c) == 7).all()


def test_the_legacy_stream_is_never_given_to_the_driver_as_0():
    """Under CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=1, that would be another stream."""
    handles = []

    def noting(function, position):
        return lambda *args: handles.append(args[position]) or function(*args)

    positions = {"cuEventRecord": 1, "cuStreamWaitEvent": 0, "cuStreamIsCapturing": 0}
    for name, position in (positions | {"cuMemcpyDtoDAsync": 3}).items():
        setattr(api, name, noting(getattr(api, name), position))
    with devctx.device(FAR):
        to(streams.empty("cupy"), copy=True)
        with streams.side("torch"):
            to(streams.empty("torch"), "cupy"), to(streams.empty("cupy"), "torch")
    assert 1 in handles and 0 not in handles


def test_a_loan_that_the_driver_refuses_to_end_is_kept_until_it_can_be():
    from devctx._cuda import loans
    from devctx._cuda import streams as own

    def refuse(*_):
        raise devctx.DeviceUnavailableError("the CUDA driver refused")

    with devctx.device(FAR), cupy.cuda.Stream(non_blocking=True):
        views = [to(filled(1), "cupy")]
    with mock.patch.object(own, "is_captured", refuse), ThreadPoolExecutor(1) as pool:
        pool.submit(views.clear).result()
    assert torch.cuda.memory_allocated(FAR) and len(loans._dropped) == 1
    devctx.synchronize()
    assert not torch.cuda.memory_allocated(FAR) and driver.contexts() == [FAR]
