"""Set up what a task needs, in a virtual environment inside the checkout, and run the task.

demo [DEVICE]   run examples/mixed.py on the best device there is
test [ARGS]     run the tests; ARGS go to pytest
quick           run the part of the tests that takes two minutes
lint            run ruff, mypy and import-linter
bench [ARGS]    run the benchmarks
oldest [ARGS]   run the CPU tests on the oldest supported Python and frameworks
newest [ARGS]   run the GPU tests, on the simulator, with the newest torch
sweep [ARGS]    compare every public name of torch and CuPy with the native guards
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLDEST_PYTHON = "python3.10"
WORKERS = ["-n", "2", "--dist", "worksteal"]


def run(*command):
    if status := subprocess.call(list(map(str, command)), cwd=ROOT):
        sys.exit(status)


def environment(name, *requirements, base=sys.executable):
    """The interpreter of an environment that has the requirements, as setup.cfg now gives them."""
    folder = ROOT / name
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    stamp, wanted = folder / "installed", repr(requirements) + (ROOT / "setup.cfg").read_text()
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Setting up {name}; the first time, this takes some minutes.", flush=True)
        # The pip that comes with Python 3.10 does not finish resolving these requirements.
        run(base, "-m", "venv", "--upgrade-deps", folder)
        run(python, "-m", "pip", "install", "--quiet", *requirements)
        stamp.write_text(wanted)
    return python


def development():
    return environment(".venv", "--editable", ".[dev]")


def demo(*arguments):
    extras = ["numpy", "torch"]
    if shutil.which("nvidia-smi"):
        said = subprocess.run("nvidia-smi", capture_output=True, text=True).stdout
        if (cuda := re.search(r"CUDA[ A-Z]* Version: *(\d+)", said)) and int(cuda[1]) >= 12:
            extras.append(f"cupy-cuda{min(int(cuda[1]), 13)}")
    # Later releases of torch on PyPI need a driver for CUDA 13.
    cap = ["torch<2.11"] if "cupy-cuda12" in extras else []
    python = environment(".venv-demo", "--editable", f".[{','.join(extras)}]", *cap)
    run(python, "examples/mixed.py", *arguments)


def test(*arguments):
    # A thousand tests each load devctx in a process of their own, where bytecode may be turned off.
    run(development(), "-m", "compileall", "-q", "devctx", "tests")
    # On hardware, some tests fill a GPU, and must have it to themselves.
    workers = [] if "--hardware" in arguments else WORKERS
    run(development(), "-m", "pytest", *workers, *arguments)


def quick(*arguments):
    names = (
        "cpu/blocks cpu/devices cpu/exchange cpu/containers cpu/bridge gpu/contexts gpu/exchange"
    )
    test(*(f"tests/{name.replace('/', '/test_')}.py" for name in names.split()), *arguments)


def lint():
    for command in ("ruff check .", "ruff format --check .", "mypy"):
        run(development(), "-m", *command.split())
    run(development().with_name("lint-imports"), "--no-cache")


def bench(*arguments):
    run(development(), "-m", "benchmarks", *arguments)


def oldest(*arguments):
    """Each framework at the lower bound that its extra has in setup.cfg."""
    if not shutil.which(OLDEST_PYTHON):
        sys.exit(f"{OLDEST_PYTHON} is not on PATH")
    bounds = re.findall(r"^ +([\w-]+)>=([\d.]+)", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
    pins = [f"{name}=={version}" for name, version in bounds if not re.search("cuda|nvidia", name)]
    if sys.platform == "linux":
        pins.append(f"cupy-cuda12x=={dict(bounds)['cupy-cuda12x']}")
    python = environment(
        ".venv-oldest", "--editable", ".[test,ecosystem]", *pins, base=OLDEST_PYTHON
    )
    run(python, "-m", "pytest", "tests/cpu", *arguments)


def newest(*arguments):
    requirements = "--upgrade", "--editable", ".[test,dask,numpy,jax,paddle,simulator]", "torch"
    python = environment(".venv-newest", *requirements)
    run(python, "-c", "import torch; print('torch', torch.__version__)")
    run(python, "-m", "pytest", *WORKERS, *(arguments or ["tests/gpu"]))


def sweep(*arguments):
    run(development(), "-m", "tests.sweep", *arguments)


if __name__ == "__main__":
    tasks = {
        task.__name__: task for task in (demo, test, quick, lint, bench, oldest, newest, sweep)
    }
    if sys.argv[1:2] not in [[name] for name in tasks]:
        sys.exit(__doc__)
    tasks[sys.argv[1]](*sys.argv[2:])
