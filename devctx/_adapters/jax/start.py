"""Keeping JAX's start modest. By itself, it takes every GPU, and three quarters of the memory."""

from __future__ import annotations

import os

import jax

#: With any of these, the user has chosen how JAX gets its memory.
_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
)


def restrain(is_shared: bool, gpu: int | None) -> None:
    """Before JAX starts, in a process that has other frameworks or has been given one GPU."""
    if is_shared or gpu is not None:
        options = jax.config.jax_pjrt_client_create_options
        if not (options or any(name in os.environ for name in _MEMORY_SETTINGS)):
            jax.config.update("jax_pjrt_client_create_options", {"preallocate": False})
    is_chosen = "JAX_CUDA_VISIBLE_DEVICES" in os.environ
    if gpu is not None and not is_chosen and jax.config.read("jax_cuda_visible_devices") == "all":
        jax.config.update("jax_cuda_visible_devices", str(gpu))


def problems() -> list[str]:
    """A sentence for each GPU of which JAX holds most of the memory."""
    found = []
    for device in jax.local_devices():
        stats = (device.platform == "gpu" and device.memory_stats()) or {}
        held, limit = stats.get("pool_bytes", 0), stats.get("bytes_limit", 0)
        if held > 0.7 * limit > 0:  # The limit is three quarters of the GPU, unless it is set.
            found.append(
                f"JAX holds {held >> 20} MiB of cuda:{device.local_hardware_id}, and uses "
                f"{stats.get('bytes_in_use', 0) >> 20} MiB of it. To leave room for other "
                "frameworks, set XLA_PYTHON_CLIENT_PREALLOCATE=false before JAX starts."
            )
    return found
