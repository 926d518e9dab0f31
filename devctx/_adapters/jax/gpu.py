"""JAX as a CUDA library. It has a device of its own, and one stream on each GPU for its kernels."""

from __future__ import annotations

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from ..._base.errors import ExchangeError
from ..._base.loading import brief_lock

_TARGET = "devctx_find_stream"
_CustomCall = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_void_p)


_lock = brief_lock()
_seen: list[int] = []
_note_stream = _CustomCall(lambda stream, *_: _seen.append(stream or 0))


@functools.cache
def _register() -> None:
    capsule = jax.ffi.pycapsule(_note_stream)
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="CUDA", api_version=0)


def _find(device: Any) -> int:
    """JAX has no function that gives its compute stream, but hands it to every custom call.

    This one has the legacy calling convention, whose first argument is the stream, since ctypes
    can write that one.
    """
    result = jax.ShapeDtypeStruct((1,), "uint8")
    options = {"custom_call_api_version": 2, "legacy_backend_config": ""}
    with _lock, jax.default_device(device):
        _register()
        jax.ffi.ffi_call(_TARGET, result, has_side_effect=True, **options)().block_until_ready()
        return _seen.pop()


@functools.cache
def compute_stream(device: Any) -> int:
    """The stream that XLA runs kernels on, and for which its allocator reuses memory.

    XLA lets go of a buffer as soon as the kernels that read it are queued there. So that is the
    stream that a lender has to wait for, and that has to wait for a borrower.
    """
    try:
        with ThreadPoolExecutor(1) as thread:  # A new thread is in no trace, mesh or block.
            return thread.submit(_find, device).result()
    except Exception as error:
        raise ExchangeError(
            f"jax {jax.__version__} did not reveal its stream on {device}, so memory there cannot "
            "be shared safely. Go through the host, with to(x, 'numpy')."
        ) from error
