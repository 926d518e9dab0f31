"""Threads, tasks and deep nesting on several GPUs."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx

from ..support import driver, need

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu(4), pytest.mark.usefixtures("forgetful")]

FIRST = [
    lambda: driver.gpu_of(torch.zeros(3)),
    lambda: driver.gpu_of(cupy.zeros(3)),
    lambda: driver.gpu_of(torch.zeros(3, device="cpu").cuda()),
    lambda: driver.gpu_of(cupy.add(1, 2)),
    lambda: torch.cuda.Stream().device.index,
    lambda: torch.cuda.current_stream().device.index,
    lambda: cupy.cuda.Stream().device_id,
]


def allocations():
    return {driver.gpu_of(torch.zeros(3)), driver.gpu_of(cupy.zeros(3))}


@pytest.mark.parametrize("gpus_used", [(0, 1, 2, 3), (1, 2, 3)])
@pytest.mark.parametrize("round_", range(5))
def test_sixteen_cold_threads_each_keep_to_their_gpu(gpus_used, round_):
    start = threading.Barrier(16)

    def work(number):
        gpu = gpus_used[number % len(gpus_used)]
        start.wait()
        with devctx.device(gpu):
            if round_ % 2:
                start.wait()  # every switch is pending before any is carried out
            seen = {FIRST[(number + round_) % len(FIRST)]()}
            for _ in range(20):
                seen |= allocations()
        return seen == {gpu}

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16)))
    assert driver.contexts() == list(gpus_used)


def test_the_current_device_can_be_carried_into_a_thread():
    with devctx.device("cuda:3"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(devctx.current_device()(allocations)).result() == {3}
        assert pool.submit(devctx.current_device).result() is devctx.device("cpu")
    assert driver.contexts() == [3]


def test_a_new_thread_can_use_an_array_without_touching_gpu_0():
    with devctx.device("cuda:3"):
        c = cupy.asarray([1.0, 2.0])

    def work():
        t = devctx.to(c, "torch")
        return devctx.to(devctx.to(t, "cupy"), "numpy").tolist(), devctx.to(c, "torch").data_ptr()

    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(work).result() == ([1, 2], c.data.ptr)
    assert driver.contexts() == [3]


def test_interleaved_tasks_keep_to_their_gpus():
    async def work(gpu):
        for _ in range(3):
            await asyncio.sleep(0)
            assert allocations() == {gpu}

    async def main():
        await asyncio.gather(*(devctx.device(1 + n % 3)(work)(1 + n % 3) for n in range(100)))

    asyncio.run(main())
    assert driver.contexts() == [1, 2, 3]


def test_a_thousand_nested_blocks():
    with contextlib.ExitStack() as stack:
        for depth in range(1000):
            stack.enter_context(devctx.device_guard(depth % 4, lazy=True))
        assert allocations() == {3}
        assert torch._C._len_torch_function_stack() == 1
    assert driver.contexts() == [3]
    assert torch._C._len_torch_function_stack() == 0
