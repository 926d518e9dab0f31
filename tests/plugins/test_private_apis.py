"""The private APIs of the frameworks, and what devctx does without them."""

import sys

import pytest

import devctx
from devctx import device, testing

from ..support import driver, installs, need


@pytest.mark.isolated(env=installs.public_only)
@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "paddle"])
def test_the_public_routes_conform_too(name):
    module = need("jax.numpy" if name == "jax" else name)
    assert testing.check_framework(name, lambda: module.zeros([2]))
    with device("cpu:1"), device("meta"):
        expected = {"torch": "meta", "jax": "cpu:1"}.get(name, "cpu")
        assert devctx.device_of(module.zeros([2])) is device(expected)


@pytest.mark.isolated
@pytest.mark.skipif(sys.platform != "linux", reason="CuPy is installed on Linux only")
def test_cupy_can_be_imported_and_hooked_without_a_gpu():
    from devctx.runtimes.cuda.roster import roster

    cupy = need("cupy")
    with device("cpu"):
        assert device(cupy.cuda.Device(3)) is device("cuda:3")
    roster.update(start=False)
    assert [each.name for each in roster.libraries] == ["cupy"]
    assert (roster.broken, roster.unhooked) == ({}, [])


@pytest.mark.gpu
@pytest.mark.isolated(env=installs.public_only)
def test_without_private_apis_the_device_is_right_though_not_deferred():
    import cupy
    import torch

    with devctx.device(driver.FAR):
        assert driver.contexts() == [driver.FAR]
        t, c = torch.tensor([1.0, 2.0]), cupy.zeros(3)
        assert driver.gpu_of(t) == driver.gpu_of(c) == driver.FAR
    assert devctx.to(t, "cupy").data.ptr == t.data_ptr()
    assert devctx.to(c, "torch").data_ptr() == c.data.ptr
    assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3, device="cuda")) == 0
