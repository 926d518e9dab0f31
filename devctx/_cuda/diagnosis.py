"""Sentences on why a GPU is missing, and on what keeps blocks from doing all that they promise."""

from __future__ import annotations

import os

from .._base.library import installed_version
from . import driver, nvml
from .libraries import cuda_libraries
from .shared_objects import shared_objects
from .switch import local


def has_amd_gpus() -> bool:
    """Whether ROCm's kernel driver is loaded. It is for a processor's own graphics too."""
    return os.path.exists("/dev/kfd")


def why_missing(visible: int) -> str | None:
    """Why there are no more GPUs, unless the machine simply has no more."""
    if driver.Fork.too_late:
        return driver.FORKED
    if not driver.api():
        if nvml.gpus() is None and has_amd_gpus():
            return (
                "no NVIDIA driver is installed, and for AMD's GPUs devctx needs a ROCm build of "
                "torch or CuPy"
            )
        if nvml.gpus() is None:
            return "no NVIDIA driver is installed"
        if installed_version("cuda-bindings") is None:
            return "devctx needs cuda-bindings, which exists for x86-64 and ARM only"
        return "the NVIDIA driver's CUDA library cannot be loaded, though its NVML can"
    if hidden := _hidden(visible):
        return driver.Start.failure or hidden
    if visible:
        return None
    return driver.Start.failure or "the NVIDIA driver found no GPU"


def problems(visible: int) -> list[str]:
    """Return the sentences that `devctx.info` has for a machine with usable GPUs."""
    cuda_libraries.update(start=False)
    if hidden := _hidden(visible):
        found = [f"Some GPUs are hidden: {hidden}."]
    else:
        found = []
    for name in cuda_libraries.unhooked:
        found.append(
            f"{name} is imported, and devctx has no hooks for it, so a GPU block creates its "
            "context on entry."
        )
    for path in shared_objects.unhooked():
        found.append(
            f"{path} is loaded, and has CUDA code that devctx has no hooks for, so a GPU block "
            "creates its context on entry."
        )
    for name, reason in cuda_libraries.broken.items():
        found.append(
            f"{name} cannot be hooked ({reason}), so a GPU block creates a context on entry, "
            "and one on the earlier GPU on exit."
        )
    for library in cuda_libraries.with_method("problems"):
        found += library.problems()
    return found + _disagreements()


def _disagreements() -> list[str]:
    """Whether a library that keeps a GPU of its own has another than the driver has."""
    if local.switch.wanted is not None:
        return []
    real, found = driver.current() or 0, []
    followers = [
        x.name
        for x in cuda_libraries.libraries
        if x.follows and x.name not in cuda_libraries.started
    ]
    for name, own in cuda_libraries.started.items():
        if followers and own.get() != real:
            others = ", ".join(f"{each} says {real}" for each in followers)
            found.append(
                f"The frameworks disagree on the current GPU: {others}, {name} says {own.get()}."
            )
    return found


def _hidden(visible: int) -> str | None:
    """Why only this many GPUs are visible, if the machine has more."""
    installed, setting = nvml.gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed and setting is not None and visible < len(installed):
        return f"CUDA_VISIBLE_DEVICES={setting!r} shows {visible} of {len(installed)} GPUs"
    return None
