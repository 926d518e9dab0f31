"""``python -m devctx check``: trying the promises on this machine, each in a process of its own."""

from __future__ import annotations

import itertools
import json
import os
import platform
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._base.locations import GPU
from .._base.registry import registry
from .._tools import tables
from .._tools.report import info

_TIMEOUT = 120
_WITH_GRADIENTS = ("torch", "jax", "paddle")


def _trials() -> Iterator[tuple[str, str, list[str]]]:
    """Yield each trial's promise, its function in `trials`, and that function's frameworks."""
    yield "imports no framework and starts no driver", "is_thin", []
    for name in registry.framework_names():
        if registry.listings[name].build:
            if name not in ("numpy", "mlx"):  # These cannot use a CUDA GPU.
                yield "an empty block starts nothing", "starts_nothing", [name]
                yield "arrays and contexts only on the block's GPU", "keeps_to_its_gpu", [name]
            yield "exchange gives right values, in stream order", "conforms", [name]
    yield "all agree on the GPU, and share memory", "share_a_gpu", ["torch", "cupy"]
    yield "a copy between GPUs touches no third", "copies_between_gpus", ["torch"]
    for pair in itertools.combinations(_WITH_GRADIENTS, 2):
        yield "gradients cross a bridge", "bridges", list(pair)


def _try(function: str, frameworks: list[str], installed: list[str]) -> tuple[str, str]:
    """Run one trial in a new process, and return its result and the reason for that."""
    if absent := [name for name in frameworks if name not in installed]:
        return "not tried", f"{absent[0]} is not installed"
    command = [sys.executable, "-m", "devctx.testing.trials", function, *frameworks]
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | dict(os.environ)
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, timeout=_TIMEOUT, text=True, errors="replace"
        )
    except subprocess.TimeoutExpired:
        return "FAILED", f"it did not end within {_TIMEOUT} seconds"
    verdicts = [line for line in done.stdout.splitlines() if line.startswith('["devctx", ')]
    if done.returncode or not verdicts:
        last = done.stderr.strip().rpartition("\n")[2]
        return "FAILED", f"its process ended with status {done.returncode}: {last}"
    _, result, detail = json.loads(verdicts[-1])
    return result, detail


def run() -> dict[str, Any]:
    """Every trial's result, with the facts of the machine."""
    report = info()
    versions = {row["name"]: row["version"] for row in report["frameworks"] if row["version"]}
    gpus = [row for row in report["devices"] if row["device"].startswith(GPU)]
    trials = list(_trials())
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        outcomes = pool.map(lambda trial: _try(trial[1], trial[2], [*versions]), trials)
    checks = [
        {"promise": promise, "frameworks": names, "result": result, "detail": detail}
        for (promise, _, names), (result, detail) in zip(trials, outcomes, strict=True)
    ]
    return {
        "version": report["version"],
        "python": platform.python_version(),
        "system": platform.platform(),
        "gpus": [row["name"] or row["device"] for row in gpus],
        "frameworks": versions,
        "checks": checks,
        "ok": all(each["result"] != "FAILED" for each in checks),
    }


def as_text(found: dict[str, Any]) -> str:
    """Return the result of `run` as a table that can be pasted into a report."""
    rows = [["result", "frameworks", "promise"]]
    notes: dict[tuple[str, str], list[str]] = {}
    for each in found["checks"]:
        who = " + ".join(each["frameworks"]) or "devctx"
        rows.append([each["result"], who, each["promise"]])
        if each["detail"]:
            notes.setdefault((each["result"], each["detail"]), []).append(who)
    gpus = [f"{count} x {name}" for name, count in Counter(found["gpus"]).items()]
    frameworks = [f"{name} {version}" for name, version in found["frameworks"].items()]
    lines = [
        f"devctx {found['version']}, Python {found['python']}, {found['system']}",
        f"GPUs: {', '.join(gpus) or 'none'}",
        f"Frameworks: {', '.join(frameworks) or 'none'}",
        "",
        tables.as_text(rows),
        "",
    ]
    for (result, why), names in notes.items():
        lines.append(f"{result} ({', '.join(dict.fromkeys(names))}): {why}")
    counts = Counter(each["result"] for each in found["checks"])
    lines.append(", ".join(f"{counts[x]} {x.lower()}" for x in ("passed", "FAILED", "not tried")))
    return "\n".join(lines)
