"""Virtual environments in the checkout, with whatever exists for their Python and system.

uv makes them. It shares one copy of torch's gigabytes among them, and can resolve for any system.
"""

import configparser
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TESTED = Path(__file__).with_name("tested.txt")
#: The extras that are of no use in part.
WHOLE_EXTRAS = ("simulator", "paddle")

SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


class Environment(NamedTuple):
    python: Path
    #: What is installed, each as ``name==version``.
    releases: list[str]
    #: The names of the parts that do not exist for it.
    lacks: list[str]


def run(*command, **variables):
    status = subprocess.call(list(map(str, command)), cwd=ROOT, env=os.environ | variables)
    if status:
        sys.exit(status)


def program(folder, name):
    return folder / ("Scripts" if os.name == "nt" else "bin") / name


@functools.cache
def uv():
    folder = ROOT / ".venv-uv"
    if not shutil.which("uv", path=program(folder, "uv").parent):
        run(sys.executable, "-m", "venv", "--clear", folder)
        run(program(folder, "python"), "-m", "pip", "install", "--quiet", "uv")
    return program(folder, "uv")


def lines(text):
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def parts(*extras):
    """The requirements of some extras, in named parts that can each be left out."""
    found = {}
    for extra in extras:
        requirements = lines(SETUP["options.extras_require"][extra])
        if extra in WHOLE_EXTRAS:
            found[extra] = requirements
        else:
            for each in requirements:
                found.setdefault(re.match(r"[\w.-]+", each)[0], []).append(each)
    return found


def resolve(requirements, target, preferred=""):
    """The exact releases for devctx and these requirements, or None if some have no wheels."""
    everything = [*lines(SETUP["options"]["install_requires"]), *requirements]
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "requirements.txt")
        result.write_text(preferred)  # uv keeps the releases that are there, where it can.
        command = [uv(), "pip", "compile", "-", "--quiet", "--only-binary=:all:", "--no-annotate"]
        done = subprocess.run(
            [*command, *target, "--output-file", result],
            input="\n".join(everything),
            capture_output=True,
            text=True,
        )
        if done.returncode and "No solution found" not in done.stderr:
            sys.exit(done.stderr)
        return None if done.returncode else lines(result.read_text())


def resolve_what_exists(wanted, target, preferred=""):
    """The exact releases of as many parts as possible, and the names of the others."""
    if releases := resolve([each for part in wanted.values() for each in part], target, preferred):
        return releases, []
    requirements, lacks, releases = [], [], resolve([], target)
    if releases is None:
        sys.exit(f"devctx's own requirements have no wheels for {' '.join(map(str, target))}")
    for name, part in wanted.items():
        if found := resolve([*requirements, *part], target, preferred):
            requirements, releases = [*requirements, *part], found
        else:
            lacks.append(name)
    return releases, lacks


def environment(name, wanted, base=sys.executable, *, unpinned=False, with_devctx=True):
    """Make an environment, unless it has been made for the same inputs."""
    folder = ROOT / name
    python, stamp = program(folder, "python"), folder / "installed.json"
    version = subprocess.check_output([base, "--version"], text=True).strip()
    preferred = "" if unpinned else TESTED.read_text()
    inputs = [version, wanted, preferred, (ROOT / "setup.cfg").read_text()]
    made_from, releases, lacks = json.loads(stamp.read_text()) if stamp.exists() else [None] * 3
    if unpinned or made_from != inputs:
        print(f"Setting up {name} with {version}. The first time takes some minutes.", flush=True)
        releases, lacks = resolve_what_exists(wanted, ["--python", base], preferred)
        if made_from != inputs:
            run(uv(), "venv", "--quiet", "--clear", "--python", base, folder)
        itself = ["--editable", "."] if with_devctx else []
        run(uv(), "pip", "install", "--quiet", "--no-deps", "--python", python, *releases, *itself)
        stamp.write_text(json.dumps([inputs, releases, lacks]))
    for each in lacks:
        needs = ", ".join(requirement.partition(";")[0] for requirement in wanted[each])
        print(f"Left out {each}: {version} on this system lacks a wheel among {needs}", flush=True)
    return Environment(python, releases, lacks)


def pythons():
    """The installed releases of CPython by their minor version, the newest first."""
    # pyenv's shims run only the versions that are selected.
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    path = os.pathsep.join([os.environ["PATH"], *map(str, pyenv.glob("versions/3.*/bin"))])
    command = [uv(), "python", "list", "--only-installed", "--output-format", "json"]
    found = {sys.version_info.minor: sys.executable}
    for each in json.loads(subprocess.check_output(command, env=os.environ | {"PATH": path})):
        is_release = re.fullmatch(r"3\.\d+\.\d+", each["version"])
        if is_release and (each["implementation"], each["variant"]) == ("cpython", "default"):
            found.setdefault(each["version_parts"]["minor"], os.path.abspath(each["path"]))
    return {minor: found[minor] for minor in sorted(found, reverse=True) if minor >= 10}
