"""The built-in CUDA runtime, torch and CuPy pass the suites of `devctx.testing`."""

import contextlib
import io
import sys

import pytest

import devctx
from devctx import testing

from ..support import driver, installs, need

pytestmark = pytest.mark.gpu


def test_the_built_ins_conform():
    assert testing.check_runtime("cuda")


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_the_gpu_frameworks_conform(name):
    assert testing.check_framework(name, lambda: sys.modules[name].zeros(2))


@pytest.mark.gpu(3)
@pytest.mark.parametrize("name", ["the runtime", "torch", "cupy"])
def test_a_suite_passes_in_a_process_that_has_used_a_gpu(name):
    with devctx.device(1):
        need("cupy").empty(1)
    if name == "the runtime":
        assert "check_blocks_nest_and_initialize_nothing" in testing.check_runtime("cuda")
    else:
        assert "check_an_empty_block_creates_no_context" in testing.check_framework(name)


def test_assert_no_new_contexts():
    import cupy

    from devctx.testing import assert_no_new_contexts

    with assert_no_new_contexts(), devctx.device(0):
        pass
    with pytest.raises(AssertionError, match="new contexts on cuda:0"), assert_no_new_contexts():
        cupy.zeros(1)
    with assert_no_new_contexts(driver.FAR), devctx.device(driver.FAR):
        cupy.zeros(1)


@pytest.mark.gpu(2)
def test_a_check_that_cannot_be_made_says_so_and_does_not_pass():
    import cupy

    @devctx.register
    class Plain(devctx.cuda.Library):
        api_version, name, module = 1, "plain", "json"

    with contextlib.redirect_stderr(io.StringIO()) as said:
        first, second = [
            testing.check_cuda_library("cupy", lambda: cupy.empty(1).device) for _ in range(2)
        ]
    deferral = "check_an_empty_block_creates_no_context"
    strays = "check_its_first_use_is_on_the_blocks_device"
    assert first.skipped == {deferral: "blocks defer nothing, since plain has no hooks"}
    assert deferral not in first and f"skipped {deferral}" in said.getvalue()
    assert strays in first and strays not in second and strays in second.skipped


@pytest.mark.gpu(3)
@pytest.mark.isolated(env=installs.jax_on_gpus)
def test_a_stray_context_is_found_though_jax_is_imported():
    cupy, _ = need("cupy"), need("jax")

    def use():
        with cupy.cuda.Device(0):
            cupy.empty(1)
        return cupy.empty(1).device

    with pytest.raises(AssertionError, match=r"cuda:0 got a context"):
        testing.check_cuda_library("cupy", use)
