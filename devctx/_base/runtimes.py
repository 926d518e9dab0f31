"""The built-in kinds of device."""

from __future__ import annotations

from .._cuda.runtime import CUDA, Cuda
from .runtime import Runtime
from .simple_runtimes import Cpu, Meta, Placeholder

__all__ = ["Placeholder", "built_in"]


def built_in() -> tuple[Cuda, list[Runtime]]:
    """The runtime that a bare number means, and all of them."""
    return CUDA, [
        Cpu(),
        CUDA,
        Meta(),
        Placeholder("mps", aliases=("metal",), bare=True, priority=50),
        Placeholder("xpu", priority=60),
        Placeholder("ipu", bare=True),
    ]
