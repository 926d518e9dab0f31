"""Workers without a GPU."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx
from devctx.workers import initializer

from ..support import need, workers

pytestmark = pytest.mark.isolated(env=lambda: {"CUDA_VISIBLE_DEVICES": ""})


def devices_of(setups):
    found, barrier = [], threading.Barrier(len(setups))

    def work(setup):
        setup()
        found.append(workers.device_after(barrier))

    threads = [threading.Thread(target=work, args=[setup]) for setup in setups]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    return sorted(found)


def test_with_no_gpu_workers_use_the_cpu_and_free_is_an_error():
    with ThreadPoolExecutor(1, initializer=initializer()) as pool:
        assert pool.submit(devctx.current_device).result() == "cpu"
    with pytest.raises(devctx.DeviceUnavailableError, match=r"free is unavailable.*auto"):
        devctx.set_device("free")


def test_copies_share_their_seats_which_are_free_again_when_a_thread_ends():
    setup = initializer(["cpu:1", "meta", "cpu"])
    copies = [pickle.loads(pickle.dumps(setup)) for _ in range(5)]
    assert devices_of(copies) == ["cpu", "cpu:1", "cpu:1", "meta", "meta"]
    open_files = len(os.listdir("/dev/fd"))
    assert devices_of([setup]) == ["cpu:1"] and len(os.listdir("/dev/fd")) == open_files


def test_bad_devices_are_refused_before_any_worker_starts():
    for devices, error in [
        ([], ValueError),
        ("cdua", devctx.InvalidDeviceError),
        (["cpu", 99], devctx.DeviceUnavailableError),
    ]:
        with pytest.raises(error):
            initializer(devices)


def test_dask_workers_in_one_process_and_taking_the_plug_in_away():
    options = {"processes": False, "n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with need("distributed").Client(protocol="tcp://", **options) as client:

        def on_each():
            names = client.scheduler_info()["workers"]
            tasks = [client.submit(devctx.current_device, workers=[x], pure=False) for x in names]
            return sorted(client.gather(tasks))

        for devices, expected in [(None, ["cpu"] * 2), (["cpu:1", "meta"], ["cpu:1", "meta"])]:
            client.register_plugin(devctx.workers.DaskPlugin(devices))
            assert on_each() == expected
        client.unregister_worker_plugin("devctx")
        assert on_each() == ["cpu"] * 2


def test_it_is_a_data_loaders_worker_init_fn_too():
    loader = need("torch").utils.data.DataLoader(
        range(2),
        num_workers=2,
        worker_init_fn=initializer(["meta"]),
        collate_fn=workers.device_of_the_worker,
    )
    assert list(loader) == ["meta", "meta"]
