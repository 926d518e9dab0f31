"""`info`, and ``python -m devctx`` with no command."""

import json
import os

import pytest

import devctx

from ..support import driver, need, python


def test_the_report():
    report = json.loads(python("-m", "devctx", "--json").stdout)
    versions = {row["name"]: row["version"] for row in report["frameworks"]}
    assert versions["torch"] == need("torch").__version__
    assert not any(row["imported"] for row in report["frameworks"])
    assert report["devices"][0]["device"] == report["current_device"] == "cpu"
    assert versions["torch"] in python("-m", "devctx").stdout


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_the_command_line():
    report = json.loads(python("-m", "devctx", "--json").stdout)
    assert {"device": "cuda:0", "context": False}.items() <= report["devices"][1].items()
    done = python("-m", "devctx", "run", f"cuda:{driver.FAR}", "examples/mixed.py", "gpu")
    assert f"contexts: cuda:{driver.FAR}\n" in done.stdout
    assert "cupy" in done.stdout and "shared: True" in done.stdout


def test_a_bad_default_device_is_a_problem(monkeypatch):
    monkeypatch.setenv("DEVCTX_DEVICE", "junk")
    assert any("DEVCTX_DEVICE is wrong" in each for each in devctx.info()["problems"])


@pytest.mark.gpu
@pytest.mark.simulator
def test_the_command_says_when_the_driver_finds_none_of_nvmls_gpus(monkeypatch):
    monkeypatch.setenv("SIMCUDA_INIT_ERROR", "100")
    assert "though NVML lists some" in python("-m", "devctx").stdout


def test_without_a_gpu_that_is_said_once():
    done = python("-m", "devctx", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    report = json.loads(done.stdout)
    (problem,) = report["problems"]
    assert problem.startswith("No GPU is usable") and report["gpus"] == []
    assert report["processor"] and 1 <= report["threads"] <= os.cpu_count()
    assert f"{report['processor']}, {report['threads']} threads" in python("-m", "devctx").stdout


@pytest.mark.gpu
def test_the_drivers_version_is_found_without_starting_it():
    pynvml, report = need("pynvml"), devctx.info()
    pynvml.nvmlInit()
    assert report["driver"] == pynvml.nvmlSystemGetDriverVersion() and not driver.started()
    assert f"x {report['devices'][1]['name']}, driver {report['driver']}" in str(report)


def test_what_a_problem_quotes_is_text_in_a_notebook(monkeypatch):
    monkeypatch.setenv("DEVCTX_DEVICE", "<b>")
    html = devctx.info()._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html
