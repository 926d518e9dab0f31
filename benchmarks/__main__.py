"""Measure devctx beside the native calls, and print a table."""

import argparse
import json
import os
import platform
import subprocess
import sys

import devctx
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
    if names := [row["name"] or "GPU" for row in report["devices"] if "cuda" in row["device"]]:
        return (SIMULATED if "SIMCUDA" in os.environ else f"{len(names)} x {names[0]}"), {}
    try:
        # JAX's transfers end in a host function, which would otherwise wait for a timer of 2 ms.
        return SIMULATED, build.environment() | {"SIMCUDA_CALLBACK_MS": "0"}
    except build.CannotBuild as reason:
        return f"no GPU, and {reason}", None


def processor():
    try:
        with open("/proc/cpuinfo") as facts:
            return next(line.split(":")[1].strip() for line in facts if "model name" in line)
    except (OSError, StopIteration):
        return platform.processor()


def timing_cells(row):
    limit = row["limit"] and f"{row['limit']}{' MISSED' if row['ratio'] > row['limit'] else ''}"
    route = "fastest_route" in row and f"`{row['fastest_route']}` {row['fastest_us']:.2f}"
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


def markdown(rows):
    filled = [key for key in rows[0] if any(row[key] for row in rows)]
    lines = [filled, *([row[key] for key in filled] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead")
    parser.add_argument(
        "--only", choices=GROUPS, action="append", help="run this group; repeatable"
    )
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="default: %(default)s")
    options = parser.parse_args()
    groups, report = options.only or GROUPS, devctx.info()
    gpus, env = find_gpus(report) if set(groups) - ON_THE_HOST else ("", None)
    results = {"python": platform.python_version(), "groups": {}}
    results["frameworks"] = {row["name"]: row["version"] for row in report["frameworks"]}
    for group in groups:
        on, variables = (f"the CPU ({processor()})", {}) if group in ON_THE_HOST else (gpus, env)
        if group not in ON_THE_HOST:
            on += f", beside {processor()}"
        if group.startswith("jax") and variables:  # The simulator has its plug-in apart.
            paths = installs.jax_on_gpus().get("PYTHONPATH", ""), variables["PYTHONPATH"]
            variables = variables | {"PYTHONPATH": os.pathsep.join(paths)}
        rows = [] if variables is None else measure(group, variables, options.rounds)
        results["groups"][group] = {"on": on, "rows": rows}
        if not options.json:
            cells = context_cells if group == "contexts" else timing_cells
            print(
                f"\n{group}, on {on}\n\n{markdown(list(map(cells, rows))) if rows else 'left out'}"
            )
    versions = ", ".join(f"{name} {version}" for name, version in results["frameworks"].items())
    print(
        json.dumps(results, indent=1)
        if options.json
        else f"\nPython {results['python']}, {versions}"
    )


main()
