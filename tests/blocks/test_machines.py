"""Which GPUs a process can use, and what it is told on a machine that is set up wrong."""

import importlib
import os
import re
import sys
import tempfile
import warnings

import pytest

import devctx
from devctx._base import listings

from ..support import ROOT, driver, installs, python

pytestmark = pytest.mark.gpu


def refusal(spec):
    """The message of entering ``spec``, after checking that nothing has changed."""
    before = devctx.current_device(), driver.contexts()
    for attempt in (devctx.device(spec).__enter__, lambda: devctx.set_device(spec)):
        with pytest.raises(devctx.DeviceUnavailableError) as caught:
            attempt()
        assert (devctx.current_device(), driver.contexts()) == before
    return str(caught.value)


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


def test_gpus_without_the_bindings():
    """As on ppc64le, which has none."""
    sys.modules["cuda.bindings"] = None
    assert devctx.devices("cuda") == [] and devctx.set_device("auto") is devctx.device("cpu")
    assert "cuda:0 is unavailable" in refusal("cuda:0")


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
    assert not [each for each in devctx.info()["problems"] if "warp" in each]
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
        ({"SLURM_LOCALID": "0", "MPI_LOCALRANKID": "3"}, 3),
        ({"SLURM_LOCALID": "0", "MV2_COMM_WORLD_LOCAL_RANK": "2"}, 2),
        ({"SLURM_LOCALID": "0", "PALS_LOCAL_RANKID": "1"}, 1),
        ({"SLURM_LOCALID": "0", "FLUX_TASK_LOCAL_ID": "3"}, 3),
        ({"SLURM_LOCALID": "2", "CUDA_VISIBLE_DEVICES": "2"}, 0),
        ({"LOCAL_RANK": "3", "SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "3"}, 0),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "2,3"}, 1),
    ],
)
def test_local_is_the_ranks_gpu(env, expected):
    os.environ.update(env)
    with devctx.device("local") as entered:
        assert entered is devctx.device(expected) is devctx.device("local").resolve()


@pytest.mark.parametrize("launcher", [{}, {"SLURM_LOCALID": "0", "TORCHELASTIC_RUN_ID": "job"}])
def test_a_rank_of_torchruns_beyond_the_visible_gpus_is_an_error(launcher):
    os.environ.update(launcher, LOCAL_RANK="3", CUDA_VISIBLE_DEVICES="0")
    assert "cuda:3 is unavailable" in refusal("local")


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("code", "words"), [(802, "fabricmanager"), (803, "kernel module"), (804, "cuda-compat")]
)
def test_a_driver_that_will_not_start_is_explained_and_then_avoided(code, words):
    os.environ["SIMCUDA_INIT_ERROR"] = str(code)
    assert words in python("-m", "devctx").stdout
    with pytest.raises(devctx.DeviceUnavailableError, match=words):
        devctx.device_guard(0, lazy=False).__enter__()
    assert devctx.device("auto").resolve() == "cpu" and words in refusal("cuda:0")


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["auto", "free"])
def test_a_gpu_that_another_process_has_to_itself_is_passed_over(name, tmp_path):
    os.environ["SIMCUDA_BUSY"], tempfile.tempdir = "0", str(tmp_path)
    assert devctx.device(name).resolve() == "cuda:1" and not driver.started()


@pytest.mark.simulator
def test_auto_passes_over_a_gpu_that_has_refused_a_context():
    os.environ["SIMCUDA_FULL"] = "0"
    with pytest.raises(devctx.DeviceUnavailableError, match="too little"):
        devctx.device_guard("auto", lazy=False).__enter__()
    assert devctx.device("auto").resolve() == "cuda:1"


def test_a_child_is_told_of_the_fork_if_torch_alone_had_started_the_driver():
    import torch

    assert torch.cuda.is_available()
    if not (child := os.fork()):
        try:
            with devctx.device(0):
                torch.empty(1)
        except devctx.DeviceUnavailableError as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_gpu_whose_name_is_not_text():
    import pynvml

    pynvml.nvmlDeviceGetName = lambda handle: b"\xf8".decode()
    with devctx.device_guard(0, lazy=False) as entered:
        assert entered.initialized and devctx.info()["devices"][1]["name"] == "NVIDIA GPU"


@pytest.mark.parametrize("cupy", ["is missing", "is too old"])
def test_xp_is_torch_if_only_that_can_use_the_gpu(cupy):
    import torch

    if cupy == "is missing":
        sys.modules["cupy"] = None
    else:
        listings.OLDEST["cupy"] = "99"
    readme = (ROOT / "README.md").read_text()
    (example,) = re.findall(r'```python\n(import[^`]*"auto"[^`]*)```', readme)
    exec(example, names := {"print": slice})  # Showing a tensor needs kernels that really run.
    assert names["device"].xp is torch and driver.gpu_of(names["x"]) == 0
    assert devctx.to(torch.ones(1).numpy(), device=0).is_cuda


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_framework_that_is_too_old_gets_one_message(name):
    listings.OLDEST[name] = "99"
    module = importlib.import_module(name)
    message = f"devctx needs {name} 99 or later, and this is {module.__version__}. Upgrade it."
    calls = [
        devctx.device("auto").__enter__,
        devctx.stream().__enter__,
        lambda: devctx.to(module.zeros(0), "numpy"),
        lambda: devctx.to(b"1", name),
    ]
    for call in calls:
        with pytest.raises(devctx.DevctxError) as caught:
            call()
        assert str(caught.value) == message
    assert devctx.current_device() == "cpu" and not devctx.device(0).supports(name)
    assert message in devctx.info()["problems"]
    with devctx.device_guard(0, frameworks=["numpy"]):
        pass


def allocator(setting):
    return pytest.mark.isolated(env=lambda: {"PYTORCH_CUDA_ALLOC_CONF": setting})


SETTINGS = "backend:cudaMallocAsync", "expandable_segments:True"


@pytest.mark.parametrize("setting", [pytest.param(x, marks=allocator(x)) for x in SETTINGS])
@pytest.mark.usefixtures("forgetful")
def test_torchs_other_allocators(setting):
    import cupy
    import torch

    warnings.simplefilter("error")
    with devctx.device(0):
        assert not driver.started()
    with devctx.device(driver.FAR):
        t = torch.tensor([1.0, 2.0])
        assert (torch.cuda.get_allocator_backend() in setting) == ("backend" in setting)
        for _ in range(2):  # The second time is by the shortcut.
            assert devctx.to(t, "cupy").data.ptr == t.data_ptr()
            assert devctx.to(devctx.to(cupy.asarray([3]), "torch"), "cupy").tolist() == [3]
        with devctx.stream(), devctx.shared_memory_pool():
            cupy.copyto(c := cupy.empty(2, "f"), devctx.to(t, "cupy"))
        assert c.tolist() == [1, 2] and driver.gpu_of(t) == driver.gpu_of(c) == driver.FAR
    devctx.empty_cache()
    assert driver.contexts() == [driver.FAR]
    assert driver.gpu_of(torch.empty(1, device="cuda")) == 0
