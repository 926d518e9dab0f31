"""NVIDIA GPUs, and AMD ones, which the ROCm builds of the frameworks also call ``cuda``."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..._interfaces import ANY, Runtime
from . import deferral, driver, nvml


class Cuda(Runtime):
    api_version = 1
    kind = "cuda"
    aliases = ("gpu", "dcu")
    default_index = ANY
    dlpack_types = (2, 10)
    array_framework = "cupy"
    priority = 100

    select = staticmethod(deferral.select)
    current = staticmethod(deferral.current)

    def count(self) -> int | None:
        if driver.forked:
            return 0
        if rocm := deferral.rocm_client():
            return rocm.count()
        # Once the driver has started, it no longer reads CUDA_VISIBLE_DEVICES.
        if not driver.started() and (visible := nvml.visible()) is not None:
            return len(visible)
        if driver.present():
            return driver.count()  # MIG, or no NVML: there is no way but to start the driver
        return None if os.path.exists("/dev/kfd") else 0

    def is_initialized(self, index: int) -> bool:
        if rocm := deferral.rocm_client():
            return rocm.started()
        return driver.has_context(index)

    def activate(self, index: int) -> None:
        deferral.visit(index)()

    def synchronize(self, index: int) -> None:
        if rocm := deferral.rocm_client():
            rocm.synchronize(index)
        else:
            driver.synchronize(index)

    def why_missing(self, index: int) -> str:
        if driver.forked:
            return (
                "this process was forked after the CUDA driver had started "
                "(use the 'spawn' start method, or fork before the first allocation)"
            )
        visible = self.count() or 0
        if nvml.gpus() is None and not visible and not driver.present():
            return "no NVIDIA driver is installed"
        if reason := hidden(visible):
            return reason
        if not visible:
            return "the NVIDIA driver found no GPU"
        return f"this machine has {visible} GPU{'s' * (visible > 1)}"

    def describe(self, index: int) -> Mapping[str, object]:
        return nvml.describe(index)


def hidden(visible: int) -> str | None:
    """Why only this many GPUs are visible, if the machine has more."""
    installed, setting = nvml.gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed and setting is not None and visible < len(installed):
        return f"CUDA_VISIBLE_DEVICES={setting!r} shows {visible} of {len(installed)} GPUs"
    return None


def too_new(framework: str, cuda: int | None) -> str | None:
    """Why the driver cannot run a framework that was built for this major version of CUDA."""
    newest = driver.version()
    if cuda and newest and cuda > newest:
        return f"{framework} is built for CUDA {cuda}, and the driver runs CUDA {newest} at most"
    return None
