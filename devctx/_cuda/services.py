"""What an adapter asks of the GPUs. `devctx.cuda` has the part of it that plug-ins may use."""

from __future__ import annotations

from contextlib import AbstractContextManager

from .._base.registry import registry
from .._base.undo import undoing
from . import driver
from .libraries import cuda_libraries
from .switch import local

#: For a library that imports a part of itself late, this adds that part's hooks.
add_hooks = cuda_libraries.hooks.add


def current_gpu() -> int:
    """The GPU that this thread's next allocation goes to, whether or not it has a context."""
    return registry.gpu.current()


def on_gpu(index: int) -> AbstractContextManager[None]:
    """A block in which a GPU is current for real. It creates that GPU's context, and no other."""
    return undoing(registry.gpu.visit(index))


def has_context(index: int) -> bool:
    """Whether a GPU has a context."""
    return registry.gpu.is_initialized(index)


def gpus_in_use() -> list[int]:
    """The GPUs that have a context."""
    return registry.gpu.in_use()


def gpu_of_pointer(address: int) -> int:
    """The GPU that holds the memory at an address."""
    return driver.gpu_of(address)


def in_block() -> bool:
    """Whether this thread is in a GPU block."""
    return local.switch.block is not None


def cannot_run(library: str, toolkit: int | None) -> str | None:
    """For `Library.lacks`: why the driver cannot run a build for this major version of CUDA."""
    return registry.gpu.cannot_run(library, toolkit)
