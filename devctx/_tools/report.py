"""`info`: the devices, frameworks and plug-ins of this process, and what is wrong with them."""

from __future__ import annotations

import html
import sys
from typing import Any

from .._base import availability, private
from .._base.availability import locate
from .._base.errors import InvalidDeviceError
from .._base.framework import Framework
from .._base.library import Build
from .._base.listings import too_old
from .._base.locations import Location
from .._base.registry import registry
from .._base.spelling import spell
from .._blocks.device import current_device
from .._blocks.stack import local
from . import tables

#: A header and rows.
Table = tuple[list[str], list[list[str]]]


class Report(dict[str, Any]):
    """A dict that `json.dumps` takes, which prints, and shows in a notebook, as tables.

    `info` makes it. Showing it creates no context.

    Example:
        >>> list(devctx.info())
        ['version', 'current_device', 'devices', 'frameworks', 'plugins', 'problems']
    """

    def _tables(self) -> list[Table]:
        """Return the tables of devices, frameworks and plug-ins, less any that is empty."""
        devices = [
            [row["device"], row["name"] or "", _memory(row), _CONTEXT[row["context"]]]
            for row in self["devices"]
        ]
        found: list[Table] = [
            (["device", "name", "memory in use", "context"], devices),
            (
                ["framework", "version", "built for", "current device"],
                [_framework_cells(row) for row in self["frameworks"]],
            ),
            (["plug-in", "state"], [list(row.values()) for row in self["plugins"]]),
        ]
        return [(header, rows) for header, rows in found if rows]

    def _title(self) -> str:
        return f"devctx {self['version']}, current device {self['current_device']}"

    def __repr__(self) -> str:
        lines = [self._title()]
        for header, rows in self._tables():
            lines += ["", tables.as_text([header, *rows])]
        if self["problems"]:
            lines += ["", *(f"! {problem}" for problem in self["problems"])]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{html.escape(self._title())}</b></p>"]
        parts += [tables.as_html([header, *rows]) for header, rows in self._tables()]
        if self["problems"]:
            items = "".join(f"<li>{html.escape(problem)}</li>" for problem in self["problems"])
            parts.append(f"<ul>{items}</ul>")
        return "".join(parts)


_CONTEXT = {True: "yes", False: "no", None: ""}


def _framework_cells(row: dict[str, Any]) -> list[str]:
    version, device = row["version"] or "", row["device"] or ""
    if not row["imported"]:
        if version:
            device = "not imported"
        else:
            version = "not installed"
    return [row["name"], version, ", ".join(row["built_for"]), device]


def _memory(row: dict[str, Any]) -> str:
    if row["memory_total"] is None:
        return ""
    return f"{(row['memory_used'] or 0) >> 20} of {row['memory_total'] >> 20} MiB"


def info() -> Report:
    """Report devices, memory, contexts, frameworks and plug-ins. It creates no context.

    Example:
        >>> devctx.info()["current_device"]
        'cpu'
    """
    registry.entry_points.load_all()
    registry.imported()
    return Report(
        version=sys.modules["devctx"].__version__,
        current_device=str(current_device()),
        devices=list(map(_device, availability.locations())),
        frameworks=list(map(_framework, registry.framework_names())),
        plugins=[
            {"name": name, "state": state} for name, state in registry.entry_points.states.items()
        ],
        problems=[
            *registry.gpu.problems(),
            *_bad_setting(),
            *_unable(),
            *_too_old(),
            *_disagreements(),
            *private.fallbacks(),
        ],
    )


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
    module = sys.modules.get(registry.listings[name].module)
    version = getattr(module, "__version__", None)
    if build:
        version = version or build.version
        built_for = _accelerators(build) or ["cpu"]
    else:
        built_for = list(getattr(adapter, "kinds", ()))
    where = None
    if isinstance(adapter, Framework):
        where = adapter.current()
    return {
        "name": name,
        "version": version and str(version),
        "built_for": built_for,
        "imported": adapter is not None,
        "device": where and spell(where),
    }


def _accelerators(build: Build) -> list[str]:
    """Return the kinds that a build is for, each with its toolkit's version if that is known."""
    kinds = sorted(build.kinds.keys() - {"cpu", "meta"})
    return [f"{kind} {build.kinds[kind]}" if build.kinds[kind] else kind for kind in kinds]


def _bad_setting() -> list[str]:
    """What is wrong with DEVCTX_DEVICE, which would otherwise show only when ``auto`` is used."""
    try:
        availability.chosen_for_auto()
    except InvalidDeviceError as error:
        return [str(error)]
    return []


def _unable() -> list[str]:
    """Which frameworks cannot use a GPU."""
    gpu, reasons = registry.gpu, []
    for name in registry.framework_names():
        adapter, build = registry.libraries.get(name), registry.build(name)
        if isinstance(adapter, Framework):
            reasons += availability.reasons_unable(gpu.kind, [adapter])
        elif build and gpu.kind in build.kinds:
            reasons += filter(None, [gpu.cannot_run(name, build.kinds[gpu.kind])])
        elif build and name != registry.runtimes["cpu"].array_framework:
            reasons.append(f"{name} {build.version} is a CPU-only build")
    return [f"{reason}." for reason in reasons]


def _too_old() -> list[str]:
    """Which of the installed frameworks devctx does not support."""
    builds = {name: registry.build(name) for name in registry.framework_names()}
    messages = [too_old(name, build.version) for name, build in builds.items() if build]
    return list(filter(None, messages))


def _disagreements() -> list[str]:
    """Which frameworks would put a new array somewhere other than on the block's device."""
    if not local.stack.innermost():
        return []
    here, problems = locate(current_device()), []
    for each in registry.frameworks():
        where = None
        if availability.can_use(each, here.kind):
            where = each.current()
        plain_cpu = where and where.kind == here.kind == "cpu" and not where.index
        if where and where != here and not plain_cpu:
            problems.append(
                f"{each.name} disagrees with devctx: {spell(where)}, not {spell(here)}."
            )
    return problems
