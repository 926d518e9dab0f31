"""`stream`, `shared_memory_pool`, `synchronize` and `empty_cache`."""

import os
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx

from ..support import driver, need, streams
from ..support.driver import FAR, gpu_of

torch, cupy = need("torch"), need("cupy")
pytestmark = pytest.mark.gpu
FRAMEWORKS = ("torch", "cupy")


def handles():
    return tuple(map(streams.handle, FRAMEWORKS))


def protocol_stream():
    own = cupy.cuda.Stream(non_blocking=True)
    return types.SimpleNamespace(__cuda_stream__=lambda: (0, own.ptr))


SOURCES = {
    "new": lambda: None,
    "torch": torch.cuda.Stream,
    "torch.Stream": lambda: torch.Stream("cuda"),
    "cupy": lambda: cupy.cuda.Stream(non_blocking=True),
    "protocol": protocol_stream,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_one_stream_that_is_ordered_on_entry_and_exit(kind):
    with devctx.device(FAR), streams.side("torch"), streams.side("cupy"):
        before, source = handles(), SOURCES[kind]()
        inputs = [streams.late(name, 7) for name in FRAMEWORKS]
        middle, outputs = (list(map(streams.empty, FRAMEWORKS)) for _ in range(2))
        waits = driver.host_waits()
        with devctx.stream(source) as shared:
            assert handles() == (shared.handle, shared.handle)
            assert shared.handle not in before and shared.device is devctx.device(FAR)
            if hasattr(source, "__cuda_stream__"):
                assert shared.__cuda_stream__() == source.__cuda_stream__()
            streams.delay("torch")
            for out, x in zip(middle, reversed(inputs), strict=True):
                streams.copy(out, x)
        assert handles() == before
        assert driver.host_waits() == waits
        for out, x in zip(outputs, middle, strict=True):
            streams.copy(out, x)
            assert (streams.finish(out) == 7).all()
    assert driver.contexts() == [FAR]


def test_streams_nest_and_survive_an_error():
    with devctx.device(FAR), devctx.stream() as outer:
        with pytest.raises(KeyError), devctx.stream(cupy.cuda.Stream.null):
            assert handles() == (0, 0)
            with devctx.stream(outer):
                assert handles() == (outer.handle, outer.handle)
                raise KeyError
        assert handles() == (outer.handle, outer.handle)


@pytest.mark.parametrize("kind", ["torch", "cupy", "protocol"])
@pytest.mark.which_gpu
def test_a_streams_own_gpu_is_current_in_its_block(kind):
    with devctx.device(FAR):
        source = SOURCES[kind]()
    with devctx.stream(source):
        assert gpu_of(cupy.zeros(2)) == gpu_of(torch.zeros(2, device="cuda")) == FAR
    assert (torch.cuda.current_device(), cupy.cuda.Device().id) == (0, 0)
    assert driver.contexts() == [FAR]


@pytest.mark.gpu(3)
def test_a_stream_block_keeps_the_current_device_true():
    with devctx.device("cuda:1"):
        source = torch.cuda.Stream()
    with devctx.device("cuda:2"):
        with devctx.stream(source):
            assert devctx.current_device().index == gpu_of(torch.zeros(1)) == 1
            devctx.set_device("cuda:0")
        assert devctx.current_device().index == gpu_of(cupy.zeros(1)) == 2
    assert driver.contexts() == [0, 1, 2]


@pytest.mark.parametrize("source", [7, "cuda:0", types.SimpleNamespace(__cuda_stream__=(1, 0))])
def test_what_is_not_a_stream(source):
    with pytest.raises(TypeError, match="stream"), devctx.stream(source):
        pass
    assert driver.contexts() == []


def most_of_the_gpu():
    """700 MB of a simulated gigabyte, or as large a share of a real GPU."""
    os.environ["SIMCUDA_MEMORY_MB"] = "1000"
    return int(0.7 * cupy.cuda.runtime.memGetInfo()[0])


def take(framework, size):
    return torch.empty(size, dtype=torch.uint8) if framework == "torch" else cupy.empty(size, "u1")


@pytest.mark.fills_gpu
def test_torch_and_cupy_take_most_of_the_gpu_in_turn():
    with devctx.device(FAR):
        size = most_of_the_gpu()
        take("torch", size)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            take("cupy", size)
        with devctx.shared_memory_pool():
            for name in FRAMEWORKS * 2:
                assert gpu_of(take(name, size)) == FAR
            held = take("torch", size)
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                take("cupy", size)
            with pytest.raises(torch.OutOfMemoryError):
                take("torch", size)
            del held
        for name in ("cupy", "torch"):
            devctx.empty_cache()
            assert gpu_of(take(name, size)) == FAR
    assert driver.contexts() == [FAR]


@pytest.mark.fills_gpu
def test_what_cupy_had_cached_is_not_lost_to_the_shared_pool():
    with devctx.device(FAR):
        size = most_of_the_gpu()
        take("cupy", size)
        with devctx.shared_memory_pool():
            assert gpu_of(take("torch", size)) == FAR


def test_arrays_outlive_the_pool_and_the_allocator_comes_back():
    earlier = cupy.cuda.get_allocator()
    with devctx.device(FAR), devctx.shared_memory_pool(), devctx.shared_memory_pool():
        assert not driver.started()
        x = cupy.asarray([1.0, 2.0])
        with pytest.raises(devctx.DevctxError, match="outside"):
            devctx.shared_memory_pool().enable()
    assert cupy.cuda.get_allocator() == earlier
    assert torch.cuda.memory_allocated(FAR) > 0
    assert x.get().tolist() == [1, 2]
    del x
    assert torch.cuda.memory_allocated(FAR) == 0
    assert driver.contexts() == [FAR]


def test_the_pool_allocates_for_cupys_stream():
    with devctx.device(FAR), devctx.shared_memory_pool():
        with streams.side("cupy"):
            freed = streams.empty("cupy").data.ptr
            assert streams.empty("torch").data_ptr() != freed
            assert streams.empty("cupy").data.ptr == freed
        freed = streams.empty("cupy").data.ptr
        assert streams.empty("torch").data_ptr() == freed


def test_the_pool_can_be_turned_on_for_good():
    earlier = cupy.cuda.get_allocator()
    for _ in range(2):
        devctx.shared_memory_pool().enable()
    with ThreadPoolExecutor(1) as pool:
        x = pool.submit(devctx.device(FAR)(cupy.zeros), 100).result()
    assert torch.cuda.memory_allocated(FAR) >= x.nbytes
    devctx.shared_memory_pool().disable()
    assert cupy.cuda.get_allocator() == earlier


@pytest.mark.parametrize("argument", [None, "far"])
def test_synchronize_waits_for_every_stream_and_creates_no_context(argument):
    devctx.synchronize(), devctx.synchronize(0), devctx.empty_cache()
    assert not driver.started()
    with devctx.device(FAR), streams.side("torch"), streams.side("cupy"):
        kept = [streams.late(name, 7) for name in FRAMEWORKS]
        marks = list(map(streams.mark, FRAMEWORKS))
    assert not any(done() for done in marks)
    devctx.synchronize(argument and FAR)
    assert all(done() for done in marks)
    del kept
    devctx.synchronize(0), devctx.empty_cache()
    assert torch.cuda.memory_reserved(FAR) == 0
    assert driver.contexts() == [FAR]


def test_a_stream_does_not_go_to_another_thread_while_its_memory_is_in_use():
    def handle_of_a_block():
        with devctx.stream() as shared:
            return shared.handle

    with ThreadPoolExecutor(1) as pool:
        assert handle_of_a_block() == handle_of_a_block() != pool.submit(handle_of_a_block).result()
    later = set()
    for _ in range(3):  # That of a thread which has ended is free again.
        with ThreadPoolExecutor(1) as pool:
            later.add(pool.submit(handle_of_a_block).result())
    assert len(later) == 1


def test_the_pool_keeps_the_default_streams_of_two_threads_apart():
    def overwrite():
        with cupy.cuda.Stream.ptds:
            streams.overwrite_pool("cupy")

    devctx.shared_memory_pool().enable()
    with cupy.cuda.Stream.ptds, ThreadPoolExecutor(1) as pool:
        out, x = streams.empty("cupy"), streams.late("cupy", 7)
        cupy.cuda.Stream.ptds.synchronize()
        streams.delay("cupy")
        streams.copy(out, x)
        del x
        pool.submit(overwrite).result()
        assert (streams.finish(out) == 7).all()


def test_torch_and_cupy_can_wait_for_a_shared_stream():
    with devctx.stream() as shared:
        x = streams.late("cupy", 7)
        assert (x.get(stream=shared) == 7).all()
        y = streams.late("torch", 8)
        with streams.side("torch"):
            torch.cuda.current_stream().wait_stream(shared)
            assert (streams.finish(y) == 8).all()
