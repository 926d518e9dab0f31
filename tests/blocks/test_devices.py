"""Naming devices."""

import argparse
import copy
import io
import json
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import devctx
from devctx import DeviceUnavailableError, InvalidDeviceError, device
from devctx._base import listings

from ..support import ROOT, need, paddle_or_none, python

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()


@pytest.mark.parametrize(
    ("text", "kind", "index", "spellings"),
    [
        ("cpu", "cpu", 0, ["cpu:0", "/CPU:0", " CPU\n", torch.device("cpu")]),
        ("cpu:3", "cpu", 3, ["Cpu:3"]),
        (
            "cuda:1",
            "cuda",
            1,
            [
                "1",
                "/GPU:1",
                "/device:GPU:1",
                "rocm:1",
                "HIP:1",
                torch.device("hip:1"),
                "GPU:1",
                "dcu:1",
                "cuda:01",
                1,
                numpy.int64(1),
                torch.device("cuda:1"),
            ],
        ),
        ("cuda", "cuda", None, ["gpu", torch.device("cuda")]),
        ("mps", "mps", 0, ["metal", "mps:0", torch.device("mps")]),
        ("xpu:0", "xpu", 0, ["xpu", torch.device("xpu", 0)]),
        ("meta", "meta", 0, [torch.device("meta")]),
        ("auto", "auto", None, ["AUTO"]),
        ("local", "local", None, [" local"]),
    ],
)
def test_every_spelling_gives_one_object(text, kind, index, spellings):
    named = device(text)
    assert (str(named), named.kind, named.index) == (text, kind, index)
    assert all(device(each) is named for each in [*spellings, named])
    assert pickle.loads(pickle.dumps(named)) is copy.deepcopy(named) is eval(repr(named)) is named


def test_a_device_is_its_own_name():
    gpu, meta = device("gpu:1"), device("meta")
    assert gpu == "cuda:1" == f"{gpu}" and {"cuda:1": 1}[gpu] and type(str(gpu)) is str
    assert json.dumps({gpu: gpu}) == '{"cuda:1": "cuda:1"}'
    assert torch.device(gpu) == torch.device("cuda", 1)
    assert torch.ones(3, device=meta).is_meta and torch.nn.Linear(1, 1).to(meta).weight.is_meta
    torch.save(torch.ones(1), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), map_location=meta).is_meta
    compiled = torch.compile(lambda: torch.ones(1, device=meta), backend="eager", fullgraph=True)
    assert torch.__version__ < "2.14" or compiled().is_meta  # 2.8 cannot trace a subclass of str.
    parser = argparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--device", type=device, default="cpu")
    assert parser.parse_args([]).device is device("cpu")
    assert parser.parse_args(["--device", "1"]).device is gpu
    with pytest.raises(argparse.ArgumentError):
        parser.parse_args(["--device", "cdua"])


def test_devices_of_one_kind():
    assert devctx.devices("CPU") == ["cpu"] and devctx.devices("meta") == ["meta"]
    assert devctx.devices("gpu") == [each for each in devctx.devices() if each.kind == "cuda"]
    for bad in ("cdua", "cuda:0", "auto", 0):
        with pytest.raises(InvalidDeviceError, match="not a kind of device"):
            devctx.devices(bad)


def test_the_device_may_be_a_keyword():
    assert devctx.device_guard(device="meta") is device("meta")
    assert devctx.device_guard(device=0, lazy=False) is devctx.device_guard(0, lazy=False)
    with pytest.raises(TypeError, match="not both"):
        devctx.device_guard("cpu", device="cpu")


def test_objects_of_a_running_framework():
    assert device(jax.devices("cpu")[1]) is device("cpu:1")


def test_paddles_places():
    assert device(paddle.CPUPlace()) is device(paddle.ones([1]).place) is device("cpu")
    assert isinstance(device("cpu").native("paddle"), paddle.CPUPlace)
    with pytest.raises(DeviceUnavailableError):
        device("ipu").native("paddle")
    with pytest.raises(InvalidDeviceError, match="device_of"):
        device(paddle.ones([1]))


def test_a_guard_with_options_survives_a_copy():
    guard = devctx.device_guard("cpu", lazy=False, frameworks=["torch"])
    assert copy.deepcopy(guard) is pickle.loads(pickle.dumps(guard)) is eval(repr(guard)) is guard


def test_racing_threads_get_the_same_object():
    start = threading.Barrier(8)

    def name_all(_):
        start.wait()
        return [id(device(f"cuda:{index}")) for index in range(500, 700)]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(map(tuple, pool.map(name_all, range(8))))) == 1


def test_devices_are_immutable():
    for change in (lambda d: setattr(d, "index", 2), lambda d: delattr(d, "_request")):
        with pytest.raises(AttributeError):
            change(device("cuda:1"))
    with pytest.raises(TypeError, match=r"devctx\.device"):
        devctx.Device("cpu")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cdua:1", "'cdua:1'.*Did you mean 'cuda:1'"),
        ("cuda1", "Did you mean 'cuda:1'"),
        ("cuda: 1", "Did you mean 'cuda:1'"),
        ("cuda:-1", "'cuda:-1'.*the CPU is 'cpu'"),
        ("-1", "the CPU is 'cpu'"),
        ("0,1", "A block has one device"),
        ("cuda:0, cuda:1", "A block has one device"),
        ("/1", "does not name"),
        ("GPU-ffffffff", "UUID of none"),
        ("cuda:", "Did you mean 'cuda'"),
        ("cuda:1:2", "'cuda:1:2'"),
        ("cuda:²", "does not name"),
        ("auto:0", "Did you mean 'auto'"),
        ("", "'' does not name"),
        ("cuda:" + "9" * 10_000, r"'cuda:9+'\.\.\."),
        (-1, "-1 is not the index"),
        (True, "True does not name"),
        (1.0, "1.0 does not name"),
        (None, "None does not name"),
        (b"cpu", "b'cpu' does not name"),
        (["cpu"], "type list"),
        (torch.tensor(1), "device_of"),
        (torch.device("xla"), "'xla'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_names_no_device(spec, message):
    for function in (device, devctx.device_guard, devctx.set_device):
        with pytest.raises(InvalidDeviceError, match=message) as caught:
            function(spec)
        assert isinstance(caught.value, ValueError) and len(str(caught.value)) < 300


def test_the_family_of_errors():
    assert issubclass(DeviceUnavailableError, RuntimeError)
    assert issubclass(devctx.ExchangeError, BufferError)
    errors = (InvalidDeviceError, DeviceUnavailableError, devctx.ExchangeError)
    assert all(issubclass(each, devctx.DevctxError) for each in errors)


def test_native_objects_and_xp():
    assert device("cuda:5").native("torch") == torch.device("cuda:5")
    assert device("cuda:5").native(torch) is device("gpu:5").native("torch")
    assert device("mps").native("torch") == torch.device("mps:0")
    assert device("xpu:1").native("torch") == torch.device("xpu:1")
    assert device("cpu:1").native("torch") == torch.device("cpu")
    assert device("cpu:1").native("jax") == jax.devices("cpu")[1]
    assert device("cpu").xp is numpy
    for impossible in (
        lambda: device("cuda:0").native("numpy"),
        lambda: device("meta").xp,
    ):
        with pytest.raises(DeviceUnavailableError):
            impossible()


def test_auto_reads_its_variable_on_entry(monkeypatch):
    auto = device("auto")
    for setting in ("meta", "cpu:1"):
        monkeypatch.setenv("DEVCTX_DEVICE", setting)
        with auto as entered:
            assert entered is devctx.current_device() is device(setting)
    monkeypatch.setenv("DEVCTX_DEVICE", "cdua")
    with pytest.raises(InvalidDeviceError, match="DEVCTX_DEVICE"), auto:
        pass


@pytest.mark.parametrize(("rank", "message"), [(None, "none of LOCAL_RANK"), ("x", "not a rank")])
def test_local_without_a_rank(rank, message, monkeypatch):
    for name in ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)
    if rank:
        monkeypatch.setenv("SLURM_LOCALID", rank)
    with pytest.raises(DeviceUnavailableError, match=message), device("local"):
        pass


def test_a_kind_that_no_framework_has():
    with pytest.raises(DeviceUnavailableError, match="a build of Paddle for ipu"), device("ipu"):
        pass
    assert not device("ipu").initialized


def test_no_driver(tmp_path):
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (tmp_path / name).touch()  # shadows a real one
    program = """if True:
        import torch, devctx
        try:
            devctx.set_device("cuda:0")
        except devctx.DeviceUnavailableError as error:
            print(error, devctx.current_device(), torch.ones(1).device)
        print(devctx.device("cuda:0").initialized, devctx.info()["problems"][0])
    """
    first, second = python(
        "-c", program, env={"LD_LIBRARY_PATH": str(tmp_path)}
    ).stdout.splitlines()
    assert first.startswith("cuda:0 is unavailable: no NVIDIA driver is installed")
    assert first.endswith(" cpu cpu")
    assert second == "False No GPU is usable: no NVIDIA driver is installed."


def test_a_mac_with_mlx_and_no_torch_is_told_what_mps_needs():
    program = """if True:
        import sys, devctx
        from devctx._adapters import builds
        sys.modules["torch"], builds.sys = None, type("sys", (), {"platform": "darwin"})
        print(devctx.device("auto").resolve(), "mlx.core" in sys.modules)
        devctx.set_device("mps")
    """
    done = python("-c", program, check=False, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.stdout == "cpu False\n" and "needs a build of torch for mps" in done.stderr


def test_amds_kernel_driver_brings_in_no_build_for_cuda(tmp_path):
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (tmp_path / name).touch()  # shadows a real one
    program = """if True:
        import os, sys, devctx
        os.path.exists = lambda path, real=os.path.exists: path == "/dev/kfd" or real(path)
        print(devctx.devices(), devctx.device("auto").resolve(), devctx.device(0).supports("torch"))
        print(devctx.info()["problems"][0])
        from devctx.testing import trials
        trials.main("is_thin")
    """
    said = python("-c", program, env={"LD_LIBRARY_PATH": str(tmp_path)}).stdout
    assert "[devctx.device('cpu')] cpu False" in said and '"passed"' in said
    assert "for AMD's GPUs devctx needs a ROCm build of torch or CuPy" in said


@pytest.mark.parametrize(
    ("version", "is_old"),
    [("2.6.0+cu124", True), ("2.8.0a0+git1", False), ("2.10", False), ("0.0.0", False)],
)
def test_which_releases_are_too_old(version, is_old):
    assert bool(listings.too_old("torch", version)) == is_old


def test_the_oldest_releases_are_those_of_the_extras():
    extras = (ROOT / "setup.cfg").read_text()
    for name, version in listings.OLDEST.items():
        assert re.search(rf"^    {name}[\w-]*>={version}\b(?!\.)", extras, re.M), name
