"""Plug-ins that work on a GPU, and faulty ones that the suites must fail."""

import ctypes
import types

import numpy
import pytest

import devctx
from devctx import cuda, testing, to

from ..support import driver, need, streams
from ..support.driver import FAR, gpu_of

torch, cupy = need("torch"), need("cupy")
pytestmark = pytest.mark.gpu


class Plain(devctx.Framework):
    """A plug-in of version 1 over the CUDA runtime alone. It has neither hooks nor `stream`."""

    api_version, name, module = 1, "plain", "json"
    kinds, follows = {"cuda": "cuda"}, ("cuda",)

    def owns(self, cls):
        return cls is types.SimpleNamespace

    def locate(self, array):
        return devctx.Location("cuda", gpu_of(array.address))

    def native(self, where):
        return where.index

    def wrap(self, buffer, where):
        return types.SimpleNamespace(address=buffer.pointer, buffer=buffer)

    def copy(self, array, where):
        raise NotImplementedError


@pytest.mark.usefixtures("forgetful")
@pytest.mark.which_gpu
def test_a_plug_in_that_follows_the_current_gpu_allocates_first():
    devctx.register(Plain)
    address = ctypes.c_void_p()
    with devctx.device(FAR):
        driver.runtime().cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8))
    assert gpu_of(address.value) == FAR and driver.contexts() == [FAR]


def test_a_plug_in_without_streams_is_ordered_with_the_legacy_one():
    devctx.register(Plain)
    host = numpy.zeros(streams.SIZE, "u1")
    with devctx.device(FAR), streams.side("torch"):
        x = to(streams.late("torch", 7), "plain")
        streams.runtime.memcpy(
            host.ctypes.data, x.address, host.size, streams.runtime.memcpyDefault
        )
    assert (host == 7).all()


@pytest.mark.parametrize("inner", ["torch", "cupy"])
def test_a_buffer_orders_the_stream_that_it_is_asked_for(inner):
    outer = "cupy" if inner == "torch" else "torch"
    with devctx.device(FAR), streams.side(inner), streams.side(outer):
        out, buffer = streams.empty(outer), devctx.Buffer.from_dlpack(streams.late(inner, 7))
        streams.copy(out, need(outer).from_dlpack(buffer))
        assert (streams.finish(out) == 7).all()
        assert (numpy.from_dlpack(buffer, device="cpu") == 7).all()


@pytest.mark.gpu(3)
def test_the_suite_fails_a_library_whose_hooks_miss_its_first_use():
    @devctx.register
    class Missed(cuda.Library):
        api_version, name, module = 1, "missed", "json"

        def hooks(self):
            return []

    def use():
        address = ctypes.c_void_p()
        driver.runtime().cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8))
        return gpu_of(address.value)

    with pytest.raises(AssertionError, match="check_its_first_use_is_on_the_blocks_device"):
        testing.check_cuda_library("missed", use)


def test_the_suite_fails_a_framework_that_names_the_wrong_stream():
    from devctx._adapters.cupy.adapter import Adapter

    Adapter.stream_of = lambda self, array, where: None
    with pytest.raises(AssertionError, match="check_a_consumer_waits_for_it"):
        testing.check_framework("cupy")
