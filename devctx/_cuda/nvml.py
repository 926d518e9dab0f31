"""Which GPUs CUDA would see, asked of NVML, which does not start the CUDA driver."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .._base.loading import load

T = TypeVar("T")


class Gpu(NamedTuple):
    """What NVML knows of one GPU. ``number`` is in bus order, and is not CUDA's index."""

    number: int
    uuid: str
    partitioned: bool
    name: str


def ask(question: Callable[[Any], T]) -> T | None:
    """The answer, or None if NVML has none. NVML is shut down again, which keeps forks safe."""
    pynvml = load("pynvml")
    try:
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


@functools.cache
def gpus() -> list[Gpu] | None:
    """Every GPU in the machine, or None without NVML."""

    def gpu(nvml: Any, number: int) -> Gpu:
        handle = nvml.nvmlDeviceGetHandleByIndex(number)
        try:
            partitioned = bool(nvml.nvmlDeviceGetMigMode(handle)[0])
        except nvml.NVMLError:
            partitioned = False
        try:
            name = nvml.nvmlDeviceGetName(handle)
        except (nvml.NVMLError, UnicodeDecodeError):
            # Driver 555 gives no valid text under WSL 2:
            # https://github.com/gpuopenanalytics/pynvml/issues/53
            name = "NVIDIA GPU"
        return Gpu(number, nvml.nvmlDeviceGetUUID(handle), partitioned, name)

    return ask(lambda nvml: [gpu(nvml, i) for i in range(nvml.nvmlDeviceGetCount())])


def visible() -> list[Gpu] | None:
    """The GPUs that ``CUDA_VISIBLE_DEVICES`` lets through now, or None if NVML cannot tell."""
    return _visible(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.lru_cache(16)
def _visible(setting: str | None) -> list[Gpu] | None:
    """Apply a value of the variable. NVML cannot tell how CUDA numbers a GPU's MIG partitions."""
    installed = gpus()
    if installed is None or "MIG-" in (setting or ""):
        return None
    if setting is None:
        chosen = installed
    else:
        chosen = _choose(installed, setting)
    return None if any(gpu.partitioned for gpu in chosen) else chosen


def _choose(installed: list[Gpu], setting: str) -> list[Gpu]:
    """As CUDA reads the list: it ends at the first bad entry, and a repeat makes it empty."""
    chosen: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if number := re.match(r"\+?[0-9]{1,9}", entry):
            matches = [gpu for gpu in installed if gpu.number == int(number[0])]
        else:
            matches = [
                gpu for gpu in installed if entry[:4] == "GPU-" and gpu.uuid.startswith(entry)
            ]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen
