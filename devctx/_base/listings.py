"""The libraries that devctx has heard of. Listing one imports neither it nor its adapter."""

from __future__ import annotations

import re
from typing import NamedTuple

from .library import Library


class Listing(NamedTuple):
    """A library that may not have been imported."""

    module: str
    #: A plug-in, or the module in ``_adapters`` that is imported once the library has been. One
    #: that devctx knows only by name has None.
    adapter: Library | str | None = None
    #: The packages that hold its types and its compiled code.
    packages: tuple[str, ...] = ()
    #: Parts of the module whose import is watched for in place of its own. Any one will do.
    signs: tuple[str, ...] = ()


_JAX = "jax", "jaxlib", "jax_plugins", "jax_cuda12_plugin", "jax_cuda13_plugin"
#: No plug-in can take the place of these. One may have had any other name before devctx did.
CORE = {
    "cupy": Listing("cupy", "cupy.adapter", ("cupy", "cupyx", "cupy_backends")),
    "jax": Listing("jax", "jax.adapter", _JAX),
    "numpy": Listing("numpy", "numpy.adapter", ("numpy",)),
    "paddle": Listing("paddle", "paddle.adapter", ("paddle",)),
    "torch": Listing("torch", "torch.adapter", ("torch",)),
}
#: Each has arrays, and a function in `_adapters.builds`.
FRAMEWORKS = CORE | {
    "numba": Listing("numba.cuda", "numba", ("numba", "numba_cuda")),
    "warp": Listing("warp", "warp", ("warp",)),
    "mlx": Listing("mlx.core", "mlx", ("mlx",)),
}
#: Well-known libraries that work on the current GPU, and that devctx has no hooks for. Some reach
#: CUDA from Python, or load their compiled code late, and so are not among the shared objects.
_UNHOOKED = "pycuda tensorrt tensorrt_rtx rmm cudf pylibraft cuvs cuquantum nvidia.dali taichi"
#: nvmath is another. CuPy links to its C interface, while Python reaches it only through these.
_NVMATH = """
    cublas cublasLt cublasMp cudss cufft cufftMp curand cusolver cusolverDn cusolverMp cusolverSp
    cusparse cusparseLt cutensor cutensorMp mathdx nvshmem
"""
BUILT_IN = {
    **FRAMEWORKS,
    # cuda.core 1.x takes the name and the spec of its build for one CUDA release as it is imported.
    "cuda_core": Listing("cuda.core", "cuda_core", ("cuda",), ("cuda.core._device",)),
    "triton": Listing("triton", "triton"),
    **{name: Listing(name) for name in _UNHOOKED.split()},
    "nvmath": Listing("nvmath", signs=tuple(f"nvmath.bindings.{x}" for x in _NVMATH.split())),
}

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
    found = _numbers(version)
    if not any(found) or found >= _numbers(OLDEST.get(name, "")):
        return None
    return f"devctx needs {name} {OLDEST[name]} or later, and this is {version}. Upgrade it."


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)[:3]]
