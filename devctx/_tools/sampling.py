"""Measuring one function for `benchmark`: its time, its device and its GPU memory.

The first call and the warm-up are *observed*: their results and the frameworks' memory meters show
where the function ran. The samples are only timed, so that observing costs them nothing.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from itertools import repeat
from math import ceil, nan
from statistics import median
from time import perf_counter
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from .._base import availability
from .._base.errors import DevctxError
from .._base.framework import Framework
from .._base.loading import loading
from .._base.locations import CPU, GPU
from .._base.registry import registry
from .._blocks.device import current_device, device_at
from .._blocks.sharing import synchronize
from .._blocks.stack import local
from .._exchange.containers.kinds import branch_of
from .._exchange.containers.leftovers import Leftovers
from .timings import Timing

Function = Callable[..., object]
#: One row's work. Each step takes a sample, and yields what makes the `Timing` of all so far.
Steps = Iterator[Callable[[], Timing]]

#: How many seconds a sample should last, when a quick function is called many times for each.
_SAMPLE = 0.002
#: Without ``repeat``, the seconds that each function is sampled for, and the bounds on its samples.
_BUDGET = 0.5
_FEWEST, _MOST = 5, 200


@contextmanager
def progress(cases: int) -> Iterator[Callable[[float], object]]:
    """Give a function that takes how many more cases are done, and shows that in a long run."""
    in_a_notebook = "ipykernel" in sys.modules
    screen = sys.stdout if in_a_notebook else sys.stderr  # There, stderr would leave a red strip.
    if (in_a_notebook or (screen and screen.isatty())) and find_spec("tqdm"):
        with loading:
            from tqdm import tqdm  # type: ignore[import-untyped, import-not-found, unused-ignore]

        layout = "benchmark: {percentage:3.0f}%|{bar}| {elapsed}"
        with tqdm(total=cases, file=screen, delay=2, leave=False, bar_format=layout) as bar:
            yield bar.update
    else:
        yield abs


def take_turns(
    rows: dict[Any, Steps], repeat: int | None, tolerated: Any, advance: Any
) -> dict[Any, Timing]:
    """The rows take turns, so that a change in the machine's speed falls on all alike.

    One that raises a ``tolerated`` error drops out, and keeps none of the memory that it took.
    """
    order = list(rows)
    found: dict[Any, Any] = {}

    def one_round() -> None:
        for key in order:
            try:
                found[key] = next(rows[key], found.get(key))
            except tolerated as error:
                text = f"{type(error).__name__}: {error}".strip(": ")
                found[key] = partial(Timing, "", nan, [], None, error=text)

    one_round()  # The first calls, and the warm-up.
    start, rounds, done = perf_counter(), 0, 0.0
    while done < 1:
        one_round()
        order.reverse()  # None of them always has the same place.
        rounds += 1
        spent, earlier = (perf_counter() - start) / (_BUDGET * len(rows)), done
        done = rounds / repeat if repeat else max(rounds / _MOST, min(rounds / _FEWEST, spent))
        advance(0.999 * (min(done, 1) - earlier))  # tqdm warns if rounding takes it past the end.
    return {key: timing() for key, timing in found.items()}


def steps(
    bind: Callable[[], Function],
    block: AbstractContextManager[object],
    setup: Function | None,
    warmup: int,
    one_by_one: object,
) -> Steps:
    """Measure one row. ``bind`` gives its function, and is called in its block."""
    with block:
        function = bind()
        observed = [_observe(function, setup) for _ in range(1 + warmup)]
    # A first call may take memory that the others do not, so the last one counts.
    seconds, device, peak_memory, is_lazy = observed[-1]
    work = (lambda: _finish(function())) if is_lazy else function
    times: list[float] = []
    on_the_host: list[float] = []
    calls = 1
    while True:
        yield lambda: Timing(device, observed[0][0], times, peak_memory, median(on_the_host))
        if not one_by_one:  # The last reading sets the count, so a stall spoils only one sample.
            calls = min(100 * calls, ceil(_SAMPLE / seconds))
        with block:
            _prepare(setup)
            seconds, returned = _time(work, calls)
        times.append(seconds)
        on_the_host.append(returned)


def _prepare(setup: Function | None) -> None:
    """Run ``setup``, and wait until no earlier work is left to be counted."""
    if setup:
        _finish(setup())
    synchronize()


def _observe(function: Function, setup: Function | None) -> tuple[float, str, int | None, bool]:
    """Return one call's seconds, its device and peak memory, and whether its result was lazy."""
    result, is_lazy = None, False

    def call() -> None:
        nonlocal result, is_lazy
        result = function()
        is_lazy = _finish(result)

    _prepare(setup)
    local.stack.last_entered = None
    meters = [
        (framework, gpu, framework.meter_memory(gpu))
        for framework in registry.frameworks()
        if availability.can_use(framework, GPU)
        for gpu in availability.locations([GPU])
    ]
    try:
        seconds, _ = _time(call, 1)
    finally:
        readings = [(gpu, read()) for _, gpu, read in reversed(meters) if read]
    device = getattr(local.stack.last_entered, "device", None) or current_device()

    arrays, places = _arrays_in(result), []
    for framework, array in arrays:
        with suppress(DevctxError):  # It may have been deleted.
            places.append(framework.locate(array))
    used_gpus = [gpu for gpu, taken in readings if taken != 0]
    if signs := places + used_gpus:  # A result on the host may have come from a GPU.
        device = device_at(min(signs, key=lambda where: where.kind == CPU.kind))
    if not used_gpus and device.kind != GPU:
        return seconds, str(device), None, is_lazy
    unmetered = {framework for framework, _, read in meters if not read}
    return (
        seconds,
        str(device),
        _total([taken for _, taken in readings], unmetered, arrays),
        is_lazy,
    )


def _time(function: Callable[[], object], calls: int) -> tuple[float, float]:
    """Return the seconds for one call, with the wait for its work and without it."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        loop = repeat(None, calls)
        start = perf_counter()
        for _ in loop:
            function()
        queued = perf_counter()
        synchronize()
        done = perf_counter()
        synchronize()
        waited, idle = done - queued, perf_counter() - done
    finally:
        if was_collecting:
            gc.enable()
    seconds = on_the_host = max(queued - start, 1e-9)
    # The first wait finds the caches cold, so a little more than the second is still no work.
    if waited > 2 * idle:
        seconds += waited - idle
    return seconds / calls, on_the_host / calls


def _finish(result: Any) -> bool:
    """Have Dask and each lazy framework compute their parts of a result. Say if there were any."""
    if isinstance(result, (CoroutineType, AsyncGeneratorType, GeneratorType)):
        if isinstance(result, CoroutineType):
            result.close()  # Python would warn that it was never awaited.
        raise TypeError(
            "benchmark() cannot take a generator or an async function, whose call runs nothing. "
            "Pass one that runs it, such as lambda: list(fn()) or lambda: asyncio.run(fn())."
        )
    parts = []
    if dask := sys.modules.get("dask"):
        if parts := list(filter(dask.is_dask_collection, contents(result))):
            dask.compute(*parts)
    for framework in registry.frameworks():
        if framework.lazy:
            arrays = [x for owner, x in _arrays_in(result) if owner is framework]
            framework.evaluate(arrays)
            parts += arrays
    return bool(parts)


def contents(node: object, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield an object and all that its containers hold, without following a cycle."""
    yield node
    if id(node) not in outer and (branch := branch_of(node)):
        for child in branch.children:
            yield from contents(child, (*outer, id(node)))


def _arrays_in(result: object) -> list[tuple[Any, Any]]:
    """Return the arrays in a function's result, each with its framework."""
    return [(registry.owner(type(array)), array) for array in Leftovers(bool).arrays([result])]


def _total(
    readings: list[int | None], unmetered: set[Framework], arrays: list[tuple[Framework, Any]]
) -> int | None:
    """Return the sum of the meters' readings, or None if the peak cannot be known.

    That is so if a meter cannot say, or if a framework that has none may be the one at work.
    """
    if None in readings:
        return None
    total = sum(filter(None, readings))
    if unmetered and (not total or any(owner in unmetered for owner, _ in arrays)):
        return None
    return total
