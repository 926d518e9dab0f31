"""Measuring one function for `benchmark`: its time, its device and its GPU memory.

The first call and the warm-up are *observed*: their results and the frameworks' memory meters show
where the function ran. The samples are only timed, so that observing costs them nothing.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import repeat
from math import nan
from statistics import median
from time import perf_counter
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from .._base import availability
from .._base.errors import DevctxError
from .._base.framework import Framework
from .._base.locations import CPU, GPU
from .._base.registry import registry
from .._blocks.device import current_device, device_at
from .._blocks.sharing import synchronize
from .._blocks.stack import local
from .._exchange.containers.kinds import branch_of
from .._exchange.containers.leftovers import Leftovers
from .timings import Timing

#: How many seconds a sample should last, when a quick function is called many times for each.
_SAMPLE = 0.002
#: A reading of at least this many seconds is too long to be a stall of the thread.
_SLOW = 0.25
#: Without ``repeat``, the seconds that each function is sampled for, and the bounds on its samples.
_BUDGET = 0.5
_FEWEST, _MOST = 5, 200


@contextmanager
def progress(cases: int) -> Iterator[Callable[[float], object]]:
    """Give a function that takes the share of a case that is done, and shows it in a long run."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    if is_watched and find_spec("tqdm"):
        from tqdm import tqdm  # type: ignore[import-untyped, import-not-found, unused-ignore]

        layout = "benchmark: {percentage:3.0f}%|{bar}| {elapsed}"
        with tqdm(total=cases, delay=2, leave=False, bar_format=layout) as bar:
            yield bar.update
    else:
        yield abs


def take_turns(
    samplers: dict[Any, Sampler], repeat: int | None, tolerated: Any, advance: Any
) -> dict[Any, Timing]:
    """The functions take turns, so that a change in the machine's speed falls on all alike.

    One that raises a ``tolerated`` error drops out.
    """
    order = list(samplers.values())

    def one_round(step: Callable[[Sampler], object]) -> None:
        for sampler in order.copy():
            try:
                step(sampler)
            except tolerated as error:
                order.remove(sampler)
                sampler.fail(error)
            advance(0)

    one_round(Sampler.start)
    if repeat is None:
        one_round(Sampler.calibrate)
        seconds = sum(each.sample_time for each in order) or 1
        repeat = max(_FEWEST, min(_MOST, int(_BUDGET * len(order) / seconds)))
    for _ in range(repeat):
        one_round(Sampler.sample)
        order.reverse()  # None of them always has the same place.
        advance(0.999 / repeat)  # tqdm warns if rounding takes it past the end.
    return {key: sampler.timing() for key, sampler in samplers.items()}


@dataclass(eq=False)
class Sampler:
    """One row's measurements. ``bind`` gives its function, and is called in its block."""

    bind: Callable[[], Callable[[], object]]
    block: AbstractContextManager[object]
    setup: Callable[[], object] | None
    warmup: int
    calls_per_sample = 1
    device = error = ""

    def start(self) -> None:
        """Take the first call, and the warm-up."""
        with self.block:
            self.device = str(current_device())
            self.function = self.bind()
        # Each call replaces the last one's peak memory, so a first call's set-up is not counted.
        self.first, *self.warm_times = [self._observe() for _ in range(1 + self.warmup)]
        self.samples: list[tuple[float, float]] = []

    def calibrate(self) -> None:
        """Choose how many calls make a sample, and note how long a sample then takes."""
        if self.setup:  # It has to run between any two calls, and may take far longer than one.
            start = perf_counter()
            self._measure()
            self.sample_time = perf_counter() - start
            return
        seconds = self._best_reading(self.warm_times)
        while seconds * self.calls_per_sample < _SAMPLE / 2:
            self.calls_per_sample = min(100 * self.calls_per_sample, int(_SAMPLE / seconds))
            seconds = self._best_reading([])
        self.sample_time = seconds * self.calls_per_sample

    def sample(self) -> None:
        self.samples.append(self._measure())

    def fail(self, error: Exception) -> None:
        """Keep the error's text, and none of the memory that the row has taken."""
        self.error, self.function = f"{type(error).__name__}: {error}".strip(": "), object

    def timing(self) -> Timing:
        if self.error:
            return Timing(self.device, nan, [], None, error=self.error)
        times, on_the_host = zip(*self.samples, strict=True)
        return Timing(self.device, self.first, list(times), self.peak_memory, median(on_the_host))

    def _best_reading(self, readings: list[float]) -> float:
        """Return the seconds for one call, as the least of three readings.

        A busy machine stalls a thread for longer than a sample lasts, so that one reading can make
        a quick function look slow. A function that is plainly slow is not called again.
        """
        while len(readings) < 3 and min(readings, default=0) * self.calls_per_sample < _SLOW:
            readings.append(self._measure()[0])
        return min(readings)

    def _prepare(self) -> None:
        """Run ``setup``, and wait until no earlier work is left to be counted."""
        if self.setup:
            _finish(self.setup())
        synchronize()

    def _measure(self) -> tuple[float, float]:
        with self.block:
            self._prepare()
            work = (lambda: _finish(self.function())) if self.is_lazy else self.function
            return _time(work, self.calls_per_sample)

    def _observe(self) -> float:
        """Time one call, and take note of where it ran and what memory it took."""
        result = None

        def call() -> None:
            nonlocal result
            result = self.function()
            self.is_lazy = _finish(result)

        with self.block:
            self._prepare()
            block_device, local.stack.last_entered = current_device(), None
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
            block_device = getattr(local.stack.last_entered, "device", None) or block_device

        arrays, places = _arrays_in(result), []
        for framework, array in arrays:
            with suppress(DevctxError):  # It may have been deleted.
                places.append(framework.locate(array))
        used_gpus = [gpu for gpu, taken in readings if taken != 0]
        # A result on the host may have come from a GPU, so it counts least.
        signs = sorted(places + used_gpus, key=lambda where: where.kind == CPU.kind)
        device = device_at(signs[0]) if signs else block_device
        self.device, self.peak_memory = str(device), None
        if used_gpus or device.kind == GPU:
            unmetered = {framework for framework, _, read in meters if not read}
            self.peak_memory = _total([taken for _, taken in readings], unmetered, arrays)
        return seconds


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
        if parts := list(filter(dask.is_dask_collection, _contents(result))):
            dask.compute(*parts)
    for framework in list(registry.libraries.values()):
        if isinstance(framework, Framework) and framework.lazy:
            arrays = [x for owner, x in _arrays_in(result) if owner is framework]
            framework.evaluate(arrays)
            parts += arrays
    return bool(parts)


def _contents(node: object, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield an object and all that its containers hold, without following a cycle."""
    yield node
    if id(node) not in outer and (branch := branch_of(node)):
        for child in branch.children:
            yield from _contents(child, (*outer, id(node)))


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
