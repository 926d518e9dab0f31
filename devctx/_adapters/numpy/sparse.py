"""SciPy's sparse matrices, whose interface cupyx's have too."""

from __future__ import annotations

from typing import Any

from ..._base.errors import CopyNeeded, ExchangeError
from ..._base.loading import load
from ..._base.locations import CPU, Location
from ..._base.sparse import Parts, SparseFormats


class Scipy(SparseFormats):
    """SciPy's matrices and sparse arrays, as the sparse formats of NumPy."""

    module = "scipy.sparse"
    #: The dtypes that it can compute in.
    dtypes = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64"
    dtypes += " complex64 complex128"
    #: The sort of class for a source that has only one.
    prefers_matrix = False

    def locate(self, matrix: Any) -> Location:
        return CPU

    def split(self, matrix: Any, *, may_copy: bool) -> Parts:
        """A CSR or CSC matrix with unsorted or repeated indices is copied, and never changed."""
        if len(matrix.shape) != 2:
            raise ExchangeError("a sparse array has to have two axes. Reshape it first.")
        if matrix.format not in ("csr", "csc", "coo"):
            raise ExchangeError(
                f"this sparse {type(matrix).__name__} is not a matrix in CSR, CSC or COO format. "
                "Call tocsr() first."
            )
        if matrix.format == "coo":
            arrays = [matrix.data, matrix.row, matrix.col]
        else:
            if not matrix.has_canonical_format:  # torch and cuSPARSE take that for granted.
                if not may_copy:
                    raise CopyNeeded("its indices are out of order, or repeat")
                matrix = matrix.copy()
                matrix.sum_duplicates()
            arrays = [matrix.data[: matrix.nnz], matrix.indptr, matrix.indices[: matrix.nnz]]
        if not (may_copy or all(each.flags.c_contiguous for each in arrays)):
            raise CopyNeeded("its parts are not contiguous")
        values, first, second = (x if x.flags.c_contiguous else x.copy() for x in arrays)
        is_matrix = isinstance(matrix, self.library().spmatrix)
        return Parts(matrix.format, tuple(matrix.shape), values, (first, second), is_matrix)

    def index_dtype(self, parts: Parts, widest: str) -> str:
        return "int64" if max(parts.shape) >= 2**31 else widest

    def join(self, parts: Parts) -> Any:
        """Keep the source's sort of class if it has one, since ``*`` differs between them."""
        if parts.values.dtype.name not in self.dtypes.split():
            raise ExchangeError(
                f"{self.module} has no matrices of {parts.values.dtype.name}. Cast it with dtype=."
            )
        is_matrix = self.prefers_matrix if parts.is_matrix is None else parts.is_matrix
        cls = getattr(self.library(), f"{parts.format}_matrix")
        if not is_matrix:
            cls = getattr(self.library(), f"{parts.format}_array", cls)
        # It starts empty, since cupyx's constructor would have the host wait while it checks.
        matrix = cls(parts.shape, dtype=parts.values.dtype)
        matrix.data = parts.values
        if parts.format != "coo":
            matrix.indptr, matrix.indices = parts.indices
        else:
            matrix.row, matrix.col = parts.indices
            matrix.has_canonical_format = False
        return matrix

    def library(self) -> Any:
        """Import the module only now, since devctx does not depend on it."""
        try:
            return load(self.module)
        except ImportError as error:
            raise ExchangeError(f"a sparse matrix needs {self.module}: {error}") from None
