"""The facts of this machine that a report or a table of timings needs."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._base import availability
from .._base.locations import GPU
from .._base.registry import registry


def facts(frameworks: Iterable[str] = ()) -> dict[str, Any]:
    """Return them, with these frameworks' versions, as values that `json.dumps` takes."""
    processor, threads = platform.processor() or platform.machine(), os.cpu_count()
    with suppress(OSError, IndexError):  # Linux knows better.
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        threads = len(os.sched_getaffinity(0))
    gpus = [registry.gpu.describe(index) for _, index in availability.locations([GPU])]
    return {
        "version": sys.modules["devctx"].__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": processor,
        "threads": threads,
        "driver": registry.gpu.describe(0).get("driver"),
        "gpus": [each.get("name", "GPU") for each in gpus],
        "frameworks": {name: version_of(name) for name in frameworks},
    }


def version_of(name: str) -> str | None:
    """Return a framework's version, if it is installed. It is not imported to find out."""
    module = sys.modules.get(registry.listings[name].module)
    version = getattr(module, "__version__", None) or getattr(registry.build(name), "version", None)
    return version and str(version)


def hardware(found: dict[str, Any]) -> str:
    """Return a line on the processor and the GPUs."""
    parts = [f"{found['processor']}, {found['threads']} threads"]
    parts += [f"{count} x {name}" for name, count in Counter(found["gpus"]).items()]
    if found["driver"]:
        parts.append(f"driver {found['driver']}")
    return ", ".join(parts)


def describe(found: dict[str, Any]) -> str:
    """Return that line, and one on the system and the versions."""
    versions = {"Python": found["python"], "devctx": found["version"], **found["frameworks"]}
    software = ", ".join(f"{name} {number}" for name, number in versions.items())
    return f"{hardware(found)}\n{found['system']}, {software}"
