"""Measure devctx beside the native calls, and print a table."""

import argparse
import json
import os
import subprocess
import sys

import devctx
from devctx._tools import machine, tables
from tests.simcuda import build
from tests.support import installs

from . import timing

#: Each group's module and function.
GROUPS = {
    "host": "host.rows",
    "gpu": "gpu.rows",
    "jax-blocks": "gpu.with_jax",
    "contexts": "contexts.rows",
    "routes": "routes.on_the_host",
    "gpu-routes": "routes.on_gpus",
    "jax-routes": "routes.on_gpus_with_jax",
}
ON_THE_HOST = {"host", "routes"}
SIMULATED = "simulated GPUs: Python-side overhead only"


def measure(group, env, rounds):
    """Each group has a process of its own, with only its own frameworks imported."""
    code = (
        f"import json, benchmarks.timing; benchmarks.timing.ROUNDS = {rounds}\n"
        f"import benchmarks.{GROUPS[group].partition('.')[0]}\n"
        f"print(json.dumps(list(benchmarks.{GROUPS[group]}())))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | env,
        capture_output=True,
        text=True,
    )
    if "ModuleNotFoundError" in done.stderr and not os.environ.get("CI"):
        print(f"{group}: {done.stderr.splitlines()[-1]}", file=sys.stderr)
        return []
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def find_gpus(report):
    """What the GPU groups run on, and under which variables; None if on nothing."""
    if report["gpus"]:
        return SIMULATED if "SIMCUDA" in os.environ else "real GPUs", {}
    try:
        # JAX's transfers end in a host function, which would otherwise wait for a timer of 2 ms.
        return SIMULATED, build.environment() | {"SIMCUDA_CALLBACK_MS": "0"}
    except build.CannotBuild as reason:
        return f"no GPU, and {reason}", None


def timing_cells(row):
    limit = row["limit"] and f"{row['limit']}{' MISSED' if row['ratio'] > row['limit'] else ''}"
    route = "fastest_route" in row and f"{row['fastest_route']}: {row['fastest_us']:.2f}"
    return {
        "Measure": row["measure"],
        "Beside": row["beside"],
        "devctx µs": f"{row['devctx_us']:.2f}",
        "Native µs": f"{row['native_us']:.2f}",
        "Ratio": f"{row['ratio']:.2f}",
        "At most": limit or "",
        "Fastest public route, µs": route or "",
    }


def context_cells(row):
    cells = {"Block": row["block"], "Makes": row["makes"], "Contexts": str(row["contexts"])}
    return cells | ({"MiB": str(row["mib"]), "ms": f"{row['ms']:.0f}"} if "ms" in row else {})


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead")
    parser.add_argument(
        "--only", choices=GROUPS, action="append", help="run this group; repeatable"
    )
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="default: %(default)s")
    options = parser.parse_args()
    groups = options.only or GROUPS
    results = machine.facts(row["name"] for row in devctx.info()["frameworks"] if row["version"])
    gpus, env = find_gpus(results) if set(groups) - ON_THE_HOST else ("", None)
    results["groups"] = {}
    for group in groups:
        on, variables = ("the CPU", {}) if group in ON_THE_HOST else (gpus, env)
        if group.startswith("jax") and variables:  # The simulator has its plug-in apart.
            paths = installs.jax_on_gpus().get("PYTHONPATH", ""), variables["PYTHONPATH"]
            variables = variables | {"PYTHONPATH": os.pathsep.join(paths)}
        rows = [] if variables is None else measure(group, variables, options.rounds)
        results["groups"][group] = {"on": on, "rows": rows}
        if not options.json:
            cells = list(map(context_cells if group == "contexts" else timing_cells, rows))
            print(f"{group}, on {on}\n\n{tables.as_text(cells) if rows else 'left out'}\n")
    print(json.dumps(results, indent=1) if options.json else machine.describe(results))


main()
