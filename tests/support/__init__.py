"""What the tests have in common."""

import gc
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(name, reason=None):
    """Skip, and say what is lacking. In CI that is a failure, unless DEVCTX_MAY_LACK names it."""
    __tracebackhide__ = True
    reason = reason or f"{name} is not installed"
    may_lack = os.environ.get("DEVCTX_MAY_LACK", "").split()
    if "simulator" in may_lack:  # The GPU libraries come with it.
        may_lack += ["cupy", "numba", "cuda", "triton", "jax-cuda"]
    if os.environ.get("CI") and name.replace("_", "-") not in may_lack and name not in may_lack:
        pytest.fail(f"{reason}, and DEVCTX_MAY_LACK does not name {name}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def installed(package):
    return importlib.util.find_spec(package) is not None


def need(module):
    __tracebackhide__ = True
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing(error.name.partition(".")[0], f"{error.name} is not installed")
    except (ImportError, AttributeError) as error:  # It does not fit a library that it builds on.
        missing(module.partition(".")[0], f"{module} cannot be imported: {error}")


def paddle_or_none():
    """For a module that has a few cases for Paddle, which lags behind new Pythons.

    Each of them has "paddle" in its name or its parameters, and is then skipped without Paddle.
    """
    return need("paddle") if installed("paddle") else None


def spare_the_collector():
    """Have it pass over all that exists now. With the frameworks loaded, a look takes a second."""
    gc.collect()
    gc.freeze()


def eventually(condition):
    """Whether it holds after a collection. XLA's threads let go only after a result is ready."""
    for _ in range(50):
        gc.collect()
        if condition():
            return True
        time.sleep(0.05)
    return False


def python(*arguments, env=(), check=True, cwd=ROOT):
    """Run a new interpreter. Inside a GPU test, it sees the same GPUs."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | dict(env),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
