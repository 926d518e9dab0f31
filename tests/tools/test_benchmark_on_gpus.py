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


@pytest.mark.gpu(2)
def test_a_decorated_function_shows_its_gpu_and_its_memory():
    functions = {
        "torch": devctx.device(1)(lambda: torch.empty(2 * MIB, dtype=torch.uint8).shape),
        "cupy": devctx.device(1)(lambda: cupy.empty(MIB, "u1").shape),
        "host": lambda: torch.empty(1),
    }
    found = [(x.device, x.peak_memory) for x in benchmark(functions, repeat=1).values()]
    assert found == [("cuda:1", 2 * MIB), ("cuda:1", MIB), ("cpu", None)]
    assert driver.contexts() == [1]


def test_the_cpu_beside_a_gpu():
    found = benchmark(
        lambda: torch.empty(2 * MIB, dtype=torch.uint8), device=["cpu", FAR], repeat=2
    )
    assert [(x.device, x.peak_memory) for x in found.values()] == [
        ("cpu", None),
        (f"cuda:{FAR}", 2 * MIB),
    ]
    assert driver.contexts() == [FAR]


@pytest.mark.isolated(env=installs.jax_on_gpus)
def test_jaxs_memory_is_known_only_when_it_sets_a_new_peak():
    put, values = need("tests.support.gpu_jax").put, need("numpy").zeros(MIB, "u1")
    put(values[:1], FAR)
    first, again = (benchmark(lambda: put(values, FAR).shape, warmup=n, repeat=1) for n in (0, 1))
    assert (first.device, again.device) == (f"cuda:{FAR}",) * 2
    assert MIB <= first.peak_memory <= 2 * MIB and again.peak_memory is None


def test_memory_of_a_framework_without_a_meter_is_unknown():
    numba = need("numba.cuda")
    assert benchmark(lambda: numba.device_array(MIB), device=FAR, repeat=1).peak_memory is None


def test_memory_that_comes_from_no_pool_is_unknown_and_not_zero():
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        timing = benchmark(lambda: cupy.empty(MIB, "u1"), device=FAR, repeat=1)
    assert (timing.device, timing.peak_memory) == (f"cuda:{FAR}", None)
