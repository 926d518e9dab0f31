"""Things that are installed or built for a test, outside the environment that runs it."""

import functools
import shutil
import subprocess
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from ..simcuda.build import cached
from . import ROOT, missing, python

CPU_TORCH = "torch==2.13.0+cpu"


def pip_install(source, target, *options, check=True):
    return python(
        "-m", "pip", "install", "--no-deps", "--target", target, *options, source, check=check
    )


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="devctx-tests-")


@functools.cache
def _installed(source):
    scratch = Path(tempfile.mkdtemp(dir=_scratch().name))
    pip_install(
        shutil.copytree(source, scratch / "source"), scratch / "site", "--no-build-isolation"
    )
    return {"PYTHONPATH": str(scratch / "site")}


@functools.cache
def devctx_itself():
    """The package as pip installs it, away from the checkout."""
    source = Path(_scratch().name, "devctx")
    shutil.copytree(ROOT / "devctx", source / "devctx")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    return _installed(source)


def custom_cpu():
    """The tutorial's plug-in, installed with pip."""
    return _installed(ROOT / "examples" / "custom_cpu")


def released_custom_cpu():
    return _installed(ROOT / "tests" / "released" / "0.1.0" / "custom_cpu")


@functools.cache
def cpu_only_torch():
    def install(target):
        if pip_install(CPU_TORCH, target, check=False).returncode:
            advice = "add PyTorch's CPU index to PIP_EXTRA_INDEX_URL"
            missing("cpu-torch", f"pip finds no {CPU_TORCH}; {advice}")

    return {"PYTHONPATH": str(cached("cpu-torch", install, CPU_TORCH.encode()))}


@functools.cache
def jax_on_gpus():
    """JAX's CUDA plug-in, kept out of the environment so that other tests have a CPU-only JAX."""
    if find_spec("jax_plugins"):  # This machine has its own.
        return {}
    version = metadata.version("jax")

    def install(target):
        """If the plug-in lags behind JAX, the JAX that it fits goes with it."""
        if pip_install(f"jax-cuda13-plugin<={version}", target, check=False).returncode:
            missing("jax-cuda", f"pip finds no jax-cuda13-plugin<={version}")
        (plugin,) = metadata.distributions(path=[str(target)])
        others = [] if plugin.version == version else ["jax", "jaxlib"]
        for name in ["jax-cuda13-pjrt", *others]:
            pip_install(f"{name}=={plugin.version}", target)

    wanted = [f"jax-cuda13-{part}=={version}" for part in ("plugin", "pjrt")]
    return {"PYTHONPATH": str(cached("jax-cuda", install, repr(wanted).encode()))}


@functools.cache
def paddle_fakedev():
    """Two custom devices for Paddle, which log to stderr when they are initialised."""
    if not (shutil.which("g++") and find_spec("paddle")):
        missing("paddle", "Paddle's fake devices need Paddle and g++")
    folder = Path(_scratch().name, "fakedev")
    folder.mkdir()
    include = Path(find_spec("paddle").origin).with_name("include")
    source = Path(__file__).with_name("paddle_fakedev.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{include}"]
    subprocess.run(["g++", *flags, source, "-o", folder / "libfakedev.so"], check=True)
    return {"CUSTOM_DEVICE_ROOT": str(folder), "FAKEDEV_TRACE": "1"}


@functools.cache
def xgboost():
    """A real wheel with CUDA code that devctx has never heard of."""

    def install(target):
        if pip_install("xgboost", target, check=False).returncode:
            missing("xgboost", "pip finds no xgboost")

    return {"PYTHONPATH": str(cached("xgboost", install))}
