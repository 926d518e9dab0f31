"""Gives every public name a class: by rule, else from the record, else by trying it."""

import functools
import textwrap
from pathlib import Path

from . import names, probe, rules
from .rules import Verdict

RECORD = Path(__file__).with_name("probed.txt")
_HEADER = "# What trying each name found. Written by `python -m tests.sweep --probe`.\n"


def classify(found=None, again=lambda name: False):
    """Maps each name to its `Verdict`. ``again`` picks names to try in spite of the record."""
    verdicts, first_names = {}, {}
    for name, value in (found or names.public()).items():
        verdict = rules.by_rule(name, value, first_names)
        if not (verdict or again(name)):
            verdict = recorded().get(name)
        verdicts[name] = verdict or probe.by_trying(name, value)
    return verdicts


def unclassified(verdicts):
    return [name for name, verdict in verdicts.items() if verdict.kind == rules.UNKNOWN]


@functools.cache
def recorded():
    """The record has a line for each call, and a paragraph for each other class and module."""
    verdicts = {}
    for line in RECORD.read_text().replace("\n  ", " ").splitlines()[1:]:
        kind, name, rest = line.split(" ", 2)
        if kind == rules.CALLED:
            earlier = verdicts.get(name, Verdict(kind)).calls
            verdicts[name] = Verdict(kind, (*earlier, rest.removeprefix("-")))
        else:
            verdicts |= {f"{name}.{member}": Verdict(kind) for member in rest.split()}
    return verdicts


def record(verdicts):
    lines, members, first_names = [], {}, {}
    for name, value in names.public().items():
        kind, calls = verdicts[name]
        if rules.by_rule(name, value, first_names) or kind == rules.UNKNOWN:
            continue
        lines += [f"{kind} {name} {call or '-'}" for call in calls]
        if not calls:
            module, _, member = name.rpartition(".")
            members.setdefault(f"{kind} {module}", []).append(member)
    for start, listed in members.items():
        text = " ".join([start, *listed])
        lines.append(textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False))
    RECORD.write_text(_HEADER + "\n".join(sorted(lines)) + "\n")
