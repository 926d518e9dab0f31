"""``python -m devctx check``: the conformance suites and a few trials, each in a new process."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._base.registry import registry
from .._tools import machine, tables
from . import trials

_TIMEOUT = 120


def _try(trial: list[str]) -> dict[str, Any]:
    """Run a function of `trials` on some frameworks in a new process, and return its row."""
    name, *frameworks = trial
    command = [sys.executable, "-m", trials.__name__, *trial]
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, timeout=_TIMEOUT, errors="replace"
        )
        _, has_verdict, verdict = done.stdout.rpartition("verdict:")
        if has_verdict and not done.returncode:
            result, detail = json.loads(verdict.splitlines()[0])
        else:
            result, detail = (
                "FAILED",
                f"it ended with status {done.returncode}: {done.stderr[-500:]}",
            )
    except subprocess.TimeoutExpired as error:
        result, detail = "FAILED", str(error)
    return {
        "result": result,
        "frameworks": " + ".join(frameworks) or "devctx",
        "promise": getattr(trials, name).__doc__,
        "detail": detail,
    }


def run() -> dict[str, Any]:
    """Every trial's result, with the facts of the machine."""
    installed = list(filter(registry.build, registry.framework_names()))
    chosen = [
        ["is_thin"],
        ["is_thin", "jax"],
        ["blocks"],
        *(["conformance", name] for name in installed),
        ["share_a_gpu", "torch", "cupy"],
        *(["bridges", *pair] for pair in itertools.combinations(["torch", "jax", "paddle"], 2)),
    ]
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        checks = list(pool.map(_try, chosen))
    is_ok = all(each["result"] != "FAILED" for each in checks)
    return machine.facts(installed) | {"checks": checks, "ok": is_ok}


def as_text(found: dict[str, Any]) -> str:
    """Return the result of `run` as a table that can be pasted into a report."""
    rows = found["checks"]
    table = tables.as_text([row | {"detail": None} for row in rows])
    notes = ["{result} ({frameworks}): {detail}".format(**row) for row in rows if row["detail"]]
    counts = Counter(row["result"] for row in rows)
    total = ", ".join(f"{count} {result}" for result, count in counts.items())
    return "\n".join([machine.describe(found), "", table, "", *notes, total])
