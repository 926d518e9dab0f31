"""Tasks whose blocks have a framework's own guard, or a claim on a GPU, in them."""

import asyncio
import contextlib
import tempfile

import pytest

import devctx

from ..support import need, streams
from ..support.driver import gpu_of

torch, cupy = need("torch"), need("cupy")
pytestmark = pytest.mark.gpu(4)


async def places():
    await asyncio.sleep(0)
    return gpu_of(torch.empty(1)), gpu_of(cupy.empty(1))


@pytest.mark.parametrize("guard", ["torch", "cupy"])
def test_each_hooked_guard_goes_back_to_its_own_tasks_gpu(guard):
    async def job(block, inner):
        with devctx.device(block):
            with {"torch": torch.cuda.device, "cupy": cupy.cuda.Device}[guard](inner):
                inside = await places()
            return inside, await places()

    async def main():
        return await asyncio.gather(job(1, 2), job(3, 1))

    assert asyncio.run(main()) == [((2, 2), (1, 1)), ((1, 1), (3, 3))]


@pytest.mark.parametrize("innermost", [contextlib.nullcontext, devctx.stream])
def test_a_child_starts_on_the_gpu_that_a_guard_in_the_block_has_chosen(innermost):
    async def main():
        with devctx.device(1):
            with torch.cuda.device(2), innermost():
                inside = await asyncio.gather(places())
            return inside, await asyncio.gather(places())

    assert asyncio.run(main()) == ([(2, 2)], [(1, 1)])


@pytest.mark.simulator
def test_a_claim_ends_with_its_block_and_not_with_the_step(tmp_path):
    tempfile.tempdir = str(tmp_path)

    async def main():
        with devctx.device("free") as gpu:
            await asyncio.sleep(0)
            assert devctx.device("free").resolve() != gpu
        assert devctx.device("free").resolve() == gpu

    asyncio.run(main())


def test_a_child_keeps_the_gpu_that_its_maker_had_when_it_was_made():
    async def main():
        loop, seen = asyncio.get_running_loop(), []
        with devctx.device(1):
            before = asyncio.create_task(places())
            loop.call_soon(lambda: seen.append(devctx.current_device()))
            with torch.cuda.device(2):
                await asyncio.sleep(0)
            after = asyncio.create_task(places())
        return await before, await after, seen

    assert asyncio.run(main()) == ((1, 1), (1, 1), ["cuda:1"])


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_librarys_own_stream_in_a_shared_one_lasts_across_an_await(library):
    async def main():
        with devctx.device(1):
            first = streams.handle(library)
            with devctx.stream() as shared:
                with streams.side(library):
                    own = streams.handle(library)
                    for _ in range(2):
                        await asyncio.sleep(0)
                        assert streams.handle(library) == own != shared.handle
                await asyncio.sleep(0)
                assert streams.handle(library) == shared.handle
            assert streams.handle(library) == first

    asyncio.run(main())


def test_a_decorated_generator_with_its_own_stream_leaves_its_callers_alone():
    @devctx.device(0)
    def batches():
        with streams.side("torch"):
            yield streams.handle("torch")
            yield streams.handle("torch")

    with streams.side("torch"):
        mine = streams.handle("torch")
        (first, between), (second, _) = [(each, streams.handle("torch")) for each in batches()]
        assert first == second != mine == between == streams.handle("torch")


def test_a_child_keeps_its_own_stream_when_its_makers_shared_one_ends():
    async def child(ended):
        with streams.side("torch"):
            own = streams.handle("torch")
            await ended.wait()
            assert streams.handle("torch") == own
        await asyncio.sleep(0)
        return streams.handle("torch"), streams.handle("cupy")

    async def main():
        with devctx.stream():
            task = asyncio.create_task(child(ended := asyncio.Event()))
            await asyncio.sleep(0)
        ended.set()
        return await task

    assert asyncio.run(main()) == (0, 0) and streams.handle("torch") == 0


def test_a_generator_keeps_a_guard_that_it_opens_in_a_later_task():
    async def steps():
        with devctx.device(1):
            yield await places()
            with torch.cuda.device(2):
                yield await places()
                yield await places()
            yield await places()

    async def main():
        generator = steps()
        return [await asyncio.ensure_future(anext(generator, None)) for _ in range(5)]

    assert asyncio.run(main()) == [(1, 1), (2, 2), (2, 2), (1, 1), None]


def test_cupys_own_allocator_in_the_shared_pool_lasts_across_an_await():
    mine, first = cupy.cuda.MemoryPool().malloc, cupy.cuda.get_allocator()

    async def main():
        with devctx.shared_memory_pool():
            shared = cupy.cuda.get_allocator()
            with cupy.cuda.using_allocator(mine):
                await asyncio.create_task(asyncio.sleep(0))
                assert cupy.cuda.get_allocator() is mine
            await asyncio.sleep(0)
            assert cupy.cuda.get_allocator() is shared

    asyncio.run(main())
    assert cupy.cuda.get_allocator() == first
