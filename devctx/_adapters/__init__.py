"""The built-in libraries: a folder or a file for each.

They import only `devctx.plugin`, `devctx.cuda`, the private parts of those two, and each other. An
adapter is imported only after its library is. A folder's ``__init__`` has ``build()``, which must
not import the library.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

from .._base.library import Build, Library, Listing, installed_version
from .torch import allow_in_checkpoints, keep_eager

__all__ = ["allow_in_checkpoints", "built_in", "keep_eager"]

_PACKAGES = {
    "cupy": ("cupyx", "cupy_backends"),
    "jax": ("jaxlib", "jax_plugins", "jax_cuda12_plugin", "jax_cuda13_plugin"),
}
#: Well-known libraries that work on the current GPU, and that devctx has no hooks for. Some reach
#: CUDA from Python, or load their compiled code late, and so are not among the shared objects.
_UNHOOKED = """
    pycuda tensorrt tensorrt_rtx rmm cudf pylibraft cuvs cuquantum nvmath nvidia.dali taichi
"""


def built_in() -> Iterator[Listing]:
    """A listing for each. Making them imports nothing."""
    for name in ("cupy", "jax", "numpy", "paddle", "torch"):
        load = partial(_call, f".{name}.adapter", "Adapter")
        build = cache(partial(_call, f".{name}", "build"))
        yield Listing(name, name, load, build=build, packages=_PACKAGES.get(name, ()))
    # Plug-ins may have had these names before devctx did, so they give way.
    later = partial(Listing, has_arrays=False, replaceable=True)
    load = partial(_call, ".numba", "Adapter")
    yield later(
        "numba",
        "numba.cuda",
        load,
        has_arrays=True,
        build=cache(_numba_build),
        packages=("numba", "numba_cuda"),
    )
    # cuda.core 1.x takes the name and the spec of its build for one CUDA release as it is imported.
    yield later(
        "cuda_core",
        "cuda.core",
        partial(_call, ".cuda_core", "Adapter"),
        packages=("cuda",),
        sign="cuda.core._device",
    )
    for name, module, find in (("warp", "warp", _warp_build), ("mlx", "mlx.core", _mlx_build)):
        load = partial(_call, f".{name}", "Adapter")
        yield later(name, module, load, has_arrays=True, build=cache(find))
    yield later("triton", "triton", partial(_call, ".triton", "Adapter"))
    for module in _UNHOOKED.split():
        yield later(module, module, partial(_unhooked, module))


def _call(module: str, function: str) -> Any:
    """Import one of this package's modules only now, and call a function or a class of it."""
    return getattr(import_module(module, __name__), function)()


def _numba_build() -> Build | None:
    """Numba uses whichever CUDA its cuda-bindings are for."""
    version, bindings = installed_version("numba-cuda"), installed_version("cuda-bindings")
    if version and bindings:
        return Build(version, {"cuda": int(bindings.split(".")[0])})
    return None


def _warp_build() -> Build | None:
    """Warp's wheel does not say which CUDA it needs, so it may not fit the driver."""
    kinds = ["cpu"] if sys.platform == "darwin" else ["cpu", "cuda"]
    version = installed_version("warp-lang")
    if not version:
        return None
    return Build(version, dict.fromkeys(kinds), counts_for_auto=False)


def _mlx_build() -> Build | None:
    kinds = ["cpu", "mps"] if sys.platform == "darwin" else ["cpu"]
    version = installed_version("mlx")
    if not version:
        return None
    return Build(version, dict.fromkeys(kinds))


def _unhooked(module: str) -> Library:
    """Return an adapter that says only that the library follows the current GPU."""
    library = Library()
    library.name, library.module, library.follows = module, module, ("cuda",)
    return library
