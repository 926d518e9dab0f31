"""Triton. It asks its active driver for the current GPU before it loads or launches a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import cuda
from ..plugin import private


class Adapter(cuda.Library):
    api_version = 1
    name = module = "triton"

    def hooks(self) -> list[cuda.Hook] | None:
        jit, compiled = private("triton:JITFunction"), private("triton.compiler:CompiledKernel")
        drivers = type(private("triton.runtime:driver"))
        if not (jit and compiled and isinstance(getattr(drivers, "active", None), property)):
            return None
        return [
            cuda.Hook(jit, "run preload", cuda.uses_gpu),
            cuda.Hook(compiled, "_init_handles __getitem__", cuda.uses_gpu),
            cuda.Hook(drivers, "active", _uses_in_a_block),
        ]


def _uses_in_a_block(original: Callable[..., Any]) -> Callable[..., Any]:
    """Whoever else asks for the driver may want only its facts, which need no context on GPU 0."""
    using = cuda.uses_gpu(original)
    return lambda self: (using if cuda.in_block() else original)(self)
