"""Which GPUs CUDA would see, asked of NVML, which does not start the CUDA driver."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
_PROHIBITED, _EXCLUSIVE_PROCESS = 2, 3


class Gpu(NamedTuple):
    """What NVML knows of one GPU. ``number`` is in bus order, and is not CUDA's index."""

    number: int
    uuid: str
    partitioned: bool
    name: str


def _ask(question: Callable[[Any], T]) -> T | None:
    """The answer, or None if NVML has none. NVML is shut down again, which keeps forks safe."""
    import pynvml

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

    return _ask(lambda nvml: [gpu(nvml, i) for i in range(nvml.nvmlDeviceGetCount())])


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


def uuids_in_cudas_order() -> list[str] | None:
    """The visible GPUs' UUIDs, or None if only the driver can tell which has which index.

    NVML numbers GPUs in the order of the bus, and CUDA by default puts the fastest first.
    """
    shown = visible()
    alike = len({gpu.name for gpu in gpus() or ()}) <= 1
    in_order = alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if shown is not None and in_order:
        return [gpu.uuid for gpu in shown]
    return None


def _ask_of(uuid: str, question: Callable[[Any, Any], T]) -> T | None:
    """As `_ask`, for a question that also takes the handle of the GPU with this UUID."""
    numbers = [gpu.number for gpu in gpus() or () if gpu.uuid == uuid]
    if not numbers:
        return None
    return _ask(lambda nvml: question(nvml, nvml.nvmlDeviceGetHandleByIndex(numbers[0])))


def _memory(uuid: str) -> Any:
    return _ask_of(uuid, lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu))


def free_memory(uuid: str) -> int:
    """The bytes that no process has taken, or 0 if NVML cannot tell."""
    return getattr(_memory(uuid), "free", 0)


def refuses(uuid: str) -> bool:
    """Whether its compute mode allows no further context."""

    def question(nvml: Any, gpu: Any) -> bool:
        mode = nvml.nvmlDeviceGetComputeMode(gpu)
        if mode == _EXCLUSIVE_PROCESS:
            return bool(nvml.nvmlDeviceGetComputeRunningProcesses(gpu))
        return bool(mode == _PROHIBITED)

    return bool(_ask_of(uuid, question))


def describe(index: int) -> dict[str, object]:
    """The driver's version, and a visible GPU's name and memory, as far as NVML can tell."""
    facts: dict[str, object] = {"driver": _ask(lambda nvml: nvml.nvmlSystemGetDriverVersion())}
    for gpu in (visible() or [])[index : index + 1]:
        facts["name"] = gpu.name
        if memory := _memory(gpu.uuid):
            facts.update(memory_used=memory.used, memory_total=memory.total)
    return facts
