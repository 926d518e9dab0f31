"""What `devctx.to` needs from a framework that has sparse matrices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .locations import Location


class Parts(NamedTuple):
    """A sparse matrix as contiguous 1-d arrays."""

    #: "csr", "csc" or "coo".
    format: str
    shape: tuple[int, ...]
    values: Any
    #: For "coo", the rows and the columns. Otherwise the offset of each row or column, and then the
    #: indices within those, which are sorted and never repeat if ``is_sorted``.
    indices: tuple[Any, Any]
    #: Whether ``*`` is the matrix product, as in SciPy's older classes. None if there is one class.
    is_matrix: bool | None = None
    is_sorted: bool = True


class SparseFormats(ABC):
    """One framework's sparse matrices, as plain arrays and back."""

    @abstractmethod
    def locate(self, matrix: Any) -> Location: ...

    @abstractmethod
    def split(self, matrix: Any, *, may_copy: bool) -> Parts:
        """Raises `ExchangeError` for another format, and `CopyNeeded` if it may not copy."""

    @abstractmethod
    def index_dtype(self, parts: Parts, widest: str) -> str:
        """The dtype that `join` needs the indices in, given the wider of their present ones."""

    @abstractmethod
    def join(self, parts: Parts) -> Any:
        """A matrix over the framework's own arrays, which it shares where it can."""
