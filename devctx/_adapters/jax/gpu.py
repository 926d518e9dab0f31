"""JAX as a CUDA library. It has a device of its own, and one stream on each GPU for its kernels."""

from __future__ import annotations

import ctypes
import functools
import threading
from typing import Any

import jax

from ..._base.errors import ExchangeError

_TARGET = "devctx_find_stream"
_CustomCall = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_void_p)


class _Finder:
    """JAX has no function that gives its compute stream, but hands it to every custom call."""

    def __init__(self) -> None:
        self.lock, self.seen = threading.Lock(), [0]
        self.callback = _CustomCall(lambda stream, *_: self.seen.append(stream or 0))
        self.registered = False

    def find(self, device: Any) -> int:
        """Run a custom call that only notes its stream, and return that.

        It has the legacy calling convention, whose first argument is the stream, since ctypes can
        write that one.
        """
        result = jax.ShapeDtypeStruct((1,), "uint8")
        options = {"custom_call_api_version": 2, "legacy_backend_config": ""}
        with self.lock, jax.default_device(device):
            if not self.registered:
                capsule = jax.ffi.pycapsule(self.callback)
                jax.ffi.register_ffi_target(_TARGET, capsule, platform="CUDA", api_version=0)
                self.registered = True
            jax.ffi.ffi_call(_TARGET, result, has_side_effect=True, **options)().block_until_ready()
            return self.seen.pop()


_finder = _Finder()


@functools.cache
def compute_stream(device: Any) -> int:
    """The stream that XLA runs kernels on, and for which its allocator reuses memory.

    XLA lets go of a buffer as soon as the kernels that read it are queued there. So that is the
    stream that a lender has to wait for, and that has to wait for a borrower.
    """
    from concurrent.futures import ThreadPoolExecutor

    try:
        with ThreadPoolExecutor(1) as thread:  # A new thread is in no trace, mesh or block.
            return thread.submit(_finder.find, device).result()
    except Exception as error:
        raise ExchangeError(
            f"jax {jax.__version__} did not reveal its stream on {device}, so memory there cannot "
            "be shared safely. Go through the host, with to(x, 'numpy')."
        ) from error
