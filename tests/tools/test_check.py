"""``python -m devctx check``."""

import json
import os

import pytest

from devctx.testing import check

from ..support import driver, python


@pytest.mark.gpu(2)
def test_every_promise_holds(tmp_path):
    env = {}
    if driver.SIMULATED:  # Warp's wheel cannot allocate there.
        (tmp_path / "warp.py").write_text("raise ImportError")
        env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    found = json.loads(python("-m", "devctx", "check", "--json", env=env).stdout)
    passed = [" ".join(x["frameworks"]) for x in found["checks"] if x["result"] == "passed"]
    assert found["ok"] and len(found["gpus"]) > 1
    assert (passed.count("torch"), passed.count("cupy"), passed.count("torch cupy")) == (4, 3, 1)


FAULTS = {
    "a stray context": (
        "from devctx._cuda import driver; driver.context(0)",
        ("keeps_to_its_gpu", "had contexts"),
    ),
    "a block that does nothing": (
        "from devctx._cuda.runtime import CUDA; CUDA.select = lambda index: None",
        ("keeps_to_its_gpu", "was on cuda:0"),
    ),
    "a driver that starts early": (
        "from devctx._cuda import driver; driver.start(0)",
        ("is_thin", "driver was started"),
    ),
    "no stream order": (
        "from devctx._cuda import streams; streams.order = lambda first, then: None",
        ("conforms", "before the producer's stream"),
    ),
    "a crash": ("import os; os._exit(9)", ("is_thin", "status 9")),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.gpu(2)
def test_a_broken_promise_is_found(fault, tmp_path):
    code, (trial, message) = FAULTS[fault]
    (tmp_path / "sitecustomize.py").write_text(code)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result, detail = check._try(trial, ["cupy"] * (trial != "is_thin"), ["cupy"])
    assert result == "FAILED" and message in detail


def test_the_check_passes_without_a_gpu():
    said = python("-m", "devctx", "check", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "there is no GPU" in said and " 0 failed" in said
    assert "passed     torch + jax" in said
