"""What `benchmark` returns, and how that is shown."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from .._base.errors import DevctxError
from .._blocks import device as blocks
from . import tables

K = TypeVar("K")


@dataclass(frozen=True, repr=False)
class Timing:
    """What `benchmark` returns for one function. Showing it creates no context.

    Attributes:
        device: The device that the function ran on.
        first: The seconds that its first call took.
        times: The seconds for one call, in each sample. ``median`` and ``iqr`` are of these.
        peak_memory: The most bytes of GPU memory that a call took. It is None for work on the
            host, and where it cannot be known.

    Example:
        >>> sorted(devctx.benchmark(list, repeat=3).to_dict())
        ['device', 'first', 'iqr', 'median', 'peak_memory', 'times']
    """

    __module__ = "devctx"  # Pickles name it, so it must not follow this file around.

    device: str
    first: float
    times: list[float]
    peak_memory: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def iqr(self) -> float:
        """The spread of the middle half of the samples."""
        if len(self.times) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.times, method="inclusive")
        return high - low

    def to_dict(self) -> dict[str, Any]:
        """Everything, as values that `json.dumps` takes."""
        return asdict(self) | {"median": self.median, "iqr": self.iqr}

    def __repr__(self) -> str:
        facts = [
            f"IQR {_seconds(self.iqr)}",
            f"{len(self.times)} samples",
            f"first call {_seconds(self.first)}",
        ]
        if self.peak_memory is not None:
            facts.append(f"peak memory {_bytes(self.peak_memory)}")
        return f"{_seconds(self.median)} on {self.device} ({', '.join(facts)})"


class Comparison(dict[K, Timing]):
    """What `benchmark` returns for several functions or devices. Showing it creates no context.

    It is a dict of `Timing` objects. For a dict of functions it has the same keys, for a list of
    devices it has those, and for both it has pairs of a key and a device. It prints as a table with
    each median's ratio to the fastest, and shows bars in a notebook.

    Example:
        >>> print(devctx.benchmark({"list": list, "dict": dict}, repeat=3))
        function  median ...
    """

    #: If there was a list of devices, the function's name and the block's device for each key.
    _blocks: Mapping[K, tuple[str, str]] = {}

    def __missing__(self, key: Any) -> Timing:
        """Find a device by any of its spellings, such as the one that `benchmark` was given."""
        with suppress(DevctxError, TypeError, ValueError):
            if isinstance(key, tuple):
                name, spec = key
                spelled: Any = name, blocks.device(spec).resolve()
            else:
                spelled = blocks.device(key).resolve()
            if spelled in self._blocks:
                return self[spelled]
        raise KeyError(key)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Everything, as values that `json.dumps` takes. A pair becomes "function on device"."""
        found = {}
        for key, timing in self.items():
            is_pair = key in self._blocks and isinstance(key, tuple)
            if is_pair:
                name = " on ".join(self._blocks[key])
            else:
                name = str(key)
            found[name] = timing.to_dict()
        return found

    def _rows(self) -> tables.Rows:
        """Return the table. The columns for devices and memory are left out if they say nothing."""
        fastest = min(timing.median for timing in self.values())
        rows = []
        for key, timing in self.items():
            name, device = self._blocks.get(key, (str(key), timing.device))
            if device != timing.device:
                device += f" (ran on {timing.device})"
            rows.append(
                {
                    "function": name,
                    "device": device,
                    "median": _seconds(timing.median),
                    "ratio": f"{timing.median / fastest:.2f}",
                    "IQR": _seconds(timing.iqr),
                    "first call": _seconds(timing.first),
                    "peak memory": _bytes(timing.peak_memory),
                }
            )
        header = list(rows[0])
        if not self._blocks and all(row["device"] == "cpu" for row in rows):
            header.remove("device")
        if not any(row["peak memory"] for row in rows):
            header.remove("peak memory")
        return [header, *([row[title] for title in header] for row in rows)]

    def __repr__(self) -> str:
        return tables.as_text(self._rows())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        slowest = max(timing.median for timing in self.values())
        return tables.as_html(self._rows(), [timing.median / slowest for timing in self.values()])


def _seconds(value: float) -> str:
    """Write a time with three digits, in the unit that suits it."""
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
