"""`benchmark`: timing that waits for every framework's work."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from itertools import repeat as times_over
from time import perf_counter
from typing import Any, TypeVar, overload

from .._blocks import device as blocks
from .._catalog.registry import registry
from .._errors import shorten
from .._sharing import synchronize
from ..plugin import DeviceLike, Location
from . import tables

K = TypeVar("K")

#: Without ``repeat``, a sample lasts about this long, and sampling about that long, in seconds.
_SAMPLE, _BUDGET = 0.002, 0.5
_FEWEST, _MOST = 5, 200


@dataclass(frozen=True, repr=False)
class Timing:
    """What `benchmark` returns for one function. Showing it creates no context.

    It has the ``device``, and in seconds for one call ``first``, ``times``, ``median`` and ``iqr``.
    ``peak_memory`` is the most bytes that a call added to torch's and CuPy's pools, or None on
    the host.

    Example:
        >>> sorted(devctx.benchmark(list, repeat=3).to_dict())
        ['device', 'first', 'iqr', 'median', 'peak_memory', 'times']
    """

    device: str
    first: float
    times: list[float]
    peak_memory: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def iqr(self) -> float:
        if len(self.times) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.times, method="inclusive")
        return high - low

    def to_dict(self) -> dict[str, Any]:
        """Everything, as values that `json.dumps` takes."""
        return asdict(self) | {"median": self.median, "iqr": self.iqr}

    def __repr__(self) -> str:
        memory = "" if self.peak_memory is None else f", peak memory {_bytes(self.peak_memory)}"
        return (
            f"{_seconds(self.median)} on {self.device} (IQR {_seconds(self.iqr)}, "
            f"{len(self.times)} samples, first call {_seconds(self.first)}{memory})"
        )


class Comparison(dict[K, Timing]):
    """What `benchmark` returns for a dict: a `Timing` for each key. Showing it creates no context.

    It prints as a table with each median's ratio to the fastest, and shows bars in a notebook.

    Example:
        >>> print(devctx.benchmark({"list": list, "dict": dict}, repeat=3))
        function  median ...
    """

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Everything, as values that `json.dumps` takes."""
        return {str(name): timing.to_dict() for name, timing in self.items()}

    def _rows(self) -> tables.Rows:
        fastest = min(timing.median for timing in self.values())
        rows = [["function", "median", "ratio", "IQR", "first call", "peak memory"]]
        for name, each in self.items():
            cells = [_seconds(each.median), f"{each.median / fastest:.2f}", _seconds(each.iqr)]
            rows.append([str(name), *cells, _seconds(each.first), _bytes(each.peak_memory)])
        return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]

    def __repr__(self) -> str:
        return tables.as_text(self._rows())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        slowest = max(timing.median for timing in self.values())
        return tables.as_html(self._rows(), [timing.median / slowest for timing in self.values()])


@overload
def benchmark(
    fn: Mapping[K, Callable[[], object]],
    *,
    device: DeviceLike | None = None,
    warmup: int = 3,
    repeat: int | None = None,
) -> Comparison[K]: ...
@overload
def benchmark(
    fn: Callable[[], object],
    *,
    device: DeviceLike | None = None,
    warmup: int = 3,
    repeat: int | None = None,
) -> Timing: ...
def benchmark(
    fn: Any, *, device: DeviceLike | None = None, warmup: int = 3, repeat: int | None = None
) -> Any:
    """Time ``fn()``, waiting for every framework's work. It creates no context of its own.

    Args:
        fn: A function without arguments, or a dict of them, which are timed in turn, in rounds.
        device: The device of the block to run in. By default, the thread stays as it is.
        warmup: How many calls come after the first and are not timed.
        repeat: How many calls to time, each by itself. By default, sampling takes about half a
            second, and a quick function is called many times for each sample.

    Example:
        >>> import numpy
        >>> timing = devctx.benchmark(lambda: numpy.ones(1000), device="cpu", repeat=20)
        >>> len(timing.times), timing.median < 0.1, timing.peak_memory
        (20, True, None)
    """
    functions = dict(fn) if isinstance(fn, Mapping) else {None: fn}
    if not functions:
        raise ValueError("benchmark() was given no function")
    for each in functions.values():
        if not callable(each):
            raise TypeError(f"benchmark() takes a function or a dict of them, not {shorten(each)}")
    for name, count, least in [
        ("warmup", warmup, 0),
        ("repeat", 1 if repeat is None else repeat, 1),
    ]:
        if type(count) is not int or count < least:
            raise ValueError(f"{name} is a whole number of at least {least}, not {shorten(count)}")
    with nullcontext() if device is None else blocks.device(device):
        here = blocks.current_device()
        runs = [_Run(each, blocks.locate(here), warmup) for each in functions.values()]
        if repeat is None:
            each_round = sum(run.calibrate() for run in runs)
            repeat = max(_FEWEST, min(_MOST, int(_BUDGET * len(runs) / each_round)))
        for number in range(repeat):
            for run in reversed(runs) if number % 2 else runs:  # Nobody always has the same place.
                run.times.append(run.sample())
    timings = [Timing(str(here), run.first, run.times, run.peak_memory) for run in runs]
    return (
        Comparison(zip(functions, timings, strict=True)) if isinstance(fn, Mapping) else timings[0]
    )


class _Run:
    """One function's measurements. Making it takes the first call, and the warm-up."""

    def __init__(self, function: Callable[[], object], where: Location, warmup: int) -> None:
        self.function, self.calls = function, 1
        self.times: list[float] = []
        synchronize()
        self.first, self.peak_memory = self._with_memory(where)
        self.latest = self.first
        for _ in range(warmup):  # What only the first call allocates is not counted then.
            self.latest, self.peak_memory = self._with_memory(where)

    def _with_memory(self, where: Location) -> tuple[float, int | None]:
        if where.kind != registry.gpu.kind:
            return self.sample(), None
        meters = [each.meter_memory(where) for each in registry.frameworks()]
        try:
            seconds = self.sample()
        finally:
            peak = sum(read() for read in reversed(meters) if read)
        return seconds, peak

    def calibrate(self) -> float:
        """Choose how many calls make a sample, and return how long one then takes."""
        seconds = self.latest
        while seconds * self.calls < _SAMPLE / 2 or seconds is self.first:
            self.calls = max(1, min(100 * self.calls, int(_SAMPLE / seconds)))
            seconds = self.sample()
        return seconds * self.calls

    def sample(self) -> float:
        """Seconds for one call. The time that a wait for nothing takes is not counted."""
        function, collecting = self.function, gc.isenabled()
        try:
            gc.disable()
            start = perf_counter()
            for _ in times_over(None, self.calls):
                function()
            queued = perf_counter()
            synchronize()
            done = perf_counter()
            synchronize()
            idle = perf_counter() - done
        finally:
            if collecting:
                gc.enable()
        # The first wait finds the caches cold, so a little more than the second is still no work.
        waited = done - queued - idle
        return max(queued - start + (waited if waited > idle else 0), 1e-9) / self.calls


def _seconds(value: float) -> str:
    unit, size = next((u, s) for u, s in _UNITS if value >= 0.9995 * s or u == "ns")
    return f"{value / size:.3g} {unit}" if value < 999 else f"{value:.0f} s"


def _bytes(count: int | None) -> str:
    if count is None:
        return ""
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


_UNITS = (("s", 1.0), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9))
