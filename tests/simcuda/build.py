"""Build the simulator for this interpreter's torch and CuPy, and cache it.

Nothing installed is changed. CuPy's wheel links NVIDIA's runtime statically, so that one
module is rebuilt from CuPy's source release and placed in an overlay on ``PYTHONPATH``.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("platlib"))
CUDA = SITE / "nvidia" / "cu13"
MODULE = "runtime" + sysconfig.get_config_var("EXT_SUFFIX")
NEEDED = ("torch", "cupy-cuda13x", "cython", "nvidia-cuda-runtime", "nvidia-cuda-crt")
CUPY_RUNTIME = "libcudart_cupy.so"


class CannotBuild(Exception):
    """This system lacks something that the simulator needs."""


def environment():
    """The variables under which this interpreter sees simulated GPUs. Builds if need be."""
    _check_system()
    sources = [path.read_bytes() for path in sorted(HERE.glob("*.[ch]"))]
    recipe = Path(__file__).read_bytes() + repr([*map(metadata.version, NEEDED)]).encode()
    libraries = cached("libraries", _build_libraries, recipe, *sources)
    module = cached("module", lambda out: _build_module(out, libraries), recipe)
    overlay = cached("overlay", lambda out: _link_overlay(out, module), recipe, bytes(SITE))
    return {
        "SIMCUDA": "1",
        "LD_PRELOAD": str(libraries / "libcudart.so.13"),
        "LD_LIBRARY_PATH": str(libraries),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(overlay), os.environ.get("PYTHONPATH")])),
        "CUPY_CACHE_DIR": str(module / "kernels"),
        "CUPY_ACCELERATORS": "",
    }


def _check_system():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise CannotBuild("the simulator needs Linux on x86-64")
    for tool in ("gcc", "g++", "nm"):
        if not shutil.which(tool):
            raise CannotBuild(f"the simulator needs {tool}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CannotBuild("the simulator needs Python's C headers")
    for name in NEEDED:
        try:
            metadata.version(name)
        except metadata.PackageNotFoundError:
            raise CannotBuild(f"the simulator needs the package {name}") from None


def cached(name, build, *inputs):
    """A folder that ``build(folder)`` fills once for these inputs and this version of Python."""
    digest = hashlib.sha256(b"".join([MODULE.encode(), *inputs])).hexdigest()[:12]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "devctx-tests")
    done = root / f"{name}-{digest}"
    if not done.exists():
        print(f"building {done}", file=sys.stderr)
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            out = Path(scratch, name)
            out.mkdir()
            build(out)
            out.rename(done)
    return done


def _run(*command, cwd, **env):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | env, capture_output=True, text=True
    )
    if done.returncode:
        raise CannotBuild(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _build_libraries(out):
    def link(soname, *inputs):
        flags = ["-O1", "-g", "-w", "-fPIC", "-shared", f"-I{HERE}", f"-I{CUDA}/include"]
        _run("gcc", *flags, *inputs, f"-Wl,-soname,{soname}", "-o", soname, cwd=out)

    link("libcuda.so.1", HERE / "machine.c", HERE / "driver.c", "-lpthread", "-ldl")
    (out / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")

    # Every runtime function that runtime.c leaves out says so and returns cudaErrorNotSupported.
    symbols = _run("nm", "-D", "--defined-only", CUDA / "lib" / "libcudart.so.13", cwd=out)
    names = [line.split()[2].split("@")[0] for line in symbols.splitlines() if " T " in line]
    (out / "missing.c").write_text(
        "#include <stdio.h>\n"
        + "".join(
            f"__attribute__((weak)) int {name}(void) "
            f'{{ fputs("simcuda: {name} is not simulated\\n", stderr); return 801; }}\n'
            for name in names
        )
    )
    # torch and CuPy each get a runtime of their own, as on a real machine.
    for soname, exports in {
        "libcudart.so.13": "libcudart.so.13 {global: *cuda*;}; libcurand.so.10 {global: curand*;};",
        CUPY_RUNTIME: "cupy {global: *;};",
    }.items():
        (out / "version.map").write_text(exports)
        options = "-Wl,-Bsymbolic,--version-script=version.map"
        link(soname, HERE / "runtime.c", "missing.c", "libcuda.so.1", options)


def _build_module(out, libraries):
    version = metadata.version("cupy-cuda13x")
    scratch = out.parent
    _run(
        *(sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"),
        *("--no-binary", "cupy", f"cupy=={version}"),
        cwd=scratch,
        CUPY_INSTALL_USE_STUB="1",
    )
    with tarfile.open(scratch / f"cupy-{version}.tar.gz") as archive:
        archive.extractall(
            scratch, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {})
        )
    source = scratch / f"cupy-{version}"
    _run(
        *(sys.executable, "-m", "cython", "-3", "--cplus"),
        *("-X", "embedsignature=True,legacy_implicit_noexcept=True"),
        *("-E", "CUPY_USE_CUDA_PYTHON=False,CUPY_CUDA_VERSION=13000,CUPY_HIP_VERSION=0"),
        "cupy_backends/cuda/api/runtime.pyx",
        cwd=source,
    )
    includes = [
        CUDA / "include",
        "cupy/_core/include",
        "cupy_backends",
        sysconfig.get_path("include"),
    ]
    _run(
        *(
            "g++",
            "-O1",
            "-w",
            "-fPIC",
            "-shared",
            "-std=c++17",
            *(f"-I{path}" for path in includes),
        ),
        *("cupy_backends/cuda/api/runtime.cpp", libraries / CUPY_RUNTIME),
        *("-o", out / MODULE),
        cwd=source,
    )


def _link_overlay(out, module):
    """The installed ``cupy_backends`` as links, but for the one rebuilt module."""
    shutil.copytree(
        SITE / "cupy_backends",
        out / "cupy_backends",
        copy_function=os.symlink,
        ignore=shutil.ignore_patterns(MODULE, "__pycache__"),
    )
    (out / "cupy_backends" / "cuda" / "api" / MODULE).symlink_to(module / MODULE)
