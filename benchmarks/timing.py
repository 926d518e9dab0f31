"""Rows of the tables. A contender is a function that does its work a given number of times."""

import contextlib
import itertools
import math
import statistics
import textwrap

import devctx

ROUNDS = 151
SLICE = 0.002  # seconds for the slowest contender in a round


def statement(code, names, around=contextlib.nullcontext):
    """A contender that runs ``code``, inside the context manager that ``around()`` gives."""
    body, scope = textwrap.indent(code, "  "), names | {"_repeat": itertools.repeat}
    exec(f"def loop(_count):\n for _ in _repeat(None, _count):\n{body}", scope)

    def run(count):
        with around():
            scope["loop"](count)

    return run


def per_repetition(contenders, count, rounds):
    """Return each contender's seconds for one repetition, in each round.

    A second case with fewer repetitions takes out the cost of getting ready.
    """
    few = count // 4
    # A key that began with a framework's name would be skipped where that framework cannot run.
    found = devctx.benchmark(
        {f"by {name}": each for name, each in contenders.items()},
        over={"count": [few, few + count]},
        warmup=0,
        repeat=rounds,
    )
    for row in found.records():
        if row["error"]:
            raise RuntimeError(f"{row['function']}: {row['error']}")
    return {
        name: [
            max(seconds - found[f"by {name}", few].median, 1e-9) / count
            for seconds in found[f"by {name}", few + count].times
        ]
        for name in contenders
    }


def compare(measure, beside, ours, theirs, limit=None, routes=None, effort=1.0):
    """One row. Every round times each contender once; the ratio is the median of the rounds'."""
    contenders, count = {"devctx": ours, beside: theirs, **(routes or {})}, 1
    for _ in range(3 if ROUNDS > 1 else 0):  # With few repetitions, the estimate is rough.
        slowest = max(map(statistics.median, per_repetition(contenders, count, 3).values()))
        if slowest > SLICE and count == 1:
            break
        count = min(30 * count, math.ceil(SLICE * effort / slowest))
    times = per_repetition(contenders, count, max(1, int(ROUNDS * effort)))
    micros = {name: 1e6 * statistics.median(found) for name, found in times.items()}
    ratios = [a / b for a, b in zip(times["devctx"], times[beside], strict=True)]
    row = {
        "measure": measure,
        "beside": beside,
        "devctx_us": micros.pop("devctx"),
        "native_us": micros[beside],
        "ratio": statistics.median(ratios),
        "limit": limit,
    }
    if routes is not None:
        row["fastest_route"] = min(micros, key=micros.get)
        row["fastest_us"] = min(micros.values())
    return row


def beside(measure, ours, theirs, names, limit=None, label=None):
    """One row for two statements."""
    contenders = statement(ours, names), statement(theirs, names)
    return compare(measure, label or theirs, *contenders, limit)


def hand_over(source, target, names, limit, routes, extra=""):
    """`to` beside the target's ``from_dlpack``, and beside other public routes that share."""
    from_dlpack = f"{'jax.numpy' if target == 'jax' else target}.from_dlpack(x)"
    return compare(
        f"to: {source} to {target}{extra.replace(', readonly=True', ', read-only')}",
        "from_dlpack",
        statement(f"devctx.to(x, {target!r}{extra})", names),
        statement(names.get("from_dlpack", from_dlpack), names),
        limit,
        {code: statement(code, names) for code in routes},
    )


@contextlib.contextmanager
def nested(guard, depth):
    with contextlib.ExitStack() as stack:
        for _ in range(depth):
            stack.enter_context(guard)
        yield


def in_blocks(device, names):
    """A small torch operation in devctx's blocks, beside the same in one of torch's."""
    torch, devctx = names["torch"], names["devctx"]
    for code, depth in [("a + a", 1), ("a + a", 10), ("torch.empty(4)", 1)]:
        yield compare(
            f"{code} in a {device} block, depth {depth}",
            "one torch.device block",
            statement(code, names, lambda depth=depth: nested(devctx.device(device), depth)),
            statement(code, names, lambda: torch.device(device)),
            1.15,
        )
    depths = [lambda depth=depth: nested(devctx.device(device), depth) for depth in (1000, 1)]
    contenders = (statement("a + a", names, around) for around in depths)
    yield compare(f"a + a in a {device} block, depth 1000", "the same at depth 1", *contenders)
