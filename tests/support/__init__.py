"""What the tests have in common."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def missing(reason):
    """A skip that says what was left out, except in CI, where nothing may be."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        missing(f"needs {module}: {error}")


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
