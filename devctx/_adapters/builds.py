"""What each framework is installed as, found without importing it. None means not installed."""

from __future__ import annotations

import os
import pkgutil
import platform
import re
import runpy
import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from .._base.library import Build, installed_version

_JAX_PLUGINS = {"xla_cuda": "cuda", "xla_rocm": "cuda", "metal": "mps", "intel": "xpu"}
_PADDLE_DISTRIBUTIONS = {"-gpu": ["cuda"], "-dcu": ["cuda"], "-xpu": ["xpu"], "": []}


def _plain(distribution: str, kinds: list[str], **options: Any) -> Build | None:
    """For a distribution that does not say which toolkit it was built with."""
    version = installed_version(distribution)
    return Build(version, dict.fromkeys(kinds), **options) if version else None


@cache
def cupy() -> Build | None:
    """CuPy has one distribution for each CUDA or ROCm release, and the name says which."""
    if find_spec("cupy") is None:
        return None
    name = next(filter(installed_version, ("cupy-cuda13x", "cupy-cuda12x")), None)
    name = name or metadata.packages_distributions().get("cupy", ["cupy"])[0]  # That is slow.
    version = installed_version(name) or "unknown"
    if major := re.search(r"cuda(\d\d)", name):
        return Build(version, {"cuda": int(major[1])})
    return Build(version, {"cuda": None}, enumerates=["cuda"])


@cache
def jax() -> Build | None:
    """JAX's accelerators come from the packages in the namespace ``jax_plugins``."""
    if not (version := installed_version("jax")):
        return None
    paths = getattr(find_spec("jax_plugins"), "submodule_search_locations", ())
    found = [module.name for module in pkgutil.iter_modules(paths)]
    kinds: dict[str, int | None] = {"cpu": None}
    for prefix, kind in _JAX_PLUGINS.items():
        if any(name.startswith(prefix) for name in found):
            kinds[kind] = None
    if toolkits := re.findall(r"xla_cuda(\d+)", " ".join(found)):
        kinds["cuda"] = min(map(int, toolkits))
    return Build(version, kinds)


@cache
def mlx() -> Build | None:
    return _plain("mlx", ["cpu", "mps"] if sys.platform == "darwin" else ["cpu"])


@cache
def numba() -> Build | None:
    """Numba uses whichever CUDA its cuda-bindings are for."""
    version, bindings = installed_version("numba-cuda"), installed_version("cuda-bindings")
    if not (version and bindings):
        return None
    return Build(version, {"cuda": int(bindings.split(".")[0])})


@cache
def numpy() -> Build | None:
    return _plain("numpy", ["cpu"])


@cache
def paddle() -> Build | None:
    for suffix, kinds in _PADDLE_DISTRIBUTIONS.items():
        if version := installed_version("paddlepaddle" + suffix):
            return Build(version, dict.fromkeys(["cpu", *kinds]), enumerates={*kinds} - {"cuda"})
    return None


@cache
def torch() -> Build | None:
    """torch's ``version.py`` says what it was built for."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    facts = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    built = {
        "cuda": facts.get("hip"),
        "xpu": facts.get("xpu"),
        "mps": (sys.platform, platform.machine()) == ("darwin", "arm64"),
    }
    own = list(filter(built.get, built))
    kinds = dict.fromkeys(["cpu", "meta", *own])
    if facts.get("cuda"):
        kinds["cuda"] = int(facts["cuda"].split(".")[0])
    return Build(facts["__version__"], kinds, enumerates=own)


@cache
def warp() -> Build | None:
    """Warp's wheel does not say which CUDA it needs, so it may not fit the driver."""
    kinds = ["cpu"] if sys.platform == "darwin" else ["cpu", "cuda"]
    return _plain("warp-lang", kinds, counts_for_auto=False)
