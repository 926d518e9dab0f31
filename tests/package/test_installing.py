"""The package as pip installs it."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from ..support import ROOT, python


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
        assert "No module named 'torch'" in said and "\n1 passed, " in said
        with (tmp_path / "site" / "devctx" / "__init__.py").open("a") as package:
            package.write("import sys; sys.modules['jax'] = sys")
        done = python("-S", "-c", run, "check", check=False, **alone)
        assert done.returncode == 1 and "it imported jax" in done.stdout
