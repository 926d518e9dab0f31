"""`to` between the host and a GPU: fast routes, casts, pinned memory and the array interface."""

import gc
import os
import threading
import weakref

import numpy
import pytest

import devctx
from devctx import ExchangeError, to

from ..support import arrays, driver, need, streams
from ..support.arrays import assert_same, sample
from ..support.driver import FAR, gpu_of, pointer
from ..support.paths import only_direct_routes
from ..support.streams import download, upload

torch, cupy, numba = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = pytest.mark.gpu
VALUES = sample("float32")


@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_copies_take_the_fast_path_in_a_block_and_after_it(framework):
    def round_trips():
        for host in (VALUES, torch.from_numpy(VALUES))[: 1 + (framework == "torch")]:
            x = to(host, framework, device=FAR)
            assert gpu_of(x) == gpu_of(to(host, like=x)) == FAR
            assert_same(download(x), VALUES)
            assert_same(to(x, "numpy"), VALUES)
            if framework == "torch":
                assert_same(to(x, device="cpu"), VALUES)

    to(VALUES, framework, device=FAR)
    assert devctx.cuda.current_gpu() == cupy.cuda.Device().id == 0
    only_direct_routes()
    with devctx.device(FAR), streams.side(framework):
        round_trips()
    x = to(VALUES, framework, device=FAR)
    assert_same(to(x, "numpy"), VALUES)
    assert driver.contexts() == [FAR]


@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_known_route_makes_no_context_from_a_new_thread(framework):
    x, found = to(VALUES, framework, device=FAR), []
    to(x, "numpy"), to(VALUES, framework, device=FAR)
    for work in (lambda: to(x, "numpy"), lambda: to(to(VALUES, framework, device=FAR), "numpy")):
        thread = threading.Thread(target=lambda work=work: found.append(work()))
        thread.start(), thread.join()
        assert_same(found.pop(), VALUES)
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_known_route_does_not_spoil_a_capture(framework):
    with devctx.device(FAR):
        for _ in range(2):
            to(x := to(VALUES, framework, device=FAR), "numpy")
        out, graph = streams.empty("torch"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for attempt in (lambda: to(x, "numpy"), lambda: to(VALUES, framework, device=FAR)):
                with pytest.raises(ExchangeError, match="captured"):
                    attempt()
            streams.fill(out, 7)
        graph.replay()
        assert (download(out) == 7).all()


def test_a_parameter_is_detached_on_the_fast_path():
    with devctx.device(FAR):
        weight = torch.nn.Parameter(upload("torch", VALUES))
    to(weight, "cupy", detach=True)
    with pytest.raises(ExchangeError, match="requires gradients"):
        to(weight, "cupy")
    only_direct_routes()
    assert pointer(to({"w": weight}, "cupy", detach=True)["w"]) == pointer(weight)


def test_with_a_device_alone_an_array_becomes_that_devices_xp():
    there = to({"x": VALUES}, device=FAR)["x"]
    assert type(there) is cupy.ndarray and gpu_of(there) == FAR
    for x in (there, to(there, "numba")):
        back = to(x, device="cpu")
        assert type(back) is numpy.ndarray
        assert_same(back, VALUES)
    assert driver.contexts() == [FAR]


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    moved = to(packed, device=FAR)
    assert list(map(gpu_of, moved)) == [FAR, None, FAR, FAR]
    assert devctx.device_of(moved) is devctx.device(FAR)


@pytest.mark.parametrize("target", ["numpy", "torch", "cupy", "numba"])
@pytest.mark.parametrize("source", ["numpy", "torch", "cupy", "numba"])
def test_casts(source, target):
    def place(name):
        return "cpu" if name == "numpy" else FAR

    tokens = numpy.array([1, -5, 2**31 - 1])
    x = to(tokens, source, device=place(source))
    y = to(x, target, device=place(target), dtype="int32")
    assert arrays.framework_of(y) == target and devctx.device_of(y) is devctx.device(place(target))
    assert_same(to(y, "numpy"), tokens.astype("int32"))
    with pytest.raises(ExchangeError, match="does not fit"):
        to(x, target, device=place(target), dtype="int16")
    wide = to(y, target, dtype="float64")
    assert arrays.dtype_of(wide) == "float64" and devctx.device_of(wide) is devctx.device_of(y)
    if not driver.SIMULATED or target == "numpy":  # The others run a kernel.
        assert_same(to(wide, "numpy"), tokens.astype("d"))
    assert set(driver.contexts()) <= {FAR}


def pinned(source):
    if source == "torch":
        return torch.full([streams.SIZE], 7, dtype=torch.uint8, device="cpu").pin_memory()
    x = numpy.frombuffer(cupy.cuda.alloc_pinned_memory(streams.SIZE), "u1", streams.SIZE)
    x[:] = 7
    return x


@pytest.mark.parametrize("target", ["torch", "cupy", "numba"])
@pytest.mark.parametrize("source", ["torch", "numpy"])
def test_the_host_does_not_wait_for_pinned_memory_which_is_kept(source, target):
    with devctx.device(FAR):
        to(VALUES, target, device=FAR)
        x = pinned(source)
        streams.delay("cupy")
        memory = x.untyped_storage() if source == "torch" else x
        alive, waits = weakref.ref(memory), driver.host_waits()
        y = to([x], target, device=FAR, non_blocking=True)[0]
        assert driver.host_waits() == waits and gpu_of(y) == FAR
        del x, memory
        gc.collect()
        pinned(source)[:] = 9  # The pool would hand out the same memory, had it got it back.
        assert alive() is not None and (to(y, "numpy") == 7).all()
        devctx.synchronize()
        assert alive() is None
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("target", ["torch", "cupy"])
def test_non_blocking_waits_for_any_other_memory(target):
    x = VALUES.copy()
    y = to(x, target, device=FAR, non_blocking=True)
    x[:] = 0
    assert_same(to(y, "numpy", non_blocking=True), VALUES)


class Interface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("target", ["torch", "cupy", "numba"])
def test_the_cuda_array_interface_is_shared_also_in_a_container(target):
    with devctx.device(FAR):
        x = upload("cupy", VALUES)
    source = Interface(x.T)
    assert to(source) is source and devctx.device_of([source]) is devctx.device(FAR)
    alive, view = weakref.ref(source), to({"x": source}, target)["x"]
    del source
    assert pointer(view) == pointer(x) and alive() is not None
    assert_same(to(Interface(x[::-1, ::2]), "numpy"), VALUES[::-1, ::2])
    assert to(Interface(x[:0]), "numpy").shape == (0, 6)
    assert pointer(to(Interface(x, data=(pointer(x), True)), target)) != pointer(x)
    for changes, message in [({"mask": x}, "mask"), ({"typestr": ">f4"}, "dtype >f4")]:
        with pytest.raises(ExchangeError, match=message):
            to(Interface(x, **changes), target)
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("target", ["torch", "numpy"])
def test_the_interfaces_stream_is_waited_for(target):
    with devctx.device(FAR):
        with (side := streams.side("cupy")):
            source = Interface(streams.late("cupy", 7))
        assert source.__cuda_array_interface__["stream"] == side.ptr
        with streams.side("torch"):
            y = to(source, target)
            assert ((y if target == "numpy" else streams.finish(y)) == 7).all()


def test_another_module_gets_gpu_memory_in_stream_order():
    module = type(torch)("consumer")
    module.from_dlpack = torch.from_dlpack
    with devctx.device(FAR), streams.side("cupy"), streams.side("torch"):
        y = to(x := streams.late("cupy", 7), module)
        assert pointer(y) == pointer(x) and (streams.finish(y) == 7).all()
    assert to(x, need("array_api_strict"), device="cpu")[0] == 7
    assert driver.contexts() == [FAR]


@pytest.mark.simulator
def test_a_loop_over_batches_needs_the_memory_of_two():
    os.environ["SIMCUDA_MEMORY_MB"] = "64"
    gc.disable()
    source = torch.zeros(16 << 20, dtype=torch.uint8)
    for _ in range(12):
        batch = to({"x": source}, device=FAR)
    assert gpu_of(batch["x"]) == FAR


def test_an_object_that_moves_itself_has_arrived_on_the_host_and_touches_no_other_gpu():
    own = need("tensordict").TensorDict({"a": torch.arange(4.0) + 1}, [4])
    back = to(to(own, device="cuda:1"), device="cpu")
    assert back["a"].tolist() == [1, 2, 3, 4] and driver.contexts() == [1]
