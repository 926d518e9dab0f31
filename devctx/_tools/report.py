"""`info`: the devices, frameworks and plug-ins of this process, and what is wrong with them."""

from __future__ import annotations

from typing import Any

from .._base import availability, installed, private
from .._base.errors import InvalidDeviceError
from .._base.framework import Framework
from .._base.listings import too_old
from .._base.locations import GPU, Location
from .._base.registry import registry
from .._base.spelling import spell
from .._blocks.device import current_device
from .._blocks.stack import local
from . import machine
from .tables import Shown, Table


class Report(Shown, dict[str, Any]):
    """A dict that `json.dumps` takes, which prints, and shows in a notebook, as tables.

    `info` makes it, and its docstring has the keys. Showing it creates no context.

    Example:
        >>> print(devctx.info())
        devctx 0..., current device cpu...
    """

    def _parts(self) -> list[str | Table]:
        return [
            f"devctx {self['version']}, current device {self['current_device']}\n"
            f"{machine.hardware(self)}",
            list(map(_device_cells, self["devices"])),
            list(map(_framework_cells, self["frameworks"])),
            [{"plug-in": row["name"], "state": row["state"]} for row in self["plugins"]],
            "\n".join(f"! {problem}" for problem in self["problems"]),
        ]


def _device_cells(row: dict[str, Any]) -> dict[str, Any]:
    used, total = row["memory_used"] or 0, row["memory_total"]
    return {
        "device": row["device"],
        "name": row["name"],
        "memory in use": total and f"{used >> 20} of {total >> 20} MiB",
        "context": {True: "yes", False: "no"}.get(row["context"]),
    }


def _framework_cells(row: dict[str, Any]) -> dict[str, Any]:
    absence = "not imported" if row["version"] else "not installed"
    return {
        "framework": row["name"],
        "version": row["version"],
        "built for": ", ".join(row["built_for"]),
        "current device": row["device"] if row["imported"] else absence,
    }


def info() -> Report:
    """Report the machine, its devices, the frameworks and the plug-ins. It creates no context.

    NVML numbers GPUs in bus order. If they differ, set ``CUDA_DEVICE_ORDER=PCI_BUS_ID``, so that
    their names and memory go with CUDA's numbers.

    The result is a dict with these keys. What is unknown is None.

    - ``version``, ``python``, ``system``, ``processor``, ``current_device``: strings.
    - ``threads``: how many of the processor's threads the process may use.
    - ``driver`` and ``gpus``: the version of NVIDIA's driver, and the GPUs' names.
    - ``devices``: for each, ``device``, ``name``, ``memory_used`` and ``memory_total`` in bytes
      for all processes, and whether this process has a ``context``.
    - ``frameworks``: for each, ``name``, ``version``, ``built_for``, ``imported``, and the
      ``device`` where its new arrays go. None is imported to find out.
    - ``plugins``: for each, ``name``, and ``state``, which is ``ok`` or the fault.
    - ``problems``: sentences on a missing driver, hidden GPUs, a build that cannot use them,
      frameworks that disagree on the device, JAX holding most of a GPU, or code that makes
      blocks create their context on entry.

    Example:
        >>> devctx.info()["current_device"]
        'cpu'
    """
    registry.entry_points.load_all()
    report = Report(machine.facts())
    report.update(
        current_device=str(current_device()),
        devices=list(map(_device, availability.locations())),
        frameworks=list(map(_framework, registry.framework_names())),
        plugins=[
            {"name": name, "state": state} for name, state in registry.entry_points.states.items()
        ],
    )
    problems = [*registry.gpu.problems(), _bad_setting(), *private.fallbacks()]
    for row in report["frameworks"]:
        name = row["name"]
        problems += [too_old(name, row["version"] or ""), _disagreement(name, row["device"])]
        if report["gpus"] and (reason := _why_unable(name)):
            problems.append(f"{reason}.")
    report["problems"] = list(filter(None, problems))
    return report


def _device(where: Location) -> dict[str, Any]:
    """Return a device's row. The runtime describes it without creating a context."""
    runtime = registry.runtimes[where.kind]
    facts = runtime.describe(where.index)
    return {
        "device": spell(where),
        **{key: facts.get(key) for key in ("name", "memory_used", "memory_total")},
        "context": None if where.kind == "cpu" else bool(runtime.is_initialized(where.index)),
    }


def _framework(name: str) -> dict[str, Any]:
    """A framework's row. What it was built for is known without importing it."""
    build, adapter = registry.build(name), registry.libraries.get(name)
    built_for = list(getattr(adapter, "kinds", ()))
    if build:
        kinds = sorted(build.kinds.keys() - {"cpu", "meta"}) or ["cpu"]
        built_for = [f"{kind} {build.kinds[kind] or ''}".strip() for kind in kinds]
    where = adapter.current() if isinstance(adapter, Framework) else None
    return {
        "name": name,
        "version": machine.version_of(name),
        "built_for": built_for,
        "imported": adapter is not None,
        "device": where and spell(where),
    }


def _bad_setting() -> str | None:
    """What is wrong with DEVCTX_DEVICE, which would otherwise show only when ``auto`` is used."""
    try:
        installed.chosen_for_auto()
    except InvalidDeviceError as error:
        return str(error)
    return None


def _why_unable(name: str) -> str | None:
    """Why a framework cannot use a GPU, as a clause."""
    adapter, build = registry.libraries.get(name), registry.build(name)
    if isinstance(adapter, Framework):
        return adapter.lacks(GPU) if GPU in adapter.kinds else None
    if build is None or name == "numpy":
        return None
    if GPU in build.kinds:
        return registry.gpu.cannot_run(name, build.kinds[GPU])
    return f"{name} {build.version} is a CPU-only build"


def _disagreement(name: str, device: str | None) -> str | None:
    """Whether a framework would put a new array somewhere other than on the block's device."""
    here = current_device()
    # To most frameworks, cpu:N is the plain CPU.
    agrees = device in (None, here) or device == here.kind == "cpu"
    if local.stack.innermost() and not agrees and here.supports(name):
        return f"{name} disagrees with devctx: {device}, not {here}."
    return None
