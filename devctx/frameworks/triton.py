"""Triton. It asks its active driver for the current GPU before it loads or launches a kernel."""

from __future__ import annotations

from .. import cuda
from ..plugin import private


class Adapter(cuda.Library):
    api_version = 1
    name = module = "triton"

    def hooks(self) -> list[cuda.Hook] | None:
        drivers = private("triton.runtime:driver")
        if not isinstance(getattr(type(drivers), "active", None), property):
            return None
        return [cuda.Hook(type(drivers), "active", cuda.uses_gpu)]
