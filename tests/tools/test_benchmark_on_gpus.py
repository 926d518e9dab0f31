"""`benchmark` on a GPU."""

import pytest

import devctx
from devctx import benchmark

from ..support import driver, installs, need, streams
from ..support.driver import FAR

torch, cupy = need("torch"), need("cupy")
pytestmark = pytest.mark.gpu
MIB = 2**20


def test_it_creates_no_context_of_its_own():
    assert benchmark(list, device=FAR, repeat=2).peak_memory == 0
    assert not driver.started()


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_each_sample_waits_for_the_gpu(framework):
    marks, unfinished = [], []

    def work():
        unfinished.extend(done for done in marks if not done())
        with streams.side(framework):
            streams.delay(framework)
            streams.fill(streams.empty(framework), 1)
            marks.append(streams.mark(framework))

    benchmark(work, device=FAR, warmup=1, repeat=2)
    assert len(marks) == 4 and not unfinished and marks[-1]()
    assert driver.contexts() == [FAR]


@pytest.mark.isolated(env=installs.jax_on_gpus)
def test_each_sample_waits_for_jax():
    support, results = need("tests.support.gpu_jax"), []
    x, f = support.put([1.0], FAR), support.jax.jit(lambda x: x + 1)

    def work():
        assert all(y.is_ready() for y in results)
        results.append(f(x))

    benchmark(work, device=FAR, repeat=2)
    assert results[-1].is_ready()


def test_peak_memory_counts_both_pools_and_not_what_was_there():
    def both():
        return torch.empty(2 * MIB, dtype=torch.uint8), cupy.empty(MIB, "u1")

    with devctx.device(FAR):
        held = both()
        found = benchmark(
            {"both": both, "cupy": lambda: cupy.empty(MIB, "u1"), "none": list}, repeat=1
        )
        with devctx.shared_memory_pool():
            assert benchmark(both, repeat=1).peak_memory == 3 * MIB
    assert [each.peak_memory for each in found.values()] == [3 * MIB, MIB, 0] and held
    assert "3.0 MiB" in str(found) and driver.contexts() == [FAR]
