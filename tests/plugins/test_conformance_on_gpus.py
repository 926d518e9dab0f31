"""The built-in CUDA runtime, torch and CuPy pass the suites of `devctx.testing`."""

import sys

import pytest

import devctx
from devctx import testing

from ..support import driver

pytestmark = pytest.mark.gpu


def test_the_built_ins_conform():
    assert testing.check_runtime("cuda")


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_the_gpu_frameworks_conform(name):
    assert testing.check_framework(name, lambda: sys.modules[name].zeros(2))


def test_assert_no_new_contexts():
    import cupy

    from devctx.testing import assert_no_new_contexts

    with assert_no_new_contexts(), devctx.device(0):
        pass
    with pytest.raises(AssertionError, match="new contexts on cuda:0"), assert_no_new_contexts():
        cupy.zeros(1)
    with assert_no_new_contexts(driver.FAR), devctx.device(driver.FAR):
        cupy.zeros(1)
