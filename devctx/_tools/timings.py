"""What `benchmark` returns, and how that is shown."""

from __future__ import annotations

import statistics
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import asdict, dataclass
from math import nan
from typing import Any, TypeVar

from .._base.errors import DevctxError
from .._blocks import device as blocks
from . import tables
from .plot import draw

K = TypeVar("K")

#: The keys of a record, apart from the names of its case.
FIELDS = "function device ran_on median ratio iqr host first peak_memory noisy error"


@dataclass(frozen=True, repr=False)
class Timing:
    """What `benchmark` returns for one function. Showing it creates no context.

    Attributes:
        device: Where the function ran. That is told by its result, by the GPU memory that it took,
            or else by the last block that it was in. Work in place leaves no sign of its device.
        first: The seconds that its first call took, with any compilation.
        times: The seconds for one call, in each sample. ``median`` and ``iqr`` are of these.
        peak_memory: The most bytes that a call took, summed over the frameworks' pools on every
            GPU. CuPy's is counted in the calling thread only. Measuring it resets torch's own peak.
            It is None on the host, and where it cannot be known: for Numba, Paddle and Warp, for
            CuPy without a pool, and for JAX unless the call raised JAX's peak.
        host: The median seconds until the call returned. If that is nearly all of ``median`` on a
            GPU, the host is what limits the speed.
        error: What a row of ``over`` raised. It then has no ``times``, and its median is NaN.

    Example:
        >>> timing = devctx.benchmark(list, device="cpu", repeat=3)
        >>> len(timing.times), timing.device, timing.host <= timing.median
        (3, 'cpu', True)
    """

    __module__ = "devctx"  # Pickles name it, so it must not follow this file around.

    device: str
    first: float
    times: list[float]
    peak_memory: int | None
    host: float | None = None
    error: str | None = None

    def _quartiles(self) -> list[float]:
        if len(self.times) < 2:
            return (self.times or [nan]) * 3
        return statistics.quantiles(self.times, method="inclusive")

    @property
    def median(self) -> float:
        return statistics.median(self.times or [nan])

    @property
    def iqr(self) -> float:
        """The spread of the middle half of the samples."""
        low, _, high = self._quartiles()
        return high - low

    @property
    def noisy(self) -> bool:
        """Whether the spread is over a quarter of the median, which is then not to be trusted."""
        return self.iqr > self.median / 4

    def to_dict(self) -> dict[str, Any]:
        """Everything, as values that `json.dumps` takes. What a failed row lacks is None."""
        found = asdict(self) | {"median": self.median, "iqr": self.iqr, "noisy": self.noisy}
        if self.error:
            found.update(first=None, median=None, iqr=None)
        return found

    def __repr__(self) -> str:
        facts = f"IQR {_seconds(self.iqr)}, {len(self.times)} samples"
        facts += f", first call {_seconds(self.first)}"
        if self.peak_memory is not None:
            facts += f", peak memory {_bytes(self.peak_memory)}"
        if self.noisy:
            facts += ", noisy"
        return self.error or f"{_seconds(self.median)} on {self.device} ({facts})"


class Comparison(tables.Shown, dict[K, Timing]):
    """What `benchmark` returns for several functions, devices or cases. It creates no context.

    It is a dict of `Timing` objects, which prints as a table, and shows bars in a notebook. A row's
    key has the function's key, the device, and the case's values, as far as there is a dict of
    functions, a list of devices, and ``over``. If that is more than one thing, it is a tuple.

    Example:
        >>> found = devctx.benchmark({"zeros": lambda n: bytes(n)}, over={"n": [8, 64]}, repeat=3)
        >>> list(found)
        [('zeros', 8), ('zeros', 64)]
    """

    #: With a list of devices or with ``over``, each row's function and block, and its case.
    _blocks: dict[K, tuple[str, str]] = {}
    _cases: dict[K, dict[str, Any]] = {}
    #: The lines on the machine where the timings were taken.
    _notes = ""

    def __missing__(self, key: Any) -> Timing:
        """Find a device by any of its spellings, such as the one that `benchmark` was given."""
        parts = key if isinstance(key, tuple) else (key,)
        for place, part in enumerate(parts[:2]):
            with suppress(DevctxError):
                device = blocks.device(part).resolve()
                spelled: Any = key_of([*parts[:place], device, *parts[place + 1 :]])
                if spelled in self._blocks:
                    return self[spelled]
        raise KeyError(key)

    def records(self) -> list[dict[str, Any]]:
        """Return a flat dict for each row, as `pandas.DataFrame` and `csv.DictWriter` take.

        It has ``function``, ``device``, the case's names, ``ran_on`` for the `Timing.device`,
        ``median``, ``ratio`` to the fastest row of the same case, ``iqr``, ``host``, ``first``,
        ``peak_memory``, ``noisy`` and ``error``. Times are in seconds, and what is unknown is None.
        """
        records = []
        for key, timing in self.items():
            name, device = self._blocks.get(key, (str(key), ""))
            case = self._cases.get(key)
            rivals = [x for other, x in self.items() if self._cases.get(other) is case and x.times]
            ratio = None if timing.error else timing.median / min(x.median for x in rivals)
            facts = timing.to_dict() | {"ran_on": timing.device, "ratio": ratio}
            label = {"function": name, "device": device or timing.device, **(case or {})}
            records.append(label | {field: facts[field] for field in FIELDS.split()[2:]})
        return records

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Everything, as values that `json.dumps` takes. A pair becomes "function on device"."""
        found = {}
        for key, timing in self.items():
            is_tuple = key in self._blocks and isinstance(key, tuple)
            found[self._label(key) if is_tuple else str(key)] = timing.to_dict()
        return found

    def _label(self, key: K, apart_from: str = "") -> str:
        """Return a row's function, its device, and the names and values of its case."""
        name, device = self._blocks[key]
        case = self._cases.get(key, {})
        values = (f", {each}={case[each]}" for each in case if each != apart_from)
        return f"{name} on {device or self[key].device}{''.join(values)}"

    def to_markdown(self) -> str:
        """Return the table, with the machine and the versions under it."""
        notes = map(tables.in_markdown, self._notes.splitlines())
        return "\n\n".join([tables.as_markdown(self._table()), *notes])

    def plot(self, ax: Any = None) -> Any:
        """Draw the median against the first name of ``over``, with a band for the middle half.

        It needs matplotlib. There is a line for each function and device, and for each value of the
        other names. The axes are logarithmic, unless the values are not all positive numbers.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.

        Returns:
            The axes. ``.figure.savefig(path)`` saves them.
        """
        names = [name for case in self._cases.values() for name in case]
        if not names:
            raise ValueError("plot() draws time against a name, so give benchmark() an over=")
        lines: dict[str, list[Any]] = {}
        for key, timing in self.items():
            point = self._cases[key][names[0]], *timing._quartiles()
            lines.setdefault(self._label(key, names[0]), []).append(point)
        return draw(lines, names[0], ax)

    def _parts(self) -> list[str | tables.Table]:
        return [self._table()]

    def _table(self) -> tables.Table:
        """Return the rows. A cell that would say nothing is empty, and so is a whole column."""
        table, on_the_cpu = [], all(each.device == "cpu" for each in self.values())
        records = self.records()
        longest = max((row["ratio"] or 1 for row in records), default=1)
        for key, row in zip(self, records, strict=True):
            device, median, ratio = row["device"], row["median"], row["ratio"]
            if row["ran_on"] != device:
                device += f" (ran on {row['ran_on']})"
            is_waited_for = row["host"] and row["host"] < 0.9 * median
            table.append(
                {name: str(value) for name, value in self._cases.get(key, {}).items()}
                | {
                    "function": row["function"],
                    "device": None if on_the_cpu and not self._blocks else device,
                    "median": _seconds(median),
                    "ratio": ratio and f"{ratio:.2f}",
                    "IQR": _seconds(row["iqr"]),
                    "host": _seconds(row["host"]) if is_waited_for else None,
                    "first call": _seconds(row["first"]),
                    "peak memory": _bytes(row["peak_memory"]),
                    "note": "noisy" if row["noisy"] else (row["error"] or "")[:120],
                    "": ratio and ratio / longest,
                }
            )
        return table


def key_of(parts: list[Any]) -> Any:
    """Return a row's key. A value that cannot be hashed, such as a list, is there as its text."""
    key = tuple(part if isinstance(part, Hashable) else repr(part) for part in parts)
    return key[0] if len(key) == 1 else key


def _seconds(value: float | None) -> str:
    """Write a time with three digits, in the unit that suits it."""
    if value is None:
        return ""
    if value >= 999:
        return f"{value:.0f} s"
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if value >= 0.9995 * size:  # Three digits would round this up to 1.
            return f"{value / size:.3g} {unit}"
    return f"{value / 1e-9:.3g} ns"


def _bytes(count: int | None) -> str:
    if count is None:
        return ""
    if count >= 2**20:
        return f"{count / 2**20:.1f} MiB"
    return f"{count / 2**10:.1f} KiB"
