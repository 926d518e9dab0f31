"""JAX follows GPU blocks, and does not take the other libraries along."""

import copy
import multiprocessing
import os

import numpy
import pytest

import devctx
from devctx import to

from ..support import driver, installs, need, workers
from ..support.driver import gpu_of
from ..support.gpu_jax import jax, put

torch, cupy, numba = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.isolated(env=installs.jax_on_gpus)]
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

    with pytest.warns(devctx.DevctxWarning, match="jax left cuda:. current"), devctx.device(2):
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


def jaxs_memory():
    return sum(each.memory_stats().get("pool_bytes", 0) for each in jax.local_devices())


@pytest.mark.gpu(3)
@pytest.mark.simulator
@pytest.mark.parametrize("settings", ["none", "the user's"])
def test_under_local_jax_starts_on_that_gpu_and_takes_little(settings):
    del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    os.environ["LOCAL_RANK"] = "2"
    if settings == "the user's":
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".6"
        jax.config.update("jax_cuda_visible_devices", "1,2")
    with devctx.device("local"):
        assert gpu_of(to(HOST, "jax", device="cuda")) == 2
    said = [each for each in devctx.info()["problems"] if each.startswith("JAX holds")]
    if settings == "none":
        assert driver.contexts() == [2] and jaxs_memory() < 16 << 20 and not said
    else:
        assert driver.contexts() == [1, 2] and jaxs_memory() > 2 << 30 and "cuda:2" in said[0]


@pytest.mark.gpu(3)
def test_in_a_worker_process_jax_starts_on_its_gpu():
    context = multiprocessing.get_context("fork")
    with context.Pool(1, devctx.workers.initializer([2])) as pool:
        assert pool.apply(workers.start_jax) == [2]


@pytest.mark.gpu(3)
def test_a_raw_setter_is_obeyed_until_jax_has_started():
    with devctx.device(1):
        torch.empty(1)
        assert not driver.runtime().cudaSetDevice(2)
        assert gpu_of(cupy.empty(1)) == gpu_of(torch.empty(1)) == 2


@pytest.mark.simulator
def test_jax_is_kept_modest_without_a_variable_for_child_processes():
    del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
    before = dict(os.environ)
    with devctx.device("cpu"), devctx.device(0):
        assert dict(os.environ) == before
        put(HOST, 0)
    assert jaxs_memory() < 16 << 20
