"""Measuring one function for `benchmark`: its time, its device and its GPU memory.

The first call and the warm-up are *observed*: their results and the frameworks' memory meters show
where the function ran. The samples are only timed, so that observing costs them nothing.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import repeat
from time import perf_counter
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from .._base import availability
from .._base.errors import DevctxError
from .._base.framework import Framework
from .._base.locations import CPU, GPU, Location
from .._base.registry import registry
from .._blocks.device import current_device, device_at
from .._blocks.sharing import synchronize
from .._blocks.stack import local
from .._exchange.containers.leftovers import Leftovers
from .._exchange.containers.walk import Walk
from .timings import Timing

#: Ends a measurement of memory, and gives its peak.
Meter = Callable[[], int | None]
#: How many seconds a sample should last, when a quick function is called many times for each.
_SAMPLE = 0.002
#: A reading of at least this many seconds is too long to be a stall of the thread.
_SLOW = 0.25


class Sampler:
    """One function's measurements. Making it takes the first call, and the warm-up."""

    def __init__(
        self,
        function: Callable[[], object],
        block: AbstractContextManager[object],
        setup: Callable[[], object] | None,
        warmup: int,
    ) -> None:
        self.function, self.block, self.setup = function, block, setup
        self.calls_per_sample = 1
        self.times: list[float] = []
        self.first = self._observe()
        # Each call replaces the last one's peak memory, so a first call's set-up is not counted.
        self.warm_times = [self._observe() for _ in range(warmup)]

    def calibrate(self) -> float:
        """Choose how many calls make a sample, and return how long a sample then takes."""
        if self.setup:  # It has to run between any two calls, and may take far longer than one.
            start = perf_counter()
            self._measure()
            return perf_counter() - start
        seconds = self._best_reading(self.warm_times)
        while seconds * self.calls_per_sample < _SAMPLE / 2:
            self.calls_per_sample = min(100 * self.calls_per_sample, int(_SAMPLE / seconds))
            seconds = self._best_reading([])
        return seconds * self.calls_per_sample

    def sample(self) -> None:
        self.times.append(self._measure())

    def timing(self) -> Timing:
        return Timing(self.device, self.first, self.times, self.peak_memory)

    def _best_reading(self, earlier: list[float]) -> float:
        """Return the seconds for one call, as the least of three readings.

        A busy machine stalls a thread for longer than a sample lasts, so that one reading can make
        a quick function look slow. A function that is plainly slow is not called again.
        """
        readings = list(earlier) or [self._measure()]
        while len(readings) < 3 and min(readings) * self.calls_per_sample < _SLOW:
            readings.append(self._measure())
        return min(readings)

    def _prepare(self) -> None:
        """Run ``setup``, and wait until no earlier work is left to be counted."""
        if self.setup:
            prepared = self.setup()
            _refuse_work_that_is_put_off(prepared)
            _evaluate(prepared)
        synchronize()

    def _measure(self) -> float:
        """The seconds for one call, in one sample."""

        def call_and_evaluate() -> None:
            _evaluate(self.function())

        with self.block:
            self._prepare()
            work = call_and_evaluate if self.is_lazy else self.function
            return _time(work, self.calls_per_sample)

    def _observe(self) -> float:
        """Time one call, and take note of where it ran and what memory it took."""
        results = []

        def call() -> None:
            results.append(self.function())
            _evaluate(results[0])

        with self.block:
            self._prepare()
            block_device, local.stack.last_entered = current_device(), None
            meters, unmetered = _start_meters()
            try:
                seconds = _time(call, 1)
            finally:
                readings = [(gpu, read()) for gpu, read in reversed(meters)]
            block_device = getattr(local.stack.last_entered, "device", None) or block_device
        _refuse_work_that_is_put_off(results[0])
        arrays = _arrays_in(results[0])
        self.is_lazy = any(each.lazy for each, _ in arrays) or bool(_tasks_in(results[0]))
        results.clear()
        used_gpus = [gpu for gpu, taken in readings if taken != 0]
        device = _where_it_ran(arrays, used_gpus) or block_device
        self.device = str(device)
        on_gpu = bool(used_gpus) or device.kind == GPU
        if on_gpu:
            self.peak_memory = _total([taken for _, taken in readings], unmetered, arrays)
        else:
            self.peak_memory = None
        return seconds


def _time(function: Callable[[], object], calls: int) -> float:
    """The seconds for one call. The time that a wait for nothing takes is not counted."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        start = perf_counter()
        for _ in repeat(None, calls):
            function()
        queued = perf_counter()
        synchronize()
        done = perf_counter()
        synchronize()
        idle = perf_counter() - done
    finally:
        if was_collecting:
            gc.enable()
    seconds = queued - start
    # The first wait finds the caches cold, so a little more than the second is still no work.
    if (waited := done - queued - idle) > idle:
        seconds += waited
    return max(seconds, 1e-9) / calls


def _refuse_work_that_is_put_off(result: Any) -> None:
    """Calling a coroutine or a generator function runs none of its body."""
    if isinstance(result, (CoroutineType, AsyncGeneratorType)):
        if isinstance(result, CoroutineType):
            result.close()  # Python would warn that it was never awaited.
        raise TypeError(
            "benchmark() cannot take an async function, whose call runs nothing. "
            "Pass one that runs it, such as lambda: asyncio.run(fn())."
        )
    if isinstance(result, GeneratorType):
        raise TypeError(
            "benchmark() cannot take a function that returns a generator, which has not run yet. "
            "Pass one that runs it, such as lambda: list(fn())."
        )


def _arrays_in(result: object) -> list[tuple[Framework, Any]]:
    """Return the arrays in a function's result, each with its framework."""
    owned = [(registry.owner(type(leaf)), leaf) for leaf in _leaves(result)]
    hidden = Leftovers(bool).arrays([leaf for owner, leaf in owned if owner is None])
    owned += [(registry.owner(type(array)), array) for array in hidden]
    return [(owner, array) for owner, array in owned if owner is not None]


class _Listing(Walk):
    """Notes each leaf, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Any] = []

    def leaf(self, node: Any) -> None:
        self.leaves.append(node)

    def combine(self, *_: Any) -> None:
        pass


def _leaves(result: object) -> list[Any]:
    """Return all that a result's containers hold. One that is cyclic counts as a leaf itself."""
    walk = _Listing()
    try:
        walk.visit(result)
    except DevctxError:
        return [*walk.leaves, result]
    return walk.leaves


def _tasks_in(result: object) -> list[Any]:
    """Return Dask's collections in a result. They are graphs of work that is yet to run."""
    if "dask" not in sys.modules:
        return []
    return list(filter(sys.modules["dask"].is_dask_collection, _leaves(result)))


def _evaluate(result: object) -> None:
    """Have Dask and each lazy framework compute their parts of a result."""
    if tasks := _tasks_in(result):
        sys.modules["dask"].compute(*tasks)
    for framework in list(registry.libraries.values()):
        if isinstance(framework, Framework) and framework.lazy:
            framework.evaluate([x for owner, x in _arrays_in(result) if owner is framework])


def _where_it_ran(arrays: list[tuple[Framework, Any]], used_gpus: list[Location]) -> Any:
    """A result on the host may have come from a GPU, so it counts least. None is for no sign."""
    places = []
    for framework, array in arrays:
        with suppress(DevctxError):  # It may have been deleted.
            places.append(framework.locate(array))
    elsewhere = [where for where in places if where.kind != CPU.kind]
    signs = [*elsewhere, *used_gpus, *places]
    if not signs:
        return None
    return device_at(signs[0])


def _start_meters() -> tuple[list[tuple[Location, Meter]], set[Framework]]:
    """Start each framework's meter on each GPU. Return those, and the frameworks that have none."""
    meters, unmetered = [], set()
    for framework in registry.frameworks():
        if not availability.can_use(framework, GPU):
            continue
        for gpu in availability.locations([GPU]):
            if meter := framework.meter_memory(gpu):
                meters.append((gpu, meter))
            else:
                unmetered.add(framework)
    return meters, unmetered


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
