"""The UUID, memory and compute mode of each GPU, as NVML has them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from .nvml import ask, gpus, visible

T = TypeVar("T")
_PROHIBITED, _EXCLUSIVE_PROCESS = 2, 3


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
    """As `ask`, for a question that also takes the handle of the GPU with this UUID."""
    numbers = [gpu.number for gpu in gpus() or () if gpu.uuid == uuid]
    if not numbers:
        return None
    return ask(lambda nvml: question(nvml, nvml.nvmlDeviceGetHandleByIndex(numbers[0])))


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
    facts: dict[str, object] = {"driver": ask(lambda nvml: nvml.nvmlSystemGetDriverVersion())}
    for gpu in (visible() or [])[index : index + 1]:
        facts["name"] = gpu.name
        if memory := _memory(gpu.uuid):
            facts.update(memory_used=memory.used, memory_total=memory.total)
    return facts
