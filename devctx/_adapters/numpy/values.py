"""Getting values into NumPy, and into another dtype, without changing any in silence."""

from __future__ import annotations

import re
from typing import Any

import numpy

from ..._base.errors import ExchangeError
from ..._base.framework import NotNumbers, Unreadable
from . import dtypes

#: As pandas, polars and Arrow write the type of a column of integers or booleans.
_WHOLE = re.compile(r"(u?int\d+|bool(ean)?)(\[pyarrow\])?")
_HAS_INTEGERS = re.compile(r"\bu?int\d+")


def view_of(data: Any, copy: bool | None) -> Any:
    """A buffer, a column or a table as an array, or an error if that would change a value."""
    if isinstance(data, bytes) and not hasattr(data, "dtype"):
        data = memoryview(data)  # NumPy would take it for one string.
    columns = _columns_of(data)
    if columns is None:
        array = _read(data, copy)
        _check_column(data, array)
        return array
    # A table finds one dtype for all its columns, in which gaps and large integers can get lost.
    arrays = [_read(each, None) for each in columns]
    if any(map(_is_label, columns, arrays)):
        raise NotNumbers(
            f"this {type(data).__name__} has a column of text, dates or objects. "
            "Select its numeric columns first."
        )
    for column, array in zip(columns, arrays, strict=True):
        _check_column(column, array)
    table = _read(data, copy)
    if table.dtype.kind == "O":  # pandas does this for a mixture, and for its nullable types.
        if copy is False:
            raise ExchangeError(f"this {type(data).__name__} has to be copied. Pass copy=None.")
        table = numpy.stack(arrays, axis=1)
    for each in arrays:
        if each.dtype.kind in "iu" and not _survives(each, table.dtype.name):
            raise ExchangeError(
                f"this {type(data).__name__} would have its large integers rounded to "
                f"{table.dtype}. Hand its columns over one by one."
            )
    return table


def _columns_of(data: Any) -> list[Any] | None:
    """For a table of polars', Arrow's or pandas'."""
    for method in ("iter_columns", "itercolumns"):
        if hasattr(type(data), method):
            return list(getattr(data, method)())
    if hasattr(type(data), "columns") and hasattr(type(data), "items"):
        return [column for _, column in data.items()]
    return None


def _read(data: Any, copy: bool | None) -> Any:
    """``numpy.asarray``, with errors that tell an unreadable object from a needed copy."""
    try:
        return numpy.asarray(data, copy=copy)
    except (ValueError, TypeError, RuntimeError) as error:
        message = f"this {type(data).__name__} cannot be read as an array: {error}"
        if copy is not False:
            raise Unreadable(message) from error
    array = _read(data, None)
    if array.dtype.kind in "biufc":
        raise ExchangeError(f"{message} Pass copy=None to allow a copy.")
    return array


def _is_label(column: Any, array: Any) -> bool:
    """Whether a column has no numbers. One of integers or booleans may be read as objects too."""
    return array.dtype.kind not in "biufc" and not _WHOLE.fullmatch(_declared_type(column))


def _check_column(column: Any, array: Any) -> None:
    """Raise if reading a column as this array has hidden its gaps, or rounded its integers.

    A column of integers turns to floats or objects to mark its gaps. Arrow's dictionary columns
    may fill them with other values.
    """
    if _is_label(column, array):
        return
    count = getattr(column, "null_count", 0)
    has_gaps = array.dtype.kind == "O" or (isinstance(count, int) and count > 0)
    if array.dtype.kind == "f" and _HAS_INTEGERS.search(_declared_type(column)):
        has_gaps = has_gaps or bool(numpy.isnan(array).any())
        exact_below = 2.0 ** (numpy.finfo(array.dtype).nmant + 1)
        if not has_gaps and (abs(array) >= exact_below).any():  # It is a struct of several types.
            raise ExchangeError(
                f"this {type(column).__name__} would have its large integers rounded to "
                f"{array.dtype}. Hand its fields over one by one."
            )
    if has_gaps:
        name = type(column).__name__
        raise ExchangeError(f"this {name} has null values. Fill or drop them first.")


def _declared_type(column: Any) -> str:
    """Return the name of the type that a column's own library gives its values.

    For a categorical or a dictionary column, that is the type of its categories.
    """
    declared: Any = getattr(column, "dtype", None)
    if declared is None:
        declared = getattr(column, "type", "")
    if hasattr(declared, "categories"):
        declared = getattr(declared.categories, "dtype", declared)
    elif hasattr(declared, "index_type"):
        declared = declared.value_type
    return str(declared).lower()


def _survives(integers: Any, dtype: str) -> bool:
    """Whether a cast to this dtype changes none of them."""
    with numpy.errstate(all="ignore"):
        there = _plain(cast(integers, dtype).real)
        # The largest integers round up to a float that does not convert back.
        if there.size and not there.max().item() <= numpy.iinfo(integers.dtype).max:
            return False
        return bool(numpy.array_equal(there.astype(integers.dtype), integers))


def cast(array: Any, dtype: str) -> Any:
    """Cast without a look at the values."""
    new = dtypes.named(dtype, "numpy")
    try:
        return array.astype(new)
    except TypeError:  # ml_dtypes has no cast between some of its own types.
        return array.astype("float32").astype(new)


def cast_checked(array: Any, dtype: str, exact: bool) -> Any:
    """Cast, or raise if a value would not fit an integer dtype, or lose its imaginary part.

    An integer must not overflow a small float. With ``exact``, it must not be rounded either.
    """
    if exact and not _survives(array, dtype):
        raise ExchangeError(
            f"dtype={dtype!r} would round the integers in this {array.dtype.name} array. To cast "
            f'only floating-point arrays, pass dtype={{"floating": {dtype!r}}}.'
        )
    if array.dtype.kind == "c" and "complex" not in dtype:
        if array.imag.any():
            raise ExchangeError(f"{dtype} would lose imaginary parts. Take the real part first.")
        array = array.real
    is_to_integers = "int" in dtype
    if not (array.size and (is_to_integers or array.dtype.kind in "iu")):
        return cast(array, dtype)
    plain = _plain(array)
    for end in (plain.min(), plain.max()):
        if is_to_integers:  # Python compares integers with floats exactly, and NaN is in no range.
            fits = numpy.iinfo(dtype).min - 1 < end.item() < numpy.iinfo(dtype).max + 1
        else:
            with numpy.errstate(over="ignore"):
                fits = numpy.isfinite(_plain(cast(end, dtype)))
        if not fits:
            raise ExchangeError(
                f"the {array.dtype.name} value {end} does not fit in {dtype}. "
                "Choose a wider dtype, or clip the values first."
            )
    return cast(array, dtype)


def _plain(array: Any) -> Any:
    """ml_dtypes' types have few functions, so their values are looked at as float32."""
    return array.astype("float32") if array.dtype.isbuiltin == 2 else array
