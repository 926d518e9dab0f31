"""cupyx's sparse matrices."""

from __future__ import annotations

from typing import Any

from cupyx.scipy import sparse

from ..._base.locations import Location
from ..._base.sparse import Parts
from ..numpy.sparse import Scipy


class Cupyx(Scipy):
    """cupyx's matrices, which differ from SciPy's in their dtypes."""

    module = "cupyx.scipy.sparse"
    dtypes = "bool float32 float64 complex64 complex128"
    prefers_matrix = True

    def locate(self, matrix: Any) -> Location:
        return Location("cuda", matrix.data.device.id)

    def join(self, parts: Parts) -> Any:
        """To find out whether it is in order, cupyx would have the host wait."""
        matrix = super().join(parts)
        if parts.is_sorted:
            matrix.has_canonical_format = parts.format != "coo"
        return matrix

    def index_dtype(self, parts: Parts, widest: str) -> str:
        """Many of its routines have only 32-bit indices. A larger index is then refused."""
        fits = max(*parts.shape, parts.values.shape[0]) < 2**31
        return "int32" if fits or not hasattr(sparse, "csr_array") else "int64"
