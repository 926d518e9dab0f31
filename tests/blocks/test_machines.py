"""What shows only before the frameworks are imported, or on a machine that is set up wrong."""

import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx

from ..support import ROOT, driver, installs, python

pytestmark = pytest.mark.gpu
FRAMEWORKS = {"torch", "cupy", "numpy", "jax", "paddle"}


def refusal(spec):
    """The message of entering ``spec``, after checking that nothing has changed."""
    before = devctx.current_device(), driver.contexts()
    for attempt in (devctx.device(spec).__enter__, lambda: devctx.set_device(spec)):
        with pytest.raises(devctx.DeviceUnavailableError) as caught:
            attempt()
        assert (devctx.current_device(), driver.contexts()) == before
    return str(caught.value)


def test_nothing_is_imported_or_started():
    with devctx.device("auto") as best:
        assert best is devctx.device("cuda:0")
    with devctx.device(driver.FAR):
        devctx.devices(), devctx.info(), devctx.synchronize(), devctx.empty_cache()
    assert not FRAMEWORKS & set(sys.modules)
    assert not driver.started()


@pytest.mark.parametrize("order", [("torch", "cupy"), ("cupy", "torch")])
@pytest.mark.usefixtures("forgetful")
def test_frameworks_first_imported_inside_a_block(order):
    with devctx.device("cpu"), devctx.device(driver.FAR):
        for name in order:
            assert driver.gpu_of(__import__(name).zeros(3)) == driver.FAR
    assert driver.contexts() == [driver.FAR]
    assert sys.modules["torch"].zeros(3).device.type == "cpu"
    assert driver.gpu_of(sys.modules["cupy"].zeros(3)) == 0


@pytest.mark.gpu(3)
@pytest.mark.usefixtures("forgetful")
def test_a_late_import_for_an_outer_block_does_not_overrule_the_inner():
    with devctx.device_guard(1, frameworks=["torch"]):
        with devctx.device(2):
            import torch

            assert driver.gpu_of(torch.zeros(1)) == 2
        assert driver.gpu_of(torch.zeros(1)) == 1
    assert driver.contexts() == [1, 2]


@pytest.mark.gpu(2)
@pytest.mark.simulator
def test_set_device_keeps_few_frames_and_the_last_of_each_kind():
    import jax
    import torch

    from devctx._blocks.stack import local

    with pytest.warns(devctx.DevctxWarning, match="CPU-only"):
        for _ in range(200):
            devctx.set_device("cpu"), devctx.set_device(1), devctx.set_device("cpu:1")
    assert len(local.stack.frames) == 2
    assert (driver.gpu_of(torch.zeros(1, device="cuda")), torch.zeros(1).is_cpu) == (1, True)
    assert devctx.device_of(jax.numpy.ones(1)) == "cpu:1"


@pytest.mark.gpu(2)
def test_a_gpu_by_its_uuid():
    import pynvml

    pynvml.nvmlInit()
    first, second = (pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(i)) for i in (0, 1))
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=f"{second},{first}")
    assert [devctx.device(x) for x in (first, second, second[4:])] == ["cuda:1", "cuda:0", "cuda:0"]
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with pytest.raises(devctx.InvalidDeviceError, match="CUDA_VISIBLE_DEVICES"):
        devctx.device(second)
    assert not driver.started()
    del os.environ["CUDA_VISIBLE_DEVICES"]
    assert driver.count() and devctx.device(second) == "cuda:1"


@pytest.mark.simulator
def test_what_a_gpu_supports():
    names = ("numpy", "torch", "cupy", "jax", "paddle", "numba")
    assert list(filter(devctx.device(0).supports, names)) == ["torch", "cupy", "numba"]
    assert not FRAMEWORKS & set(sys.modules) and not driver.started()


@pytest.mark.gpu(4)
def test_threads_that_all_import_inside_their_blocks():
    inside = threading.Barrier(3)

    def work(gpu):
        with devctx.device(gpu):
            inside.wait()
            import cupy
            import torch

            return driver.gpu_of(torch.zeros(3)), driver.gpu_of(cupy.zeros(3))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, (1, 2, 3))) == [(1, 1), (2, 2), (3, 3)]
    assert driver.contexts() == [1, 2, 3]
    assert type(sys.modules["torch"]) is type(sys)


@pytest.mark.usefixtures("forgetful")
def test_a_gpu_that_is_not_there():
    import torch

    with devctx.device(driver.FAR):
        message = refusal("cuda:77")
        assert "cuda:77" in message and "this machine has" in message and "cpu, cuda:0" in message
        assert not driver.started()
        assert driver.gpu_of(torch.zeros(1)) == driver.FAR


@pytest.mark.simulator
@pytest.mark.usefixtures("forgetful")
def test_a_driver_with_no_gpu():
    os.environ["SIMCUDA_DEVICES"] = "0"
    assert "the NVIDIA driver found no GPU. Available: cpu." in refusal("cuda:0")
    assert devctx.set_device("auto") is devctx.device("cpu")


def test_gpus_that_are_hidden():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert "CUDA_VISIBLE_DEVICES='' shows 0 of" in refusal("cuda")
    assert any("CUDA_VISIBLE_DEVICES" in problem for problem in devctx.info()["problems"])


@pytest.mark.isolated(env=installs.cpu_only_torch)
@pytest.mark.usefixtures("forgetful")
def test_a_cpu_only_torch_alone_is_an_error():
    import torch

    assert "torch 2.13.0+cpu is a CPU-only build" in refusal("cuda:0")
    assert torch.zeros(1).device.type == "cpu"
    assert devctx.set_device("auto") is devctx.device("cpu")
    assert "torch 2.13.0+cpu is a CPU-only build." in devctx.info()["problems"]


@pytest.mark.isolated(env=installs.cpu_only_torch)
def test_a_cpu_only_torch_beside_cupy_warns_once():
    import cupy
    import torch

    with pytest.warns(devctx.DevctxWarning, match="torch .* CPU-only") as caught:
        for _ in range(3):
            with devctx.device(driver.FAR):
                assert driver.gpu_of(cupy.zeros(1)) == driver.FAR
                assert torch.zeros(1).device.type == "cpu"
    assert len(caught) == 1


@pytest.mark.simulator
def test_a_cpu_only_jax_warns_and_is_not_started():
    import jax

    with pytest.warns(devctx.DevctxWarning, match="jax .* CPU-only"), devctx.device("cuda:1"):
        assert not jax._src.xla_bridge.backends_are_initialized()
    with pytest.raises(devctx.DeviceUnavailableError, match="CPU-only"):
        devctx.device_guard("cuda:1", frameworks=["jax"]).__enter__()
    assert not driver.started()


@pytest.mark.simulator
def test_cupy_for_a_newer_cuda_than_the_drivers():
    os.environ["SIMCUDA_DRIVER_VERSION"] = "12080"
    reason = "cupy is built for CUDA 13, and the driver runs CUDA 12 at most"
    assert f"{reason}." in devctx.info()["problems"]
    assert devctx.set_device("auto") is devctx.device("cpu")
    import cupy  # noqa: F401

    assert reason in refusal("cuda:0")


def test_a_child_forked_too_late_is_told_why():
    import cupy

    with devctx.device(driver.FAR):
        cupy.zeros(1)
        child = os.fork()
    if not child:
        try:
            devctx.device(driver.FAR).__enter__()
        except devctx.DeviceUnavailableError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu(4)
@pytest.mark.parametrize(
    ("setting", "count"),
    [
        ("2,0", 2),
        ("3", 1),
        ("0,2,-1,1", 2),
        ("1,99,2", 1),
        ("1,1", 0),
        ("", 0),
        ("-1", 0),
        ("UUID", 2),
    ],
)
def test_devices_reads_the_visible_ones_afresh(setting, count):
    import pynvml

    assert len(devctx.devices()) > 4
    if setting == "UUID":
        pynvml.nvmlInit()
        uuids = [pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(i)) for i in (3, 1)]
        setting = f"{uuids[0]},{uuids[1][:12]}"
    os.environ["CUDA_VISIBLE_DEVICES"] = setting
    assert list(map(str, devctx.devices())) == ["cpu", *(f"cuda:{i}" for i in range(count))]
    assert not driver.started()
    assert driver.count() == count


@pytest.mark.simulator
def test_partitioned_gpus_are_counted_by_the_driver():
    os.environ["SIMCUDA_MIG"] = "1"
    assert len(devctx.devices()) == 5
    assert driver.started() and not driver.contexts()


@pytest.mark.gpu(4)
@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, 3),
        ({"SLURM_LOCALID": "2"}, 2),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1"}, 1),
        ({"SLURM_LOCALID": "2", "CUDA_VISIBLE_DEVICES": "2"}, 0),
    ],
)
def test_local_is_the_ranks_gpu(env, expected):
    os.environ.update(env)
    with devctx.device("local") as entered:
        assert entered is devctx.device(expected)


@pytest.mark.gpu(4)
def test_each_torchrun_rank_has_a_context_on_its_own_gpu_only(tmp_path):
    script = tmp_path / "checked.py"
    script.write_text(
        "import os, pathlib, runpy, sys\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from tests.support import driver\n"
        "runpy.run_path('examples/distributed.py', run_name='__main__')\n"
        "pathlib.Path(__file__).with_name(os.environ['RANK']).write_text(str(driver.contexts()))\n"
    )
    launch = (
        "-m torch.distributed.run --nproc-per-node 4 --rdzv-backend c10d --local-addr 127.0.0.1"
    )
    loopback = {"GLOO_SOCKET_IFNAME": "lo"}
    done = python(*launch.split(), "--rdzv-endpoint", "127.0.0.1:0", script, env=loopback)
    for rank in range(4):
        assert (tmp_path / str(rank)).read_text() == f"[{rank}]"
        assert f"rank {rank}: cuda:{rank}, contexts ['cuda:{rank}'], sum of ranks 6" in done.stdout


def test_the_report_creates_no_context_and_flags_disagreement():
    import cupy
    import torch

    with devctx.device(driver.FAR):
        report = devctx.info()
        assert not driver.started()
        current = {row["name"]: row["device"] for row in report["frameworks"]}
        assert current["torch"] == current["cupy"] == f"cuda:{driver.FAR}"
        assert not any("disagree" in problem for problem in report["problems"])
        kept = cupy.zeros(1 << 20)
    rows = {row["device"]: row for row in devctx.info()["devices"]}
    assert [name for name in rows if rows[name]["context"]] == [f"cuda:{driver.FAR}"]
    assert rows[f"cuda:{driver.FAR}"]["memory_used"] >= kept.nbytes
    with devctx.device(driver.FAR), torch.device("meta"):
        assert any("torch disagrees" in problem for problem in devctx.info()["problems"])
    assert driver.contexts() == [driver.FAR]


@pytest.mark.gpu(2)
def test_the_report_flags_what_a_native_guard_leaves_behind():
    import cupy  # noqa: F401
    import torch

    with torch.cuda.device(1):
        torch.zeros(1, device="cuda")
    assert any("cupy says 1, torch says 0" in problem for problem in devctx.info()["problems"])
    assert driver.contexts() == [1]


def test_the_command_line():
    report = json.loads(python("-m", "devctx", "--json").stdout)
    assert {"device": "cuda:0", "context": False}.items() <= report["devices"][1].items()
    done = python("-m", "devctx", "run", f"cuda:{driver.FAR}", "examples/mixed.py", "gpu")
    assert f"contexts: cuda:{driver.FAR}\n" in done.stdout
    assert "cupy" in done.stdout and "shared: True" in done.stdout


def test_the_interpreter_exits_quietly_with_everything_still_open():
    program = f"""if True:
        import cupy, torch, devctx
        with devctx.device({driver.FAR}), devctx.shared_memory_pool(), cupy.cuda.Stream():
            views = devctx.to(torch.zeros(3), "cupy"), devctx.to(cupy.zeros(3), "torch")
        devctx.set_device(0)
    """
    assert python("-c", program).stderr == ""


def test_the_benchmark_example():
    done = python("examples/benchmark.py", f"cuda:{driver.FAR}", "--size", "64")
    assert all(f"{name} " in done.stdout for name in ("torch", "cupy"))
    assert f"contexts: cuda:{driver.FAR}\n" in done.stdout


@pytest.mark.isolated(env=installs.public_only)
def test_without_private_apis_the_device_is_right_though_not_deferred():
    import cupy
    import torch

    with devctx.device(driver.FAR):
        assert driver.contexts() == [driver.FAR]
        t, c = torch.tensor([1.0, 2.0]), cupy.zeros(3)
        assert driver.gpu_of(t) == driver.gpu_of(c) == driver.FAR
    assert devctx.to(t, "cupy").data.ptr == t.data_ptr()
    assert devctx.to(c, "torch").data_ptr() == c.data.ptr
    assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3, device="cuda")) == 0


def test_the_built_ins_conform():
    from devctx import testing

    assert testing.check_runtime("cuda")


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_the_gpu_frameworks_conform(name):
    from devctx import testing

    assert testing.check_framework(name, lambda: sys.modules[name].zeros(2))


def test_assert_no_new_contexts():
    import cupy

    from devctx.testing import assert_no_new_contexts

    with assert_no_new_contexts(), devctx.device(0):
        pass
    with pytest.raises(AssertionError, match="new contexts on cuda:0"), assert_no_new_contexts():
        cupy.zeros(1)
    with assert_no_new_contexts(driver.FAR), devctx.device(driver.FAR):
        cupy.zeros(1)


@pytest.mark.gpu(2)
def test_the_gpu_benchmarks_run_and_say_what_they_ran_on():
    done = python(
        "-m", "benchmarks", "--json", "--rounds", "1", "--only", "gpu", "--only", "contexts"
    )
    timed, counted = json.loads(done.stdout)["groups"].values()
    assert ("simulated" in timed["on"]) == driver.SIMULATED
    assert sum(row["limit"] is not None for row in timed["rows"]) == 19
    assert [row["contexts"] for row in counted["rows"][:2]] == [[], [1]]
