"""Interleaved timing. A contender is a function from a count to seconds for each repetition."""

import contextlib
import statistics
import timeit

ROUNDS = 151
SLICE = 0.002  # seconds for each contender in a round


def statement(code, names, around=contextlib.nullcontext):
    """A contender that runs ``code``, inside the context manager that ``around()`` gives."""
    timer = timeit.Timer(code, globals=names)

    def run(count):
        with around():
            timer.timeit(count // 4)  # entering the blocks has left the caches cold
            return timer.timeit(count) / count

    return run


def compare(measure, beside, ours, theirs, limit=None, routes=None):
    """One row. Every round times each contender once; the ratio is the median of the rounds'."""
    contenders = {"devctx": ours, beside: theirs, **(routes or {})}
    counts = {}
    for name, run in contenders.items():
        run(3)
        counts[name] = max(1, int(SLICE / run(3)))
    times = {name: [] for name in contenders}
    for round_ in range(ROUNDS):
        for name in list(contenders)[:: 1 if round_ % 2 else -1]:
            times[name].append(contenders[name](counts[name]))
    micros = {name: 1e6 * statistics.median(found) for name, found in times.items()}
    row = {
        "measure": measure,
        "beside": beside,
        "devctx_us": micros.pop("devctx"),
        "native_us": micros[beside],
        "ratio": statistics.median(
            a / b for a, b in zip(times["devctx"], times[beside], strict=True)
        ),
        "limit": limit,
    }
    if routes is not None:
        row["fastest_route"] = min(micros, key=micros.get)
        row["fastest_us"] = min(micros.values())
    return row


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
            1.0,
        )
    depths = [lambda depth=depth: nested(devctx.device(device), depth) for depth in (1000, 1)]
    contenders = (statement("a + a", names, around) for around in depths)
    yield compare(f"a + a in a {device} block, depth 1000", "the same at depth 1", *contenders)
