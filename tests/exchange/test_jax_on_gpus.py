"""JAX's arrays on a GPU: sharing, moves, stream order and waiting."""

import gc

import numpy
import pytest

import devctx
from devctx import to

from ..support import driver, eventually, installs, need, streams
from ..support.arrays import assert_same, sample
from ..support.driver import FAR, gpu_of, pointer
from ..support.gpu_jax import jax, put

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.isolated(env=installs.jax_on_gpus)]
OTHERS = ("torch", "cupy")
HOST = numpy.ones(3, "f")


@pytest.mark.parametrize("other", [*OTHERS, "numba"])
def test_memory_is_shared_both_ways(other):
    values = sample("float32")
    made, x = put(values, FAR), to(values, other, device=FAR)
    assert pointer(to(made, other, readonly=True)) == pointer(made)
    assert pointer(to(made, other)) != pointer(made)
    assert_same(to(to(made, other), "numpy"), values)
    for promise in ({"readonly": True}, {"copy": False}):
        assert pointer(to(x, "jax", **promise)) == pointer(x)
    assert pointer(to(x, "jax")) != pointer(x)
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
            view, copied = to(x, "jax", readonly=True), to(x, "jax")
            assert driver.host_waits() == waits
            assert (numpy.asarray(view) == 7).all()
            streams.fill(x, 9)
            assert (numpy.asarray(copied) == 7).all()


@pytest.mark.parametrize("other", OTHERS)
def test_the_producers_pool_does_not_reuse_what_xla_still_reads(other):
    read = jax.jit(lambda x: x.copy())  # XLA does this with a copy, which the simulator runs.
    with devctx.device(FAR), streams.side(other):
        read(to(streams.empty(other), "jax")).block_until_ready()
        for _ in range(5):
            result = read(to(streams.late(other, 7), "jax", readonly=True))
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
        assert eventually(lambda: torch.cuda.memory_allocated() == 0)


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
    from devctx._adapters.jax import adapter

    adapter._READS_LAYOUTS = False  # As it is before JAX 0.8.1.
    with devctx.device(FAR):
        x = to(streams.upload("cupy", sample("float32")).T, source)
        y = to(x, "jax", readonly=True)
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


@pytest.mark.gpu(2)
def test_an_array_in_pinned_memory_is_on_the_host():
    values = numpy.arange(4, dtype="f")
    x = put(values, 1)
    x = jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))
    assert devctx.device_of(x) == "cpu" and to(x, "numpy").tolist() == [0, 1, 2, 3]
    for target in ("torch", "cupy", "jax"):
        found = to(x, target, device=1)
        assert gpu_of(found) == 1 and to(found, "numpy").tolist() == [0, 1, 2, 3]
