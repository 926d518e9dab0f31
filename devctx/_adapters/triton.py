"""Triton. It asks its active driver for the current GPU before it loads or launches a kernel."""

from __future__ import annotations

import os

from .. import cuda
from .._base.loading import loading
from .._base.private import confirm, require_private_apis
from .._cuda.wrappers import is_in_a_block, only_if


class Adapter(cuda.Library):
    """Triton as a library without arrays. It launches its kernels on torch's GPU and stream."""

    api_version = 1
    name = module = "triton"

    def hooks(self) -> list[cuda.Hook]:
        require_private_apis()
        with loading:
            from triton import JITFunction
            from triton.compiler import CompiledKernel
            from triton.runtime import driver

        confirm(isinstance(type(driver).active, property), "its active driver is not a property")
        # Whoever else asks for the driver may want only its facts, which need no context on GPU 0.
        uses_in_a_block = only_if(is_in_a_block, cuda.uses_gpu)
        return [
            cuda.Hook(JITFunction, "run preload", cuda.uses_gpu),
            cuda.Hook(CompiledKernel, "_init_handles __getitem__", cuda.uses_gpu),
            cuda.Hook(type(driver), "active", uses_in_a_block, reached_by=lambda: driver.active),
        ]

    def helpers(self) -> list[str]:
        """Triton compiles its own module for the driver, and its launchers, into its cache."""
        with loading:
            from triton import knobs

        return [os.path.join(os.path.normpath(knobs.cache.dir), "")]
