"""What real kernels compute on a shared stream, in a shared pool and in a replayed graph."""

import numpy
import pytest

import devctx
from devctx import to

from ..support import need, streams
from ..support.driver import FAR
from ..support.streams import assert_computed

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.hardware]
X = numpy.linspace(-1, 1, 1024, dtype="float32")


def by_turns(x):
    """torch, CuPy and torch again, each of which drops its temporaries at once."""
    return to(cupy.sin(to(2 * x, "cupy")) + 1, "torch") * 3


def expected(x):
    return (numpy.sin(2 * x) + 1) * 3


def test_a_stream_block_is_in_order_with_what_comes_before_and_after():
    with devctx.device(FAR), streams.side("torch"):
        for values in (X, X / 2):  # Only the second finds everything compiled, and can race.
            x = streams.upload("torch", values)
            streams.delay("torch")
            x = x + 1
            with devctx.stream():
                streams.delay("cupy")
                y = by_turns(x)
            assert_computed((y + 1).cpu().numpy(), expected(values + 1) + 1)


def test_a_shared_pool_gives_no_memory_that_another_stream_still_uses():
    with devctx.device(FAR), devctx.shared_memory_pool(), streams.side("cupy"):
        inputs, results = [streams.upload("torch", X * step) for step in range(4)], []
        for x in inputs:
            streams.delay("cupy")
            results.append(by_turns(x))
        for step, y in enumerate(results):
            assert_computed(y.cpu().numpy(), expected(X * step))


def test_torchs_graph_replays_both_frameworks_kernels():
    with devctx.device(FAR):
        x, graph = streams.upload("torch", X), torch.cuda.CUDAGraph()
        by_turns(x)  # CuPy compiles its kernels at their first call.
        with torch.cuda.graph(graph), devctx.stream():
            y = by_turns(x)
        for values in (X / 2, X / 3):
            x.copy_(torch.from_numpy(values))
            graph.replay()
            assert_computed(y.cpu().numpy(), expected(values))


def test_cupys_graph_replays_both_frameworks_kernels():
    def step(x, view):
        x.mul_(2)
        cupy.sin(view, out=view)

    with devctx.device(FAR), streams.side("cupy") as own:
        x = streams.upload("torch", X)
        view = to(x, "cupy")
        with devctx.stream():
            step(x, view)
        devctx.synchronize()
        own.begin_capture()
        with devctx.stream():
            step(x, view)
        own.end_capture().launch()
        assert_computed(view.get(), numpy.sin(2 * numpy.sin(2 * X)))


def test_a_graph_replays_both_passes_of_a_bridge():
    sin = devctx.bridge(cupy.sin, "cupy", backward=lambda grad, x: grad * cupy.cos(x))

    def step(x):
        y = sin(2 * x)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    with devctx.device(FAR):
        x, graph = streams.upload("torch", X).requires_grad_(), torch.cuda.CUDAGraph()
        with devctx.stream():
            step(x)
        with torch.cuda.graph(graph):
            y, gradient = step(x)
        for values in (X / 2, X / 3):
            x.detach().copy_(torch.from_numpy(values))
            graph.replay()
            assert_computed(y.cpu().numpy(), numpy.sin(2 * values))
            assert_computed(gradient.cpu().numpy(), 2 * numpy.cos(2 * values))
