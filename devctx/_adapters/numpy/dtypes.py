"""NumPy's dtypes by name, which are CuPy's and JAX's too."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy

from ..._base.buffer import PLAIN_DTYPES
from ..._base.errors import ExchangeError
from ..._base.loading import load

PLAIN = frozenset(map(numpy.dtype, PLAIN_DTYPES))


def exists(name: str) -> bool:
    """Whether NumPy, or else an installed ml_dtypes, has a dtype of this name."""
    try:
        named(name, "numpy")
    except ExchangeError:
        return False
    return True


@functools.cache
def named(name: str, framework: str) -> Any:
    """NumPy's or ml_dtypes' dtype. ``framework`` is who lacks it, in the error."""
    if hasattr(numpy, name):
        return numpy.dtype(name)
    try:
        return numpy.dtype(getattr(load("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise ExchangeError(
            f"{framework} has no dtype {name} without a recent ml_dtypes. "
            "Install that package, or cast the array first."
        ) from None


def is_narrow(dtype: Any) -> bool:
    """Whether it is one of ml_dtypes' with fewer than 8 bits, such as int4."""
    return bool(re.fullmatch(r"u?int[124]|float[46]_\w+", str(dtype)))
