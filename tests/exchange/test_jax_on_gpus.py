"""JAX on a GPU: blocks, exchange, stream order, bridges and waiting."""

import copy
import gc

import numpy
import pytest

import devctx
from devctx import to

from ..support import driver, installs, need, streams
from ..support.arrays import assert_same, sample
from ..support.driver import FAR, gpu_of, pointer
from ..support.gpu_jax import jax, put

torch, cupy, numba = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.isolated(env=installs.jax_on_gpus)]
OTHERS = ("torch", "cupy")
HOST = numpy.ones(3, "f")


def places():
    made = torch.empty(1), torch.from_numpy(HOST).cuda(), cupy.empty(1), cupy.add(1, 2)
    streams_ = torch.cuda.Stream().device.index, torch.Stream("cuda").device.index
    asked = torch.cuda.current_device(), cupy.cuda.Device().id, devctx.current_device().index
    return {*map(gpu_of, (*made, numba.device_array(1))), *streams_, *asked}


@pytest.mark.gpu(3)
def test_a_block_starts_nothing_and_places_jaxs_arrays():
    with devctx.device(2):
        with devctx.device(0):
            pass
        assert not driver.started()
        assert gpu_of(jax.device_put(HOST)) == 2
        with devctx.device(0):
            assert gpu_of(jax.numpy.ones(2)) == 0
        assert gpu_of(jax.numpy.ones(2)) == 2


@pytest.mark.gpu(4)
@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("used_first", [True, False])
def test_jax_does_not_take_the_others_along(used_first):
    with devctx.device(2):
        if used_first:
            torch.empty(1)
        jax.devices()
        assert gpu_of(torch.empty(1)) == 2
        x, add = put(HOST, 1), jax.jit(lambda x: x + 1)
        for allocate in (torch.empty, cupy.empty, numba.device_array):
            add(x)
            assert gpu_of(allocate(1)) == 2
        add(x)
        assert places() == {2}
        add(x)
        with devctx.device(3):
            add(x)
        assert places() == {2}
        with devctx.device("cpu"):
            add(x)
            assert gpu_of(torch.empty(1, device="cuda")) == 2
        add(x)
        with torch.cuda.device(3):
            add(x)
            assert places() == {3}
        assert places() == {2}
        with torch.cuda.stream(torch.cuda.Stream(3)):
            assert places() == {3}
        cupy.cuda.Device(0).use()
        add(x)
        assert places() == {0}


@pytest.mark.gpu(3)
def test_holding_the_gpu_leaves_cupys_own_visits_and_forked_workers_alone():
    with devctx.device(1):
        x = cupy.empty((4, 4))
    with devctx.device(2):
        cupy.empty(1)
        assert gpu_of(copy.deepcopy(x)) == 1 and gpu_of(x[:, ::2].copy()) == 2
        assert x[:, ::2].get().shape == (4, 2)
        assert list(torch.utils.data.DataLoader([1], num_workers=1)) == [1]


@pytest.mark.gpu(3)
def test_to_leaves_the_current_gpu_alone_outside_a_block():
    torch.cuda.set_device(2)
    x = to(HOST, "jax", device=1)
    for _ in (to(x, "torch"), to(x, device=0), to(x, "numpy"), to(x, copy=True)):
        assert gpu_of(torch.empty(1, device="cuda")) == gpu_of(cupy.empty(1)) == 2


@pytest.mark.gpu(3)
def test_a_library_without_hooks_may_follow_jax_and_that_is_said():
    @devctx.register
    class Raw(devctx.cuda.Library):
        api_version, name, module = 1, "raw", "os"

    with pytest.warns(devctx.DevctxWarning, match="jax left cuda:0 current"), devctx.device(2):
        jax.devices()


@pytest.mark.gpu(3)
@pytest.mark.parametrize("started", [False, True])
def test_a_gpu_that_is_hidden_from_jax_is_an_error(started):
    jax.config.update("jax_cuda_visible_devices", "2")
    if started:
        jax.devices()
    with pytest.raises(devctx.DeviceUnavailableError, match="cuda:0"), devctx.device(0):
        jax.numpy.ones(1)
    with devctx.device(2):
        assert gpu_of(jax.device_put(HOST)) == 2


@pytest.mark.parametrize("other", [*OTHERS, "numba"])
def test_memory_is_shared_both_ways(other):
    values = sample("float32")
    made, x = put(values, FAR), to(values, other, device=FAR)
    assert pointer(to(made, other, readonly=True)) == pointer(made)
    assert pointer(to(made, other)) != pointer(made)
    assert_same(to(to(made, other), "numpy"), values)
    assert pointer(to(x, "jax")) == pointer(x)
    for _ in range(5):  # JAX has four streams for imports, which it takes in turn.
        assert_same(numpy.asarray(to(to(x, copy=True), "jax")), values)
    if not driver.SIMULATED:
        assert_same(to(x[:, ::2], "jax"), values[:, ::2])


@pytest.mark.parametrize("other", OTHERS)
def test_jax_waits_for_the_producer_and_the_host_does_not(other):
    with devctx.device(FAR), streams.side(other):
        to(streams.empty(other), "jax")
        for _ in range(5):
            x = streams.late(other, 7)
            waits = driver.host_waits()
            view = to(x, "jax")
            assert driver.host_waits() == waits
            assert (numpy.asarray(view) == 7).all()


@pytest.mark.parametrize("other", OTHERS)
def test_the_producers_pool_does_not_reuse_what_xla_still_reads(other):
    read = jax.jit(lambda x: x.copy())  # XLA does this with a copy, which the simulator runs.
    with devctx.device(FAR), streams.side(other):
        read(to(streams.empty(other), "jax")).block_until_ready()
        for _ in range(5):
            result = read(to(streams.late(other, 7), "jax"))
            streams.overwrite_pool(other)
            assert (numpy.asarray(result) == 7).all()


@pytest.mark.parametrize("other", OTHERS)
def test_jaxs_pool_does_not_reuse_what_the_consumer_still_reads(other):
    sevens = numpy.full(streams.SIZE, 7, "u1")
    with devctx.device(FAR), streams.side(other):
        out, view = streams.empty(other), to(put(sevens, FAR), other, readonly=True)
        address, waits = pointer(view), driver.host_waits()
        streams.delay(other)
        streams.copy(out, view)
        del view
        assert driver.host_waits() == waits
        gc.collect()
        assert address in [pointer(x) for x in [put(sevens + 2, FAR) for _ in range(4)]]
        assert (streams.finish(out) == 7).all()


def test_lent_memory_goes_back_when_jax_is_done_with_it():
    with devctx.device(FAR):
        view = to(streams.empty("torch"), "jax")
        assert torch.cuda.memory_allocated() > 0
        del view
        gc.collect()
        assert torch.cuda.memory_allocated() == 0


@pytest.mark.gpu(3)
def test_moves_between_gpus_and_from_a_mesh():
    values = sample("float32")
    x = put(values, 1)
    assert_same(streams.download(to(x, "torch", device=2)), values)
    moved = to(to(values, "cupy", device=1), "jax", device=2)
    assert gpu_of(moved) == 2
    assert_same(numpy.asarray(moved), values)
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices()[1:3])
    spread = jax.device_put(values, jax.NamedSharding(mesh, jax.P("rows")))
    assert_same(to(spread, "numpy"), values)
    assert_same(streams.download(to(spread, "torch", device=2)), values)


@pytest.mark.parametrize("source", ["torch", "cupy", "numba"])
def test_a_jax_that_misreads_transposes_gets_a_copy(source):
    from devctx.frameworks.jax import adapter

    adapter._CAREFUL = False  # As it is before JAX 0.8.1.
    with devctx.device(FAR):
        x = to(streams.upload("cupy", sample("float32")).T, source)
        y = to(x, "jax")
    assert (y.shape, gpu_of(y)) == ((6, 4), FAR) and pointer(y) != pointer(x)
    if source == "numba" or not driver.SIMULATED:  # The others copy with a kernel.
        assert_same(numpy.asarray(y), sample("float32").T)


@pytest.mark.parametrize("target", ["torch", "cupy", "numba"])
def test_a_cast_from_jax_stays_on_its_gpu(target):
    x = put(HOST, FAR)
    y = to(x, target, dtype="float16")
    assert (str(y.dtype).endswith("float16"), gpu_of(y)) == (True, FAR) and pointer(y) != pointer(x)


def test_uploads_and_downloads_need_no_cpu_backend():
    jax.config.update("jax_platforms", "cuda")
    values = sample("float32")
    x = to(values[::-1], "jax", device=FAR)
    back = to(x, "numpy")
    assert gpu_of(x) == FAR and back.flags.writeable
    assert_same(back, values[::-1])
    assert_same(to(x, "torch", device="cpu"), values[::-1])
    with devctx.device(FAR):
        assert gpu_of(to(values, "jax")) == FAR


def test_it_conforms():
    passed = devctx.testing.check_framework("jax", lambda: jax.device_put(HOST))
    assert "check_a_consumer_waits_for_it" in passed


def test_synchronize_waits_for_it():
    x = jax.jit(lambda x: x + 1)(put(HOST, FAR))
    devctx.synchronize(FAR)
    assert x.is_ready()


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


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_a_cast_and_a_pinned_upload_reach_jax_without_x64(target):
    with devctx.device(FAR):
        tokens = to(to(numpy.array([5, 7]), "torch", device=FAR), target, dtype="int32")
        pinned = torch.from_numpy(HOST).pin_memory()
        sent = to(pinned, target, device=FAR, non_blocking=True)
    assert (gpu_of(tokens), tokens.tolist(), gpu_of(sent), sent.tolist()) == (
        FAR,
        [5, 7],
        FAR,
        [1] * 3,
    )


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
