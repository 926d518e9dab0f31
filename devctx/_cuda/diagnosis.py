"""Sentences on why a GPU is missing, and on what keeps blocks from doing all that they promise."""

from __future__ import annotations

import os
from collections.abc import Iterator

from .._base.library import installed_version
from . import driver, nvml
from .libraries import cuda_libraries
from .shared_objects import shared_objects
from .switch import local

_ON_ENTRY = "so a GPU block creates its context on entry"


def try_the_driver() -> None:
    """Start it, which is the only way to find out whether it works."""
    if driver.api() and not (driver.Fork.too_late or driver.count() or driver.Start.failure):
        if nvml.visible():
            driver.Start.failure = "the NVIDIA driver found no GPU, though NVML lists some"


def why_missing(visible: int | None) -> str:
    """Return why there are no more GPUs, as a clause."""
    if driver.Fork.too_late:
        return driver.FORKED
    if not driver.api():
        if nvml.gpus() is None:
            amd = ", and for AMD's GPUs devctx needs a ROCm build of torch or CuPy"
            return f"no NVIDIA driver is installed{amd if driver.has_amd_gpus() else ''}"
        if installed_version("cuda-bindings") is None:
            return "devctx needs cuda-bindings, which exists for x86-64 and ARM only"
        return "the NVIDIA driver's CUDA library cannot be loaded, though its NVML can"
    if reason := driver.Start.failure or _hidden(visible or 0):
        return reason
    if visible:
        return f"this machine has {visible} GPU{'s' if visible > 1 else ''}"
    return "the NVIDIA driver found no GPU"


def problems(visible: int | None) -> Iterator[str]:
    """Yield the sentences for `devctx.info`, given how many GPUs are visible."""
    if not visible:
        yield f"No GPU is usable: {why_missing(visible)}."
        return
    cuda_libraries.update(start=False)
    if hidden := _hidden(visible):
        yield f"Some GPUs are hidden: {hidden}."
    for name in cuda_libraries.unhooked:
        yield f"{name} is imported, and devctx has no hooks for it, {_ON_ENTRY}."
    for path in shared_objects.unhooked():
        yield f"{path} is loaded, and has CUDA code that devctx has no hooks for, {_ON_ENTRY}."
    for name, reason in cuda_libraries.broken.items():
        yield f"{name} cannot be hooked ({reason}), {_ON_ENTRY}, and the earlier GPU's on exit."
    for library in cuda_libraries.with_method("problems"):
        yield from library.problems()
    # A library that keeps a GPU of its own may have another than the driver has.
    real, keepers = driver.current() or 0, cuda_libraries.started
    followers = [x.name for x in cuda_libraries.libraries if x.follows and x.name not in keepers]
    for name, own in keepers.items():
        if followers and local.switch.wanted is None and own.get() != real:
            others = ", ".join(f"{each} says {real}" for each in followers)
            yield f"The frameworks disagree on the current GPU: {others}, {name} says {own.get()}."


def _hidden(visible: int) -> str | None:
    """Why only this many GPUs are visible, if the machine has more."""
    installed, setting = nvml.gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed and setting is not None and visible < len(installed):
        return f"CUDA_VISIBLE_DEVICES={setting!r} shows {visible} of {len(installed)} GPUs"
    return None
