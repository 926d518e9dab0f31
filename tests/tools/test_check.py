"""``python -m devctx check``."""

import json
import os

import pytest

from devctx.testing import check, trials

from ..simcuda import build
from ..support import driver, need, python


@pytest.mark.gpu(2)
def test_every_promise_holds(tmp_path):
    env = {}
    if driver.SIMULATED:  # Warp's wheel cannot allocate there.
        (tmp_path / "warp.py").write_text("raise ImportError")
        env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    found = json.loads(python("-m", "devctx", "check", "--json", env=env).stdout)
    passed = [x["frameworks"] for x in found["checks"] if x["result"] == "passed"]
    assert found["ok"] and len(found["gpus"]) > 1
    assert {"devctx", "numpy", "torch", "cupy", "torch + cupy", "torch + jax"} <= set(passed)
    details = {x["frameworks"]: x["detail"] for x in found["checks"]}
    assert "13 checks on cpu, cuda:0, cuda:1" in details["torch"]
    assert "not tried: check_host_memory_is_shared" in details["cupy"]


def run_first(code, folder):
    """Have each new process run this code, after the simulator's own start-up."""
    if driver.SIMULATED:
        code = (build.HERE / "startup" / "sitecustomize.py").read_text() + code
    (folder / "sitecustomize.py").write_text(code)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


#: Each has the code that breaks a promise, the trial that has to find it, and what that says.
FAULTS = {
    "a stray context": (
        "from devctx._cuda import driver; driver.context(0)",
        "share_a_gpu torch cupy",
        "have contexts",
    ),
    "a copy for a view": (
        "import devctx, functools; devctx.to = functools.partial(devctx.to, copy=True)",
        "share_a_gpu torch cupy",
        "was copied",
    ),
    "a block that does nothing": (
        "from devctx._cuda.runtime import CUDA; CUDA.state = lambda *_: {}",
        "conformance cupy",
        "was on cuda:0",
    ),
    "a block that makes a context": (
        "from devctx._cuda.runtime import CUDA as c; c.has = lambda n: n < 4 and not c.activate(n)",
        "blocks",
        "new contexts",
    ),
    "a driver that starts early": (
        "from devctx._cuda import driver; driver.start(0)",
        "is_thin",
        "driver was started",
    ),
    "an import": (
        "import devctx as d; d.device = lambda x, f=d.device: __import__('numpy') and f(x)",
        "is_thin",
        "it imported numpy",
    ),
    "a start of JAX": ("import jax; jax.devices()", "is_thin jax", "jax_num_cpu_devices"),
    "no stream order": (
        "from devctx._cuda import streams; streams.order = lambda first, then: None",
        "conformance cupy",
        "before the producer's stream",
    ),
    "a wrong gradient": (
        "import devctx as d; d.bridge = lambda *a, f=d.bridge: f(*a, backward=lambda g, x: g)",
        "bridges torch jax",
        "the gradient is",
    ),
    "a crash": ("import os; os.write(2, b'alas'); os._exit(9)", "is_thin", "status 9: alas"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.gpu(3)
def test_a_broken_promise_is_found(fault, tmp_path):
    code, trial, message = FAULTS[fault]
    run_first(code, tmp_path)
    row = check._try(trial.split())
    assert row["result"] == "FAILED" and message in row["detail"], row


def test_each_trial_has_a_fault_to_find():
    own = {x for x, f in vars(trials).items() if getattr(f, "__module__", "") == trials.__name__}
    public = {name for name in own if not name.startswith("_")} - {"main"}
    assert {trial.split()[0] for _, trial, _ in FAULTS.values()} == public


@pytest.mark.gpu
@pytest.mark.simulator
def test_stream_order_is_not_passed_if_an_unordered_read_is_right_too():
    program = """if True:
        from devctx.cuda import wait
        from devctx._cuda import streams
        from devctx.testing import trials
        streams.fill = lambda *a, fill=streams.fill: (fill(*a), wait(a[3]))
        trials.main("conformance", "cupy")
    """
    said = python("-c", program).stdout
    assert "not tried: check_it_waits_for_a_producer: its control passed too" in said


def test_a_framework_that_is_missing_is_not_tried():
    program = """if True:
        import sys; sys.modules["jax"] = None
        from devctx.testing import trials
        trials.main("bridges", "torch", "jax")
    """
    assert '["not tried", "jax cannot be imported' in python("-c", program).stdout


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
        assert "mps" in trials._devices(None, "mlx")
        trials.main("conformance", "mlx")
    """
    assert '"passed"' in python("-c", program).stdout


def test_the_check_passes_without_a_gpu():
    said = python("-m", "devctx", "check", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "there is no GPU" in said and "FAILED" not in said
    assert "passed     torch + jax" in said
