"""One GPU for each worker, and the device ``free``."""

import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import devctx
from devctx.workers import initializer

from ..support import driver, need, workers

cupy, distributed = need("cupy"), need("distributed")
pytestmark = pytest.mark.gpu(4)
FOUR = [f"cuda:{gpu}" for gpu in range(4)]
EACH_ON_ITS_OWN = [(name, gpu, [gpu]) for gpu, name in enumerate(FOUR)]


def test_threads():
    with ThreadPoolExecutor(4, initializer=initializer(FOUR)) as pool:
        assert not driver.started()
        found = sorted(pool.map(workers.allocate, [threading.Barrier(4)] * 4))
    assert [each[:2] for each in found] == [each[:2] for each in EACH_ON_ITS_OWN]
    assert devctx.current_device() == "cpu"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_pool(method):
    context = multiprocessing.get_context(method)
    with context.Manager() as manager, ProcessPoolExecutor(4, context, initializer(FOUR)) as pool:
        assert sorted(pool.map(workers.allocate, [manager.Barrier(4)] * 4)) == EACH_ON_ITS_OWN
    assert not driver.started()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_replaces_another_takes_its_gpu(method):
    context = multiprocessing.get_context(method)
    with context.Manager() as manager, context.Pool(4, initializer(FOUR)) as pool:
        barriers = [manager.Barrier(4)] * 4
        assert sorted(pool.map(workers.allocate, barriers, 1)) == EACH_ON_ITS_OWN
        for _ in range(2):
            pool.apply_async(os._exit, [1])
            assert sorted(pool.map(workers.allocate, barriers, 1)) == EACH_ON_ITS_OWN


@pytest.mark.simulator
def test_more_workers_than_gpus_share_evenly():
    with ThreadPoolExecutor(8, initializer=initializer()) as pool:
        assert sorted(pool.map(workers.device_after, [threading.Barrier(8)] * 8)) == sorted(
            FOUR * 2
        )


def test_a_fork_after_the_driver_started_is_an_error_and_not_the_cpu():
    setup = initializer()
    cupy.empty(1)
    if not (child := os.fork()):
        try:
            setup()
        except devctx.DeviceUnavailableError as error:
            os._exit("spawn" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_dask_also_after_a_restart():
    options = {"threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=4, **options) as cluster,
        cluster.get_client() as client,
    ):

        def on_each():
            names = client.scheduler_info(n_workers=-1)["workers"]
            tasks = [client.submit(workers.allocate, workers=[x], pure=False) for x in names]
            return dict(zip(names, client.gather(tasks), strict=True))

        client.register_plugin(devctx.workers.DaskPlugin(FOUR))
        before = on_each()
        assert sorted(before.values()) == EACH_ON_ITS_OWN
        client.restart_workers([name for name in before if before[name][1] in (1, 2)])
        client.wait_for_workers(4)
        after = on_each()
        assert sorted(after.values()) == EACH_ON_ITS_OWN and len(after.keys() - before) == 2
    assert not driver.started()


@pytest.mark.simulator
def test_free_is_the_gpu_with_the_most_free_memory(tmp_path):
    tempfile.tempdir = str(tmp_path)  # Other tests' claims are elsewhere.
    free = devctx.device("free")
    with free as first:
        assert (first, free.index, driver.started()) == ("cuda:0", None, False)
    held = []
    for expected in (0, 1, 2, 3, 0):
        with free as entered:
            held.append(cupy.empty(2**20 * (1 + len(held)), "u1"))
        assert entered.index == driver.gpu_of(held[-1]) == expected


@pytest.mark.parametrize("jobs", ["threads", "processes"])
def test_jobs_that_enter_free_together_get_different_gpus_while_there_are_enough(jobs, tmp_path):
    tempfile.tempdir, context = str(tmp_path), multiprocessing.get_context("fork")
    with context.Manager() as manager:
        pool = ThreadPoolExecutor(8) if jobs == "threads" else ProcessPoolExecutor(8, context)
        with pool:
            for count in (4, 8, 4):
                found = pool.map(workers.in_free, [manager.Barrier(count)] * count)
                assert sorted(found) == sorted(FOUR * (count // 4))


@pytest.mark.simulator
def test_a_claim_lasts_as_long_as_its_block(tmp_path):
    tempfile.tempdir, free = str(tmp_path), devctx.device("free")

    @free
    def generator():
        yield devctx.current_device()

    with free as first:
        import torch  # noqa: F401  # The block's plan is made again.

        steps = generator()
        assert (first, next(steps), free.resolve()) == ("cuda:0", "cuda:1", "cuda:2")
    assert free.resolve() == "cuda:0"
    with free:
        steps.close()
        assert free.resolve() == "cuda:1"


def test_hosts_that_share_a_temporary_folder_each_have_their_seats():
    import socket

    from devctx.workers.seats import Seats

    row = Seats()
    first = row.take()
    socket.gethostname = lambda: "another"
    assert (first.number, row.take().number) == (0, 0)
    os.remove(os.path.join(row.folder(), "0")), os.rmdir(row.folder())
