"""Chooses cases: all of them, a seeded sample, or those that ever failed."""

import random
from pathlib import Path

from .program import POSITIONS, Call

FAILED = Path(__file__).with_name("failed.txt")
_HEADER = "# Every case that ever failed. `python -m tests.sweep --remember` adds to it.\n"


def everything(verdicts):
    """Maps each `Call` to its positions."""
    return {
        Call(name, arguments): _positions(arguments, first=not number)
        for name, verdict in verdicts.items()
        for number, arguments in enumerate(verdict.calls)
    }


def _positions(arguments, first):
    """A further spelling of the same call is made only in, after and before a block."""
    if not first and ("NAMED" in arguments or "pin_memory" in arguments):
        return ["first", "after-cupy", "before"]
    return list(POSITIONS)


def sample(cases, size, seed):
    pairs = [(call, position) for call, positions in cases.items() for position in positions]
    return _grouped(random.Random(seed).sample(pairs, min(size, len(pairs))))


def ever_failed():
    """Each line has the positions, the name and its arguments."""
    lines = [line.split(" ", 2) for line in FAILED.read_text().splitlines()[1:]]
    return {Call(name, "".join(rest)): positions.split(",") for positions, name, *rest in lines}


def remember(differences):
    pairs = [(call, each) for call, positions in ever_failed().items() for each in positions]
    merged = _grouped(pairs + [(each.call, each.position) for each in differences])
    lines = [f"{','.join(merged[call])} {' '.join(call)}".strip() for call in sorted(merged)]
    FAILED.write_text(_HEADER + "".join(f"{line}\n" for line in lines))


def _grouped(pairs):
    cases = {}
    for call, position in pairs:
        cases.setdefault(call, set()).add(position)
    return {call: [each for each in POSITIONS if each in chosen] for call, chosen in cases.items()}
