"""Runs the tests marked ``isolated`` or ``gpu`` each in a process of its own."""

import inspect
import os
import subprocess
import sys

import pytest

from .simcuda import build
from .support import ROOT, missing
from .support.forkserver import ForkServer

# Before JAX starts: two virtual CPU devices, and on hardware a share of the GPU for the others.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("DEVCTX_DEVICE", None)


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="use real GPUs, not the simulator")


def pytest_configure(config):
    for marker in (
        "isolated(env=None): run in a fresh process; env() gives variables for its start",
        "gpu(count=1): run in a fresh process, with at least this many GPUs",
        "simulator: needs one of the simulator's settings",
        "hardware: needs kernels that really run",
    ):
        config.addinivalue_line("markers", marker)
    config.fork_server = ForkServer()
    config.add_cleanup(config.fork_server.stop)


def pytest_report_header(config):
    return "GPU tests: on " + ("hardware" if config.getoption("hardware") else "the simulator")


def pytest_generate_tests(metafunc):
    if "forgetful" in metafunc.fixturenames:
        variants = {"remembers": False, "forgets": True}
        if metafunc.config.getoption("hardware"):
            variants = {"hardware": False}
        metafunc.parametrize("forgetful", variants.values(), ids=variants.keys())


@pytest.fixture(scope="session")
def gpus(pytestconfig):
    """The variables under which a new process sees GPUs, and how many it sees."""
    if pytestconfig.getoption("hardware"):
        ask = "from tests.support import driver; print(driver.count())"
        count = int(subprocess.check_output([sys.executable, "-c", ask], cwd=ROOT))
        assert count, "--hardware was given, and the driver finds no GPU"
        return {}, count
    try:
        return build.environment(), 4
    except build.CannotBuild as reason:
        missing(f"GPU tests left out: {reason}")


@pytest.fixture(autouse=True)
def process_env(request):
    """The variables that this test's process starts with, or None to run it here."""
    mark = request.node.get_closest_marker
    hardware = request.config.getoption("hardware")
    if mark("simulator" if hardware else "hardware"):
        pytest.skip("needs the simulator" if hardware else "needs real GPUs: pytest --hardware")
    if not (mark("gpu") or mark("isolated")):
        return None
    if not hasattr(os, "fork"):
        missing("isolated tests need os.fork")
    env = {}
    if mark("gpu"):
        variables, count = request.getfixturevalue("gpus")
        needed = max(each.args[0] if each.args else 1 for each in request.node.iter_markers("gpu"))
        if count < needed:
            pytest.skip(f"needs {needed} GPUs")
        env |= variables | {"DEVCTX_TEST_GPUS": str(count)}
    if mark("isolated") and (extra := mark("isolated").kwargs.get("env")):
        for name, value in extra().items():
            joined = name == "PYTHONPATH" and name in env
            env[name] = value + os.pathsep + env[name] if joined else value
    return env


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    env = pyfuncitem.funcargs["process_env"]
    if env is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    failure = pyfuncitem.config.fork_server.run(
        pyfuncitem.module.__name__,
        env,
        pyfuncitem.originalname,
        {name: pyfuncitem.funcargs[name] for name in names},
        {"SIMCUDA_FORGET_DEVICE": "1"} if pyfuncitem.funcargs.get("forgetful") else {},
    )
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
