"""Gives each test what its markers ask for: a fresh process, GPUs, or a reason to be skipped."""

import collections
import contextlib
import inspect
import os
import subprocess
import sys
import tempfile

import pytest

from .simcuda import build
from .support import ROOT, driver, installed, missing, spare_the_collector
from .support.forkserver import ForkServer

# Before JAX starts: two virtual CPU devices, and on hardware a share of the GPU for the others.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("DEVCTX_DEVICE", None)

MARKERS = (
    "isolated(env=None): run in a fresh process; env() gives variables for its start",
    "imports(*names): its fresh process begins with these imported, which is only quicker",
    "gpu(count=1): run in a fresh process, with at least this many GPUs",
    "simulator: needs one of the simulator's settings",
    "hardware: checks what kernels compute; on the simulator it runs, and counts as skipped",
    "which_gpu: checks which GPU is used; with one GPU it runs, and counts as skipped",
    "fills_gpu: takes most of a GPU's memory, so on hardware no other test runs beside it",
)
#: The seconds after which a test is stopped. On hardware, one that hangs must not use up the run.
TIMEOUT, HARDWARE_TIMEOUT = 900, 180


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run the GPU tests on real GPUs")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Most of a test's time on hardware goes into making a context, which processes can overlap."""
    is_worker = hasattr(config, "workerinput")
    if config.option.hardware and getattr(config.option, "numprocesses", 0) is None:
        if not (is_worker or config.option.usepdb):
            config.option.numprocesses = min(os.cpu_count(), 8)
            config.option.dist = "worksteal"
    return (yield)


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.hardware:  # Such a machine may reach no index, and has only the checkout.
        os.environ["PIP_NO_INDEX"] = os.environ["DEVCTX_TEST_HARDWARE"] = "1"
        paths = [str(ROOT), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    config.fork_server = ForkServer(HARDWARE_TIMEOUT if config.option.hardware else TIMEOUT)
    config.add_cleanup(config.fork_server.stop)


def is_simulated(config):
    """``--hardware`` under ``python -m tests.simcuda`` is a rehearsal."""
    return driver.SIMULATED or not config.option.hardware


def pytest_report_header(config):
    return "GPU tests: on " + ("the simulator" if is_simulated(config) else "hardware")


def pytest_collection_modifyitems(config, items):
    if config.option.hardware:
        config.hook.pytest_deselected(items=[x for x in items if not x.get_closest_marker("gpu")])
        items[:] = [x for x in items if x.get_closest_marker("gpu")]


def pytest_generate_tests(metafunc):
    if "forgetful" in metafunc.fixturenames:
        variants = {"remembers": False, "forgets": True}
        if metafunc.config.option.hardware:
            variants = {"hardware": False}
        metafunc.parametrize("forgetful", variants.values(), ids=variants.keys())


@pytest.fixture(scope="session")
def gpus(pytestconfig):
    """The variables under which a new process sees GPUs, and how many it sees."""
    if pytestconfig.option.hardware:
        ask = "from tests.support import driver; print(driver.count())"
        count = int(subprocess.check_output([sys.executable, "-c", ask], cwd=ROOT))
        assert count, "--hardware was given, and the driver finds no GPU"
        return {}, count
    try:
        return build.environment(), 4
    except build.CannotBuild as reason:
        missing("simulator", str(reason))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    spare_the_collector()


@pytest.fixture(autouse=True)
def process_env(request):
    """The variables that this test's process starts with, or None to run it here."""
    mark = request.node.get_closest_marker
    if "paddle" in request.node.nodeid and not installed("paddle"):
        missing("paddle")
    if mark("simulator") and request.config.option.hardware:
        pytest.skip("needs one of the simulator's settings")
    if not (mark("gpu") or mark("isolated")):
        return None
    if not hasattr(os, "fork"):
        missing("fork", "isolated tests need os.fork")
    env = {}
    if mark("gpu"):
        variables, count = request.getfixturevalue("gpus")
        needed = max(each.args[0] if each.args else 1 for each in request.node.iter_markers("gpu"))
        if count < needed:
            pytest.skip(f"needs {needed} GPUs")
        env |= variables | {"DEVCTX_TEST_GPUS": str(count)}
    if mark("imports"):
        env["DEVCTX_TEST_IMPORTS"] = " ".join(filter(installed, mark("imports").args))
    if mark("isolated") and (extra := mark("isolated").kwargs.get("env")):
        for name, value in extra().items():
            earlier = env.get(name, os.environ.get(name)) if name == "PYTHONPATH" else None
            env[name] = value + os.pathsep + earlier if earlier else value
    return env


@contextlib.contextmanager
def turn_on_hardware(alone):
    """Tests hold one lock together, and a test that has to be alone waits until it can have it."""
    import fcntl

    with open(os.path.join(tempfile.gettempdir(), f"devctx-tests-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    config, mark = pyfuncitem.config, pyfuncitem.get_closest_marker
    env = pyfuncitem.funcargs["process_env"]
    if env is None:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    with contextlib.ExitStack() as stack:
        if config.option.hardware:
            stack.enter_context(turn_on_hardware(alone=mark("fills_gpu")))
        outcome, text = config.fork_server.run(
            pyfuncitem.module.__name__,
            env,
            pyfuncitem.originalname,
            {name: pyfuncitem.funcargs[name] for name in names},
            {"SIMCUDA_FORGET_DEVICE": "1"} if pyfuncitem.funcargs.get("forgetful") else {},
        )
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    if outcome == "skipped":
        pytest.skip(text)
    if text:
        pyfuncitem.user_properties.append(("finding", text))
    if mark("hardware") and is_simulated(config):
        pytest.skip("ran, but the simulator runs no kernels, so only --hardware checks the values")
    if mark("which_gpu") and env["DEVCTX_TEST_GPUS"] == "1":
        pytest.skip("ran, but with one GPU it cannot land on a wrong one")
    return True


def pytest_terminal_summary(terminalreporter):
    """Print the sentences that isolated tests have returned, and each reason for a skip once."""
    findings, reasons = [], collections.Counter()
    for report in [*terminalreporter.getreports("passed"), *terminalreporter.getreports("skipped")]:
        properties = getattr(report, "user_properties", ())
        findings += [text for name, text in properties if name == "finding"]
        if report.skipped:
            what = "modules" if report.when == "collect" else "tests"
            reasons[report.longrepr[2].removeprefix("Skipped: "), what] += 1
    if findings:
        terminalreporter.section("findings")
        terminalreporter.line("\n".join(sorted(findings)))
    if reasons:
        terminalreporter.section("skipped")
        for (reason, what), count in sorted(reasons.items()):
            terminalreporter.line(f"{count:5} {what}: {reason}")
