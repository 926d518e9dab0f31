"""The built-in kinds of device."""

from __future__ import annotations

from .._interfaces import Runtime
from .cuda import Cuda
from .simple import Cpu, Meta, Placeholder


def built_in() -> list[Runtime]:
    return [
        Cpu(),
        Cuda(),
        Meta(),
        Placeholder("mps", aliases=("metal",), bare=True, priority=50),
        Placeholder("xpu", priority=60),
        Placeholder("ipu", bare=True),
    ]
