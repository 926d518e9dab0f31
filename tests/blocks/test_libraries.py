"""Numba, cuda.core and Triton follow blocks as torch and CuPy do."""

import pytest

import devctx
from devctx import testing

from ..support import driver, need
from ..support.driver import gpu_of

torch, cupy, triton = need("torch"), need("cupy"), need("triton")
numba, core, tl = need("numba.cuda"), need("cuda.core"), need("triton.language")
pytestmark = pytest.mark.gpu


@triton.jit
def store(target):
    tl.store(target, 1.0)


USES = {
    "numba": lambda: gpu_of(numba.device_array(4)),
    "cuda_core": lambda: core.Device().device_id,
    "triton": lambda: triton.runtime.driver.active.get_current_device(),
}


@pytest.mark.gpu(4)
@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("name", USES)
def test_first_in_a_block_and_first_after_one(name):
    with devctx.device(3):
        assert not driver.started()
    with devctx.device(2):
        assert USES[name]() == 2
    with devctx.device(1):
        torch.empty(1)
    assert driver.contexts() == [1, 2]
    assert USES[name]() == 0


@pytest.mark.parametrize("name", USES)
@pytest.mark.which_gpu
def test_each_conforms(name):
    passed = testing.check_cuda_library(name, USES[name])
    if driver.FAR:
        assert len(passed) == 4 and list(passed.skipped) == ["check_it_joins_a_shared_stream"]


@pytest.mark.gpu(4)
@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("setter", ["numba.select_device(1)", "core.Device(1).set_current()"])
def test_their_own_setters_and_guards_take_the_others_along(setter):
    with devctx.device(2):
        with numba.gpus[3]:
            assert gpu_of(torch.empty(1)) == USES["numba"]() == 3
        assert core.Device(3).device_id == 3 and devctx.current_device() == "cuda:2"
        eval(setter)
        assert gpu_of(torch.empty(1)) == gpu_of(cupy.empty(1)) == USES["numba"]() == 1
    assert driver.contexts() == [1, 2, 3]


@pytest.mark.gpu(4)
@pytest.mark.usefixtures("forgetful")
def test_a_triton_warm_up_comes_first_in_a_block():
    with devctx.device(2):
        torch.empty(1)
    triton.runtime.driver.active.get_current_target()
    with devctx.device(3):
        store.warmup(torch.float32, grid=(1,))._init_handles()
        store[(1,)](torch.empty(1))
    assert driver.contexts() == [2, 3]
