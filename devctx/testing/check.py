"""``python -m devctx check``: the conformance suites and a few trials, each in a new process."""

from __future__ import annotations

import itertools
import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._base.registry import registry
from .._tools import machine, tables

_TIMEOUT = 120
#: What each function of `trials` shows.
_PROMISES = {
    "is_thin": "an empty block starts and imports nothing",
    "blocks": "the suite for the CUDA runtime: blocks and contexts",
    "conformance": "its suites: placement, exchange, and stream order on a GPU",
    "share_a_gpu": "they share memory, and a copy touches no third GPU",
    "bridges": "gradients cross a bridge",
}


def _try(trial: str, *frameworks: str) -> dict[str, Any]:
    """Run one trial in a new process, and return its row."""
    command = [sys.executable, "-m", "devctx.testing.trials", trial, *frameworks]
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    try:
        done = subprocess.run(command, env=env, capture_output=True, timeout=_TIMEOUT)
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        result, detail = "FAILED", f"its process ended with status {done.returncode}: {last_words}"
        if not done.returncode and (verdict := re.search(b"verdict: (.*)", done.stdout)):
            result, detail = json.loads(verdict[1])
    except subprocess.TimeoutExpired as error:
        result, detail = "FAILED", str(error)
    promise = _PROMISES[trial]
    return {"promise": promise, "frameworks": frameworks, "result": result, "detail": detail}


def run() -> dict[str, Any]:
    """Every trial's result, with the facts of the machine."""
    installed = list(filter(registry.build, registry.framework_names()))
    trials = [
        ("is_thin",),
        ("is_thin", "jax"),
        ("blocks",),
        *(("conformance", name) for name in installed),
        ("share_a_gpu", "torch", "cupy"),
        *(("bridges", *pair) for pair in itertools.combinations(["torch", "jax", "paddle"], 2)),
    ]
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        checks = list(pool.map(lambda trial: _try(*trial), trials))
    return machine.facts() | {
        "frameworks": {name: machine.version_of(name) for name in installed},
        "checks": checks,
        "ok": all(each["result"] != "FAILED" for each in checks),
    }


def as_text(found: dict[str, Any]) -> str:
    """Return the result of `run` as a table that can be pasted into a report."""
    rows, notes = [], ""
    for each in found["checks"]:
        who = " + ".join(each["frameworks"]) or "devctx"
        rows.append({"result": each["result"], "frameworks": who, "promise": each["promise"]})
        if each["detail"]:
            notes += f"{each['result']} ({who}): {each['detail']}\n"
    counts = Counter(row["result"] for row in rows)
    total = ", ".join(f"{counts[x]} {x.lower()}" for x in ("passed", "FAILED", "not tried"))
    return "\n\n".join([machine.describe(found), tables.as_text(rows), notes + total])
