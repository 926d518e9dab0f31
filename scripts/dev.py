"""Set up what a task needs, in a virtual environment inside the checkout, and run the task.

demo [DEVICE]     run examples/mixed.py on the best device there is
test [ARGS]       run the tests; ARGS go to pytest
quick             run the part of the tests that takes two minutes
lint              run ruff, mypy and import-linter
site              build the manual as a site, in build/site
bench [ARGS]      run the benchmarks
oldest [ARGS]     run the CPU tests on the oldest supported Python and frameworks
newest [ARGS]     run the CPU tests and the core GPU tests on the newest Python and frameworks
rehearse [ARGS]   run `pytest --hardware` on one simulated GPU, with nothing else to install
resolve           show what the tests can install on other systems
sweep [ARGS]      compare every public name of torch and CuPy with the native guards
"""

import os
import re
import shutil
import subprocess
import sys

import environments
from environments import environment, parts, pythons, run

WORKERS = ["-n", str(min(os.cpu_count(), 8)), "--dist", "worksteal"]
#: These two stand for a choice by marker, and are no folders.
KINDS = {"tests/gpu": ["-m", "gpu"], "tests/cpu": ["-m", "not gpu"]}
QUICK = """
    blocks/test_blocks.py blocks/test_devices.py blocks/test_contexts.py gradients/test_bridge.py
    exchange/test_on_the_host.py exchange/test_containers.py exchange/test_on_gpus.py
"""
#: The GPU tests, less the generated programs, the manual and the second guess at the driver.
CORE = "not (forgets or sweep or random_programs or interrupts or test_docs or test_examples)"
FRAMEWORKS = ("torch", "jax", "numpy", "cupy-cuda13x", "paddlepaddle")
SYSTEMS = ("aarch64-apple-darwin", "x86_64-pc-windows-msvc")


def everything():
    return parts("numpy", "torch", "jax", "simulator", "paddle", "dev")


def development():
    return environment(".venv", everything()).python


def demo(*arguments):
    wanted = parts("numpy", "torch")
    if shutil.which("nvidia-smi"):
        said = subprocess.run("nvidia-smi", capture_output=True, text=True).stdout
        if (cuda := re.search(r"CUDA[ A-Z]* Version: *(\d+)", said)) and int(cuda[1]) >= 12:
            wanted |= parts(f"cupy-cuda{min(int(cuda[1]), 13)}")
    if "cupy-cuda12x" in wanted:  # Later releases of torch on PyPI need a driver for CUDA 13.
        wanted["torch"].append("torch<2.11")
    run(environment(".venv-demo", wanted).python, "examples/mixed.py", *arguments)


def pytest(python, *arguments, **variables):
    words = [word for each in arguments for word in KINDS.get(each.rstrip("/"), [each])]
    run(python, "-m", "pytest", *WORKERS, *words, **variables)


def test(*arguments):
    pytest(development(), *arguments)


def quick(*arguments):
    test(*(f"tests/{name}" for name in QUICK.split()), *arguments)


def lint():
    python = development()
    for command in ("ruff check .", "ruff format --check .", "mypy"):
        run(python, "-m", *command.split())
    run(python.with_name("lint-imports"), "--no-cache")


def site():
    run(environment(".venv-site", parts("docs")).python, "-m", "mkdocs", "build")


def bench(*arguments):
    run(development(), "-m", "benchmarks", *arguments)


def python_of(minor):
    return pythons().get(minor) or sys.exit(f"Python 3.{minor} is not on PATH")


def oldest(*arguments):
    """Each framework at the lower bound that its extra has in setup.cfg."""
    bounds = parts("numpy", "torch", "jax", "paddle", "cupy-cuda12")
    pins = {name: [each.replace(">=", "==") for each in part] for name, part in bounds.items()}
    own = environments.lines(environments.SETUP["options"]["install_requires"])
    pins["own"] = [re.sub(r">=([\d.]+)", r"==\1.*", each) for each in own]
    made = environment(".venv-oldest", pins | parts("test", "ecosystem"), python_of(10))
    pytest(made.python, "tests/cpu", *arguments, DEVCTX_MAY_LACK="simulator")


def newest(*arguments):
    """Paddle and CuPy lag behind Python. Their tests run on the newest one that has them."""
    # By the part that each needs: a choice of tests that is still to be run.
    waiting = {"torch": ["tests/cpu"], "simulator": ["tests/gpu", "-k", CORE]}
    for minor, base in pythons().items():
        if not any(exists(everything()[name], base) for name in waiting):
            continue
        made = environment(f".venv-newest-3.{minor}", everything(), base, unpinned=True)
        print(f"Python 3.{minor}: {frameworks_in(made.releases)}", flush=True)
        if "torch" in waiting and "paddle" in made.lacks:
            waiting["paddle"] = ["tests/cpu", "-k", "paddle"]
        # A library that builds on a framework may not fit its newest release yet.
        may_lack = " ".join([*made.lacks, *parts("ecosystem"), "sklearn", "warp", "cpu-torch"])
        for name in [name for name in waiting if name not in made.lacks]:
            pytest(made.python, *waiting.pop(name), *arguments, DEVCTX_MAY_LACK=may_lack)
        if not waiting:
            return
    print(f"Not run: the tests that need {' or '.join(waiting)}, which no Python here has")


def exists(requirements, python):
    return environments.resolve(requirements, ["--python", python]) is not None


def frameworks_in(releases):
    return ", ".join(each for each in releases if each.partition("==")[0] in FRAMEWORKS)


def rehearse(*arguments):
    """As on a rented machine: other releases, JAX's plug-in, one GPU, and no devctx installed."""
    pins = ["torch==2.11.*", "cupy-cuda13x==14.2.*", "jax==0.11.*"]
    pins += ["jax-cuda13-plugin==0.11.*", "jax-cuda13-pjrt==0.11.*"]
    runner = ["filelock", "hypothesis", "pip", "pytest", "pytest-xdist", "setuptools"]
    wanted = {"frameworks": pins, "runner": runner} | parts("numpy", "simulator")
    python = environment(".venv-rehearse", wanted, python_of(12), with_devctx=False).python
    command = "-m tests.simcuda -m pytest --hardware"
    run(python, *command.split(), *arguments, SIMCUDA_DEVICES="1", CI="")


def resolve():
    os.environ["MACOSX_DEPLOYMENT_TARGET"] = "14.0"
    for system in SYSTEMS:
        for minor in range(10, max(pythons()) + 1):
            target = ["--python-platform", system, "--python-version", f"3.{minor}"]
            preferred = environments.TESTED.read_text()
            releases, lacks = environments.resolve_what_exists(everything(), target, preferred)
            print(f"{system}, 3.{minor}: {frameworks_in(releases)}; left out: {lacks}", flush=True)


def sweep(*arguments):
    run(development(), "-m", "tests.sweep", *arguments)


if __name__ == "__main__":
    tasks = demo, test, quick, lint, site, bench, oldest, newest, rehearse, resolve, sweep
    by_name = {task.__name__: task for task in tasks}
    if len(sys.argv) < 2 or sys.argv[1] not in by_name:
        sys.exit(__doc__)
    # Hundreds of tests each import a framework in a new process, which needs bytecode to be quick.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    by_name[sys.argv[1]](*sys.argv[2:])
