"""The command line, the examples, and the package as it is installed."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from ..support import ROOT, need, python

need("torch")
PROGRAM = """
import atexit, os, pickle, sys, torch, helper
assert os.path.isabs(__file__)
class Own: pass
atexit.register(lambda: pickle.dumps(Own) and print("pickled"))
print(__name__, sys.argv[1:], torch.ones(1).device, helper.WORD)
sys.exit(3)
"""


@pytest.mark.parametrize("how", ["script", "module"])
def test_run_passes_on_arguments_and_the_exit_status(how, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "helper.py").write_text("WORD = 'sibling'")
    program, cwd = (
        ([tmp_path / "program.py"], ROOT) if how == "script" else (["-m", "program"], tmp_path)
    )
    done = python(
        "-m", "devctx", "run", "meta", *program, "--json", "-h", "a b", check=False, cwd=cwd
    )
    assert (done.returncode, done.stdout) == (
        3,
        "__main__ ['--json', '-h', 'a b'] meta sibling\npickled\n",
    )


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("run cpu", 2, "needs a device"),
        ("run cpu -m", 2, "needs a device"),
        ("run cdua fails.py", 2, "Did you mean 'cuda'"),
        ("run cuda:99 fails.py", 2, "cuda:99 is unavailable"),
        ("run cpu absent.py", 2, "no file 'absent.py'"),
        ("run cpu -m absent", 2, "no module 'absent'"),
        ("run cpu fails.py", 1, "ZeroDivisionError"),
        ("watch", 2, "needs a script"),
        ("watch --only", 2, "needs a script"),
        ("watch --only=cdua fails.py", 2, "Did you mean 'cuda'"),
        ("watch fails.py", 1, "ZeroDivisionError"),
        ("check --jsno", 2, "unrecognized"),
        ("--jsno", 2, "unrecognized"),
    ],
)
def test_run_goes_wrong(words, status, message, tmp_path):
    (tmp_path / "fails.py").write_text("1 / 0")
    done = python("-m", "devctx", *words.split(), check=False, cwd=tmp_path)
    assert done.returncode == status and message in done.stderr
    assert ("Traceback" in done.stderr) == (status == 1)


def test_the_check_passes_without_a_gpu():
    said = python("-m", "devctx", "check", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "there is no GPU" in said and " 0 failed" in said
    assert "passed     torch + jax" in said


def test_the_report():
    report = json.loads(python("-m", "devctx", "--json").stdout)
    versions = {row["name"]: row["version"] for row in report["frameworks"]}
    assert versions["torch"] == need("torch").__version__
    assert not any(row["imported"] for row in report["frameworks"])
    assert report["devices"][0]["device"] == report["current_device"] == "cpu"
    assert versions["torch"] in python("-m", "devctx").stdout


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        (
            "mixed.py cpu",
            ["torch on cpu -> numpy on cpu: [1. 2. 3.], shared: True", "contexts: none"],
        ),
        ("benchmark.py cpu --size 64", ["numpy   ", "torch   ", "jax     ", "paddle  ", "ratio"]),
        ("scatter.py", ["numpy   x.grad [1.0, 0.0, 1.0, 0.0]  updates.grad [0.0, 1.0, 1.0]"]),
    ],
)
def test_the_examples(command, lines):
    printed = python(*command.split(), cwd=ROOT / "examples").stdout
    assert all(line in printed for line in lines), printed


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT / "devctx", folder / "devctx", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


ALONE = """
import sys; sys.path[:0] = sys.argv[1:]
import devctx, importlib.util
assert devctx.__file__.startswith(sys.argv[1]) and not importlib.util.find_spec("numpy")
with devctx.device("auto") as device, devctx.device("meta"):
    print(device, devctx.to({"a": 1}), sum(row["imported"] for row in devctx.info()["frameworks"]))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_with_no_framework(source, repository, tmp_path):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("devctx_shim-*-py3-none-any.whl")
        types = {"devctx/py.typed", "devctx/_names.pyi", "devctx/_exchange/__init__.pyi"}
        assert types <= set(zipfile.ZipFile(requirement).namelist())
    python("-m", "pip", "install", "--target", tmp_path / "site", requirement)
    assert python("-S", "-c", ALONE, tmp_path / "site", cwd=tmp_path).stdout == "cpu {'a': 1} 0\n"
    alone = {"env": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    if source == "wheel":  # The check needs nothing but the package, and can fail.
        (tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
        (tmp_path / "python").chmod(0o700)
        run = "import sys, devctx.__main__ as m; sys.executable = './python'; m.main()"
        said = python("-S", "-c", run, "check", **alone).stdout
        assert "torch is not installed" in said and "1 passed, 0 failed" in said
        with (tmp_path / "site" / "devctx" / "__init__.py").open("a") as package:
            package.write("import sys; sys.modules['jax'] = sys")
        done = python("-S", "-c", run, "check", check=False, **alone)
        assert done.returncode == 1 and "it imported jax" in done.stdout


def test_torch_without_numpy():
    program = """if True:
        import sys; sys.modules["numpy"] = None
        import devctx, torch
        x = torch.arange(6.0)[::2]
        producer = type("Producer", (), {"__dlpack__": lambda self, **k: x.__dlpack__(**k)})()
        with devctx.device("cpu"):
            assert devctx.to(producer, "torch").data_ptr() == x.data_ptr()
            print(devctx.to(producer, "torch", copy=True).tolist())
    """
    assert python("-c", program).stdout == "[0.0, 2.0, 4.0]\n"
