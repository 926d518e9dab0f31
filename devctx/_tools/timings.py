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
        error: What a row of ``over`` raised. It then has no ``device`` and no ``times``, and its
            median is NaN.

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

    def _details(self) -> dict[str, str]:
        """Return what is shown after the median. What would say nothing is empty."""
        is_waited_for = self.host and self.host < 0.9 * self.median
        return {
            "IQR": _seconds(self.iqr),
            "host": _seconds(self.host) if is_waited_for else "",
            "first call": _seconds(self.first),
            "peak memory": _bytes(self.peak_memory),
            "": "noisy" if self.noisy else (self.error or "")[:120],
        }

    def __repr__(self) -> str:
        details = ", ".join(
            f"{name} {text}".strip() for name, text in self._details().items() if text
        )
        return self.error or f"{_seconds(self.median)} on {self.device} ({details})"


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

    #: Each row's function and the device of its block, if it had one, and its case.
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
        return {
            self._label(key) if isinstance(key, tuple) else str(key): timing.to_dict()
            for key, timing in self.items()
        }

    def _label(self, key: K, apart_from: str = "") -> str:
        """Return a row's function, its block's device, and the names and values of its case."""
        label = " on ".join(filter(None, self._blocks.get(key, [str(key)])))
        for name, value in self._cases.get(key, {}).items():
            if name != apart_from:
                label += f", {name}={value}"
        return label

    def to_markdown(self) -> str:
        """Return the table, with the machine and the versions under it."""
        notes = map(tables.in_markdown, self._notes.splitlines())
        return "\n\n".join([tables.as_markdown(*self._parts()), *notes])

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

    def _parts(self) -> list[Any]:
        table = []
        for (key, timing), row in zip(self.items(), self.records(), strict=True):
            device, ratio = row["device"], row["ratio"]
            if timing.device not in (device, ""):
                device += f" (ran on {timing.device})"
            table.append(
                {
                    **{name: str(value) for name, value in self._cases.get(key, {}).items()},
                    "function": row["function"],
                    "device": device,
                    "median": _seconds(timing.median),
                    "ratio": ratio and f"{ratio:.2f}",
                    "speed": ratio and 1 / ratio,
                    **timing._details(),
                }
            )
        return [table]


def key_of(parts: list[Any]) -> Any:
    """Return a row's key. A value that cannot be hashed, such as a list, is there as its text."""
    key = tuple(part if isinstance(part, Hashable) else repr(part) for part in parts)
    return key[0] if len(key) == 1 else key


def _seconds(value: Any) -> str:
    """Write a time with three digits, in the unit that suits it. NaN is left blank."""
    rounded = float(f"{value:.3g}")
    for unit, size in ("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9):
        if rounded >= size:
            return f"{rounded / size:g} {unit}"
    return ""


def _bytes(count: int | None) -> str:
    if count is None:
        return ""
    if count >= 2**20:
        return f"{count / 2**20:.1f} MiB"
    return f"{count / 2**10:.1f} KiB"
