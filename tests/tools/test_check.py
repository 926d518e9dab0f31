"""``python -m devctx check``."""

import json
import os

import pytest

from devctx.testing import check

from ..simcuda import build
from ..support import driver, need, python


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


def run_first(code, folder):
    """Have each new process run this code, after the simulator's own start-up."""
    if driver.SIMULATED:
        code = (build.HERE / "startup" / "sitecustomize.py").read_text() + code
    (folder / "sitecustomize.py").write_text(code)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


FAULTS = {
    "a stray context": (
        "from devctx._cuda import driver; driver.context(0)",
        ("keeps_to_its_gpu", "had contexts"),
    ),
    "a block that does nothing": (
        "from devctx._cuda.runtime import CUDA; CUDA.state = lambda *_: {}",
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
    run_first(code, tmp_path)
    result, detail = check._try(trial, ["cupy"] * (trial != "is_thin"), ["cupy"])
    assert result == "FAILED" and message in detail


#: For each trial, its frameworks, and what makes its observation blind.
BLIND = {
    "is_thin": ("", "trials._expect_no_start = lambda *_: None"),
    "starts_nothing": ("cupy", "trials._contexts = list; trials._driver_has_started = bool"),
    "keeps_to_its_gpu": ("cupy", "gpus.expect = lambda *_: None"),
    "conforms": ("cupy", "gpus.streams.fill = lambda *a, f=gpus.streams.fill: (f(*a), wait(a[3]))"),
    "share_a_gpu": ("torch cupy", "trials._address = callable; trials._gpu_of = lambda x: last"),
    "copies_between_gpus": ("torch", "trials._contexts = lambda: [last - 1, last]"),
    "bridges": ("torch jax", "trials.expect = lambda *_: None"),
}


@pytest.mark.parametrize("trial", BLIND)
@pytest.mark.gpu(3)
@pytest.mark.simulator
def test_a_trial_that_cannot_fail_does_not_pass(trial):
    names, blinding = BLIND[trial]
    program = f"""if True:
        from devctx.cuda import wait
        from devctx.testing import gpus, trials
        last = 3
        {blinding}
        trials.main({trial!r}, *{names.split()})
    """
    assert '"not tried", "its control passed too' in python("-c", program).stdout


def test_each_trial_has_been_blinded():
    assert {function for _, function, _ in check._trials()} == BLIND.keys()


def test_the_check_passes_with_mlx_on_a_mac():
    """A runtime stands in for torch's on mps, and MLX's CPU for its Metal device."""
    need("mlx.core")
    program = """if True:
        import devctx, mlx.core as mx
        from devctx._base.simple_runtimes import Cpu
        from devctx._base.registry import registry
        from devctx.testing import trials
        members = {"kind": "mps", "host_memory": False, "has": lambda self, n: not n}
        devctx.register(type("Mps", (Cpu,), members))
        mx.metal.is_available, mx.gpu = lambda: True, mx.cpu
        registry.framework("mlx").parse = lambda device: None
        assert "mps" in trials._devices_of("mlx")
        trials.main("conforms", "mlx")
    """
    assert '"passed"' in python("-c", program).stdout


def test_the_check_passes_without_a_gpu():
    said = python("-m", "devctx", "check", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "there is no GPU" in said and " 0 failed" in said
    assert "passed     torch + jax" in said
