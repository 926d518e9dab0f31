"""Numba, cuda.core, Triton and plug-ins follow blocks as torch and CuPy do."""

import ctypes
import types

import numpy
import pytest

import devctx
from devctx import cuda, testing, to

from ..support import driver, need, streams
from ..support.arrays import STANDARD, assert_same, sample
from ..support.driver import FAR, gpu_of, pointer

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
def test_each_conforms(name):
    assert len(testing.check_cuda_library(name, USES[name])) == 5


def test_numba_conforms_as_a_framework():
    passed = testing.check_framework("numba", lambda: numba.device_array(2))
    assert {"check_a_consumer_waits_for_it", "check_it_comes_back_from_a_block"} <= set(passed)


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
    assert driver.contexts() == [1, 3]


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


@pytest.mark.parametrize("other", ["torch", "cupy"])
def test_numba_shares_both_ways(other):
    for dtype in STANDARD:
        values = sample(dtype)
        with devctx.device(FAR):
            x, n = streams.upload(other, values), numba.to_device(values)
            stepped, empty = n[1:, ::2], n[:0]
        for view, expected in ((x, values), (x.T, values.T), (x[:, ::2], values[:, ::2])):
            shared = to(view, "numba", copy=False)
            assert pointer(shared) == pointer(view) and numba.is_cuda_array(shared)
            assert_same(to(shared, "numpy"), expected)
            assert_same(to(to(shared, copy=True), "numpy"), expected)
        assert pointer(to(n, other)) == pointer(n)
        assert_same(streams.download(to(stepped, other)), values[1:, ::2])
        assert to(empty, other).shape == (0, 6) == to(x[:0], "numba").shape
    assert devctx.device_of(n) is devctx.device(FAR) and driver.contexts() == [FAR]
    with pytest.raises(devctx.ExchangeError, match="no dtype bfloat16"):
        to(torch.empty(1, dtype=torch.bfloat16, device=FAR), "numba")


@pytest.mark.parametrize("target", ["torch", "cupy"])
def test_a_hand_over_orders_the_stream_that_numbas_array_names(target):
    with devctx.device(FAR), streams.side(target):
        own = numba.stream()
        x, out = numba.to_device(numpy.zeros(streams.SIZE, "u1"), own), streams.empty(target)
        own.synchronize()
        streams.runtime.memsetAsync(pointer(x), 7, streams.SIZE, int(own))
        streams.copy(out, to(x, target))
        assert (streams.finish(out) == 7).all()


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
def test_a_plug_in_that_follows_the_current_gpu_allocates_first():
    devctx.register(Plain)
    address = ctypes.c_void_p()
    with devctx.device(FAR):
        ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8))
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
        ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8))
        return gpu_of(address.value)

    with pytest.raises(AssertionError, match="check_its_first_use_is_on_the_blocks_gpu"):
        testing.check_cuda_library("missed", use)


def test_the_suite_fails_a_framework_that_names_the_wrong_stream():
    from devctx.frameworks.cupy.adapter import Adapter

    Adapter.stream_of = lambda self, array, where: None
    with pytest.raises(AssertionError, match="check_a_consumer_waits_for_it"):
        testing.check_framework("cupy")
