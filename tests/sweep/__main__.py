"""``python -m tests.sweep`` compares devctx with the native guards, on simulated GPUs."""

import argparse
import os
import re
import sys
import time

from ..simcuda import build


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", help="only names that this regular expression is found in")
    add("--jobs", type=int, default=os.cpu_count(), help="how many cases run at a time")
    add("--sample", type=int, metavar="N", help="only this many cases, drawn at random")
    add("--seed", type=int, default=0, help="the seed of the sample")
    add("--failed", action="store_true", help="only the cases that ever failed")
    add("--remember", action="store_true", help="add the cases that fail to failed.txt")
    add("--probe", action="store_true", help="try the names again, rewrite probed.txt, and stop")
    return parser.parse_args()


def main(options):
    from . import cases, classify, compare, report

    start, wanted = time.monotonic(), re.compile(options.filter).search
    compare.get_ready()
    verdicts = classify.classify(again=lambda name: options.probe and wanted(name))
    if options.probe:
        classify.record(verdicts)
    verdicts = {name: verdict for name, verdict in verdicts.items() if wanted(name)}

    chosen = cases.ever_failed() if options.failed else cases.everything(verdicts)
    chosen = {call: chosen[call] for call in chosen if wanted(call.name) and not options.probe}
    if options.sample is not None:
        chosen = cases.sample(chosen, options.sample, options.seed)
    runs, differences = 0, []
    for count, found in compare.sweep(chosen, options.jobs):
        runs += count
        differences += found
        print(f"{runs} runs, {len(differences)} differ", file=sys.stderr)
    if options.remember:
        cases.remember(differences)

    unclassified = classify.unclassified(verdicts)
    print(report.differences(differences), report.classes(verdicts), *unclassified, sep="\n")
    print(
        f"{len(verdicts)} names, {len(chosen)} calls, {runs} runs with devctx, "
        f"{len(differences)} differ, in {time.monotonic() - start:.0f} s"
    )
    return 1 if differences or unclassified else 0


if __name__ == "__main__":
    options = parse()
    if "SIMCUDA" not in os.environ:
        try:
            variables = os.environ | build.environment()
        except build.CannotBuild as reason:
            sys.exit(f"simcuda: {reason}")
        variables.pop("DEVCTX_DEVICE", None)
        os.execve(sys.executable, [sys.executable, "-m", __package__, *sys.argv[1:]], variables)
    sys.exit(main(options))
