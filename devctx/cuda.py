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

from typing import TYPE_CHECKING

from ._base.cuda_library import Allocator, Hip, Library, OwnGpu
from ._base.hooks import Hook
from ._base.loading import part as _part
from ._cuda.services import (
    add_hooks,
    cannot_run,
    current_gpu,
    gpu_of_pointer,
    gpus_in_use,
    has_context,
    in_block,
    on_gpu,
)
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

if TYPE_CHECKING:
    from ._cuda.streams import copy, download, order, upload, wait
else:

    def __getattr__(name):
        """Load the functions for streams at their first use."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(_part("_cuda.streams"), name))
