"""Getting values into NumPy, and into another dtype, without changing any in silence."""

from __future__ import annotations

from typing import Any

import numpy

from ...plugin import ExchangeError
from . import dtypes


def view_of(data: Any, copy: bool | None) -> Any:
    what, declared = f"this {type(data).__name__}", getattr(data, "dtype", None)
    if isinstance(data, bytes) and declared is None:  # NumPy would take it for one string.
        data = memoryview(data)
    try:
        array = numpy.asarray(data, copy=copy)
    except (ValueError, TypeError, RuntimeError) as error:
        advice = " Pass copy=None to allow a copy." if copy is False else ""
        raise ExchangeError(f"{what} cannot be read as an array: {error}{advice}") from error
    # A column of integers turns to floats to have NaN for its gaps, and so rounds the large ones.
    widened = getattr(declared, "kind", "") in ("i", "u", "b") and array.dtype.kind in "fO"
    if widened or (isinstance(gaps := getattr(data, "null_count", 0), int) and gaps):
        raise ExchangeError(f"{what} has null values. Fill or drop them first.")
    if array.dtype.kind == "f" and getattr(declared, "kind", "") != "f":  # So does a mixed table.
        size, kinds = abs(array), [getattr(data, name, "") for name in ("dtypes", "schema")]
        large = (size >= 2 / float(numpy.finfo(array.dtype).eps)) & (size <= numpy.float64(2**64))
        if large.any() and "int" in repr(kinds).lower():
            raise ExchangeError(
                f"{what} would have its large integers rounded to {array.dtype}. "
                "Hand its columns over one by one."
            )
    return array


def cast(array: Any, dtype: str) -> Any:
    try:
        new = dtypes.named(dtype, "numpy")
    except ExchangeError:
        return None
    try:
        return array.astype(new)
    except TypeError:  # ml_dtypes has no cast between some of its own types.
        return array.astype("float32").astype(new)


def cast_checked(array: Any, dtype: str) -> Any:
    if array.dtype.kind == "c":
        if array.imag.any():
            raise ExchangeError(f"{dtype} would lose imaginary parts. Take the real part first.")
        array = array.real
    integers = array.dtype.kind in "iu"
    if array.size and ("int" in dtype or (integers and dtype != "bool")):
        plain = array if array.dtype.isbuiltin != 2 else array.astype("float32")
        for value in (plain.min().item(), plain.max().item()):
            if not _fits(value, dtype):
                raise ExchangeError(
                    f"the {array.dtype.name} value {value} does not fit in {dtype}. "
                    "Choose a wider dtype, or clip the values first."
                )
    return cast(array, dtype)


def _fits(value: float, dtype: str) -> bool:
    if "int" in dtype:  # Python compares integers with floats exactly, and NaN is in no range.
        return bool(numpy.iinfo(dtype).min - 1 < value < numpy.iinfo(dtype).max + 1)
    with numpy.errstate(over="ignore"):
        rounded = numpy.array(value, "float32").astype(dtypes.named(dtype, "numpy"))
    return bool(numpy.isfinite(rounded.astype("float32")))
