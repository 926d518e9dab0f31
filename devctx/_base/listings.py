"""The libraries that devctx has heard of. Listing one imports neither it nor its adapter."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .library import Build, Library
from .loading import part


class Listing(NamedTuple):
    """A library that may not have been imported."""

    name: str
    module: str
    #: Makes the adapter. It is called only once the module has been imported.
    load: Callable[[], Library]
    has_arrays: bool = False
    build: Callable[[], Build | None] | None = None
    #: Whether a plug-in of the same name or module takes its place.
    replaceable: bool = True
    #: The other packages that hold its compiled code.
    packages: tuple[str, ...] = ()
    #: Parts of the module whose import is watched for in place of its own. Any one will do.
    signs: tuple[str, ...] = ()


#: Well-known libraries that work on the current GPU, and that devctx has no hooks for. Some reach
#: CUDA from Python, or load their compiled code late, and so are not among the shared objects.
_UNHOOKED = "pycuda tensorrt tensorrt_rtx rmm cudf pylibraft cuvs cuquantum nvidia.dali taichi"
#: nvmath is another. CuPy links to its C interface, while Python reaches it only through these.
_NVMATH = """
    cublas cublasLt cublasMp cudss cufft cufftMp curand cusolver cusolverDn cusolverMp cusolverSp
    cusparse cusparseLt cutensor cutensorMp mathdx nvshmem
"""


#: The oldest release of each framework that devctx supports.
OLDEST = {
    "cupy": "14",
    "jax": "0.6.2",
    "mlx": "0.30",
    "numpy": "2.1.3",
    "paddle": "3.3.0",
    "torch": "2.8",
    "warp": "1.11",
}


def too_old(name: str, version: str) -> str | None:
    """Return a message if devctx does not support this release. A build from source has 0.0.0."""
    found, oldest = _numbers(version), _numbers(OLDEST.get(name, ""))
    if not any(found) or found >= oldest:
        return None
    return f"devctx needs {name} {OLDEST[name]} or later, and this is {version}. Upgrade it."


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)[:3]]


def built_in() -> Iterator[Listing]:
    """Yield a listing for each."""
    yield _framework("cupy", "cupyx", "cupy_backends")
    yield _framework("jax", "jaxlib", "jax_plugins", "jax_cuda12_plugin", "jax_cuda13_plugin")
    yield from map(_framework, ("numpy", "paddle", "torch"))
    yield _later("numba", "numba.cuda")._replace(packages=("numba", "numba_cuda"))
    yield _later("warp", "warp")
    yield _later("mlx", "mlx.core")
    # cuda.core 1.x takes the name and the spec of its build for one CUDA release as it is imported.
    load = partial(_call, "cuda_core", "Adapter")
    yield Listing("cuda_core", "cuda.core", load, packages=("cuda",), signs=("cuda.core._device",))
    yield Listing("triton", "triton", partial(_call, "triton", "Adapter"))
    yield from map(_unhooked, _UNHOOKED.split())
    signs = tuple(f"nvmath.bindings.{name}" for name in _NVMATH.split())
    yield _unhooked("nvmath")._replace(signs=signs)


def _framework(name: str, *packages: str) -> Listing:
    load, build = partial(_call, f"{name}.adapter", "Adapter"), partial(_call, "builds", name)
    return Listing(name, name, load, True, build, replaceable=False, packages=packages)


def _later(name: str, module: str) -> Listing:
    """A plug-in may have had this framework's name before devctx did, so it gives way."""
    load, build = partial(_call, name, "Adapter"), partial(_call, "builds", name)
    return Listing(name, module, load, True, build)


def _unhooked(module: str) -> Listing:
    """Its adapter says only that the library follows the current GPU."""
    library = Library()
    library.name, library.module, library.follows = module, module, ("cuda",)
    return Listing(module, module, lambda: library)


def _call(module: str, function: str) -> Any:
    """Import one of the adapters' modules only now, and call a function or a class of it."""
    return getattr(part(f"_adapters.{module}"), function)()
