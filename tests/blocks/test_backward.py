"""A backward pass runs in the blocks that it was started in, and a block follows a side stream."""

import contextlib
import threading

import numpy
import pytest

import devctx
from devctx import device, to

from ..support import driver, need, streams
from ..support.driver import FAR, gpu_of

torch, cupy = need("torch"), need("cupy")
checkpoint = need("torch.utils.checkpoint").checkpoint
pytestmark = pytest.mark.gpu
VALUES = numpy.arange(1, 5, dtype="f")


def copied(x):
    """By CuPy, on its current stream. A copy is what the simulator has for a kernel."""
    out = torch.empty_like(x)
    streams.runtime.memsetAsync(out.data_ptr(), 0, out.nbytes, streams.handle("torch"))
    cupy.copyto(cupy.asarray(out), cupy.asarray(x.detach()))
    return out


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, look):
        ctx.look = look
        return copied(x)

    @staticmethod
    def backward(ctx, grad):
        ctx.look()
        return copied(grad), None


def with_a_hook(x, look):
    y = Copy.apply(x, lambda: None)
    y.register_hook(lambda _: look())
    return y


def in_a_checkpoint(is_reentrant):
    def looking(x, look):
        look()
        return Saving.apply(x, look)

    return lambda x, look: checkpoint(looking, x, look, use_reentrant=is_reentrant)


class Saving(Copy):
    @staticmethod
    def forward(ctx, x, look):
        ctx.save_for_backward(x)
        return Copy.forward(ctx, x, look)

    @staticmethod
    def backward(ctx, grad):
        assert ctx.saved_tensors
        return Copy.backward(ctx, grad)


FORMS = {
    "a Function": Copy.apply,
    "a hook": with_a_hook,
    "a reentrant checkpoint": in_a_checkpoint(True),
    "a checkpoint": in_a_checkpoint(False),
}
STARTS = {
    "the method": lambda y, x, grad: y.backward(grad) or x.grad,
    "backward": lambda y, x, grad: torch.autograd.backward(y, grad) or x.grad,
    "grad": lambda y, x, grad: torch.autograd.grad(y, x, grad)[0],
}
INNER = {
    "nothing": contextlib.nullcontext,
    "stream": devctx.stream,
    "pool": devctx.shared_memory_pool,
}


def surroundings():
    here = devctx.current_device()
    on_one_stream = streams.handle("cupy") == streams.handle("torch")
    return here, here.xp, gpu_of(cupy.empty(1)), on_one_stream, cupy.cuda.get_allocator()


@pytest.mark.imports("torch._dynamo")
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize(
    ("form", "start"),
    [*((form, "the method") for form in FORMS), ("a Function", "backward"), ("a hook", "grad")],
)
def test_it_sees_the_blocks_and_gives_the_gradient(form, start, inner):
    seen, threads = [], set()

    def look():
        seen.append(surroundings())
        threads.add(threading.get_ident())

    with device(FAR), INNER[inner]():
        expected = surroundings()
        x, grad = streams.upload("torch", VALUES).requires_grad_(), streams.upload("torch", VALUES)
        found = STARTS[start](FORMS[form](x, look), x, grad)
    assert streams.download(found).tolist() == VALUES.tolist()
    assert seen and set(seen) == {expected} and expected[:3] == (f"cuda:{FAR}", cupy, FAR)
    # A plain block leaves torch's threads alone, where torch can carry it there. 2.11 cannot.
    is_carried = inner == "nothing" and hasattr(torch._C, "_remove_obj_from_tls")
    assert (threads != {threading.get_ident()}) == is_carried
    assert torch.autograd.is_multithreading_enabled() and driver.contexts() == [FAR]


def test_the_next_pass_outside_every_block_has_none():
    seen = []
    with device(FAR):
        x = torch.empty(4, requires_grad=True)
        y = Copy.apply(x, lambda: seen.append(devctx.current_device()))
        torch.autograd.grad(y, x, x, retain_graph=True)
    torch.autograd.grad(y, x, x)
    assert seen == [f"cuda:{FAR}", "cpu"]


@pytest.mark.gpu(3)
@pytest.mark.parametrize("inner", ["nothing", "stream"])
def test_each_replica_of_data_parallel_is_on_its_own_gpu(inner):
    seen = []

    class Model(torch.nn.Module):
        def forward(self, x):
            gpu = x.get_device()
            return Copy.apply(
                x, lambda: seen.append((gpu, surroundings()[0], gpu_of(cupy.empty(1))))
            )

    with device(1), INNER[inner]():
        x = torch.empty(4, requires_grad=True)
        y = torch.nn.DataParallel(Model(), device_ids=[1, 2])(x)
        y.backward(torch.empty_like(y))
    assert sorted(seen) == [(1, "cuda:1", 1), (2, "cuda:2", 2)]


def test_a_captured_pass_has_cupys_work_in_its_graph():
    graph = torch.cuda.CUDAGraph()
    with device(FAR):
        x, grad = torch.empty(4, requires_grad=True), streams.upload("torch", 0 * VALUES)
        with torch.cuda.graph(graph), devctx.stream(torch.cuda.current_stream()):
            (found,) = torch.autograd.grad(Copy.apply(x, lambda: None), x, grad)
        grad.copy_(torch.from_numpy(VALUES))
        graph.replay()
    assert streams.download(found).tolist() == VALUES.tolist()


@pytest.mark.imports("torch._dynamo")
def test_torchs_compiler_still_takes_a_backward_pass():
    def step(x):
        return torch.autograd.grad((x * x).sum(), x)[0]

    with device(FAR):
        x = torch.ones(2, requires_grad=True, device="cpu")
        assert torch.compile(step, backend="eager")(x).tolist() == [2, 2]


@pytest.mark.parametrize("around", ["nothing", "a block", "a stream", "another side stream"])
def test_a_block_under_a_side_stream_puts_cupy_there(around):
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.cuda.device(FAR) if around == "nothing" else device(FAR))
        if around == "a stream":
            stack.enter_context(devctx.stream())
        elif around == "another side stream":
            stack.enter_context(streams.side("torch"))
            stack.enter_context(device(FAR))
        before = streams.handle("cupy")
        with streams.side("torch"):
            for value in (7, 8):
                out = streams.late("torch", 1)
                with devctx.device_of(out):
                    assert streams.handle("cupy") == streams.handle("torch") != before
                    streams.fill(view := to(out, "cupy"), value)
                assert set(streams.finish(out)) == {value} and view.size
                assert streams.handle("cupy") == before
    assert driver.contexts() == [FAR] and torch.autograd.is_multithreading_enabled()


def test_cupy_keeps_a_stream_of_its_own_and_can_be_left_out():
    with device(FAR), streams.side("torch"):
        with devctx.device_guard(FAR, frameworks=["torch"]):
            assert streams.handle("cupy") == 0
        with streams.side("cupy") as own, device(FAR):
            assert streams.handle("cupy") == own.ptr


@pytest.mark.gpu(3)
def test_a_stream_that_cupy_has_from_torch_is_on_its_own_gpu():
    external = cupy.cuda.Stream.from_external(side := torch.cuda.Stream(2))
    with devctx.stream(external) as shared:
        assert shared.device == "cuda:2" and streams.handle("cupy") == side.cuda_stream
    assert driver.contexts() == [2]


@pytest.mark.parametrize("call", ["stream", "synchronize", "pool"])
def test_each_is_a_quiet_graph_break(call):
    def function(x):
        if call == "synchronize":
            devctx.synchronize()
            return x + 1
        with devctx.stream(torch.cuda.current_stream()) if call == "stream" else INNER[call]():
            return x + 1

    with device(FAR):
        assert gpu_of(torch.compile(function, backend="eager")(torch.ones(2))) == FAR
