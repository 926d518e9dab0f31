"""The interface for a library that uses CUDA. torch and CuPy are built on it too.

Derive from `Library`, and list the library's functions in `Hook`s, each with the wrapper that fits:

- `uses_gpu`, for one that works on the current GPU. When in doubt, take this.
- `asks_gpu`, for one that only asks about the current GPU.
- `sets_gpu`, for one that changes it, and `guard_hooks` for a context manager that does.
- `visits_gpu`, for one that works on the GPU of its array or stream.
- `knows_gpu` and `may_set_gpu`, for a library that can be told of a GPU that has no context.

The other functions here serve such a library's adapter. Only `settle`, `on_gpu` and the copies can
create a context.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from ._base.cuda_library import Allocator, Hip, Library, OwnGpu
from ._base.hooks import Hook
from ._base.undo import undoing
from ._cuda import driver
from ._cuda.libraries import cuda_libraries
from ._cuda.runtime import CUDA
from ._cuda.streams import copy, download, order, upload, wait
from ._cuda.switch import local
from ._cuda.wrappers import (
    asks_gpu,
    guard_hooks,
    knows_gpu,
    may_set_gpu,
    pending_gpu,
    sets_gpu,
    settle,
    uses_gpu,
    visits_gpu,
)

__all__ = [
    "Allocator",
    "Hip",
    "Hook",
    "Library",
    "OwnGpu",
    "add_hooks",
    "asks_gpu",
    "cannot_run",
    "copy",
    "current_gpu",
    "download",
    "gpu_of_pointer",
    "gpus_in_use",
    "guard_hooks",
    "has_context",
    "in_block",
    "knows_gpu",
    "may_set_gpu",
    "on_gpu",
    "order",
    "pending_gpu",
    "sets_gpu",
    "settle",
    "upload",
    "uses_gpu",
    "visits_gpu",
    "wait",
]

#: For a library that imports a part of itself late, this adds that part's hooks.
add_hooks = cuda_libraries.add_hooks


def current_gpu() -> int:
    """The GPU that this thread's next allocation goes to, whether or not it has a context."""
    return CUDA.current()


def on_gpu(index: int) -> AbstractContextManager[None]:
    """A block in which a GPU is current for real. It creates that GPU's context, and no other."""
    return undoing(CUDA.visit(index))


def has_context(index: int) -> bool:
    """Whether a GPU has a context."""
    return CUDA.is_initialized(index)


def gpus_in_use() -> list[int]:
    """The GPUs that have a context."""
    return CUDA.in_use()


def gpu_of_pointer(address: int) -> int:
    """The GPU that holds the memory at an address."""
    return driver.gpu_of(address)


def in_block() -> bool:
    """Whether this thread is in a GPU block."""
    return local.switch.block is not None


def cannot_run(library: str, toolkit: int | None) -> str | None:
    """For `Library.lacks`: why the driver cannot run a build for this major version of CUDA."""
    return CUDA.cannot_run(library, toolkit)
