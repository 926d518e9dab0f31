"""`info`: the devices, frameworks and plug-ins of this process, and what is wrong with them."""

from __future__ import annotations

import sys
from typing import Any

from . import _availability, _registry, _scope
from ._device import current_device, locate
from ._interfaces import Location
from ._spelling import spell
from .runtimes import cuda
from .runtimes.cuda import deferral

Table = tuple[list[str], list[list[str]]]  # a header and rows


class Report(dict[str, Any]):
    """A dict that `json.dumps` takes, which prints, and shows in a notebook, as tables."""

    def _tables(self) -> list[Table]:
        devices = [
            [row["device"], row["name"] or "", _memory(row), _CONTEXT[row["context"]]]
            for row in self["devices"]
        ]
        frameworks = [
            [
                row["name"],
                row["version"] or ("" if row["imported"] else "not installed"),
                ", ".join(row["built_for"]),
                row["device"] or ("" if row["imported"] or not row["version"] else "not imported"),
            ]
            for row in self["frameworks"]
        ]
        tables: list[Table] = [
            (["device", "name", "memory in use", "context"], devices),
            (["framework", "version", "built for", "current device"], frameworks),
            (["plug-in", "state"], [list(row.values()) for row in self["plugins"]]),
        ]
        return [table for table in tables if table[1]]

    def _title(self) -> str:
        return f"devctx {self['version']}, current device {self['current_device']}"

    def __repr__(self) -> str:
        lines = [self._title()]
        for header, rows in self._tables():
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            lines.append("")
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
        if self["problems"]:
            lines += ["", *(f"! {problem}" for problem in self["problems"])]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        import html

        def row(tag: str, cells: list[str]) -> str:
            opening = f'<{tag} style="text-align:left">'
            return "<tr>" + "".join(f"{opening}{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        parts = [f"<p><b>{html.escape(self._title())}</b></p>"]
        for header, rows in self._tables():
            body = "".join(row("td", cells) for cells in rows)
            parts.append(f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>")
        if self["problems"]:
            items = "".join(f"<li>{html.escape(problem)}</li>" for problem in self["problems"])
            parts.append(f"<ul>{items}</ul>")
        return "".join(parts)


_CONTEXT = {True: "yes", False: "no", None: ""}


def _memory(row: dict[str, Any]) -> str:
    if row["memory_total"] is None:
        return ""
    return f"{(row['memory_used'] or 0) >> 20} of {row['memory_total'] >> 20} MiB"


def info() -> Report:
    """Report devices, memory, contexts, frameworks and plug-ins. It creates no context."""
    _registry.read_entry_points()
    return Report(
        version=sys.modules["devctx"].__version__,
        current_device=str(current_device()),
        devices=list(map(_device, _availability.locations())),
        frameworks=list(map(_framework, _registry.known())),
        plugins=[{"name": name, "state": state} for name, state in _registry.plugins.items()],
        problems=_unusable() + _disagreements(),
    )


def _device(where: Location) -> dict[str, Any]:
    runtime = _registry.runtimes[where.kind]
    facts = runtime.describe(where.index)
    return {
        "device": spell(where),
        **{key: facts.get(key) for key in ("name", "memory_used", "memory_total")},
        "context": None if where.kind == "cpu" else bool(runtime.is_initialized(where.index)),
    }


def _framework(name: str) -> dict[str, Any]:
    build, adapter = _registry.build(name), _registry.frameworks.get(name)
    module = sys.modules.get(_registry.known()[name].module)
    version = getattr(module, "__version__", None) or (build and build.version)
    kinds = (
        sorted(build.accelerators) or ["cpu"] if build else list(adapter.kinds if adapter else ())
    )
    where = adapter and adapter.current()
    return {
        "name": name,
        "version": version and str(version),
        "built_for": [
            f"cuda {build.cuda}" if k == "cuda" and build and build.cuda else k for k in kinds
        ],
        "imported": adapter is not None,
        "device": where and spell(where),
    }


def _unusable() -> list[str]:
    """Why there is no GPU, or fewer than there might be, and which frameworks cannot use one."""
    runtime = _registry.runtimes["cuda"]
    count = runtime.count() or 0
    problems = []
    if not count:
        problems.append(f"No GPU is usable: {runtime.why_missing(0)}.")
    elif reason := cuda.hidden(count):
        problems.append(f"Some GPUs are hidden: {reason}.")
    for name in _registry.known():
        adapter, build = _registry.frameworks.get(name), _registry.build(name)
        if adapter:
            problems += [f"{each}." for each in _availability.lacking("cuda", [adapter])]
        elif build and "cuda" in build.accelerators:
            problems += [f"{each}." for each in [cuda.too_new(name, build.cuda)] if each]
        elif build and name != _registry.runtimes["cpu"].array_framework:
            problems.append(f"{name} {build.version} is a CPU-only build.")
    return problems


def _disagreements() -> list[str]:
    problems = []
    if _scope.thread.frames:
        here = locate(current_device())
        for each in _registry.loaded():
            able = here.kind in each.kinds and not each.lacks(here.kind)
            where = each.current() if able else None
            if (
                where
                and where != here
                and not (where.kind == here.kind == "cpu" and not where.index)
            ):
                problems.append(
                    f"{each.name} disagrees with devctx: {spell(where)}, not {spell(here)}."
                )
    follower = deferral.current_without_clients() if len(deferral.clients) > 1 else None
    gpus = {c.name: follower if c.gpu() is None else c.gpu() for c in deferral.clients}
    if follower is not None and len(set(gpus.values())) > 1:
        said = ", ".join(f"{name} says {index}" for name, index in gpus.items())
        problems.append(f"The frameworks disagree on the current GPU: {said}.")
    return problems
