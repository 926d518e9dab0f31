"""cupyx's sparse matrices."""

from __future__ import annotations

import inspect
from typing import Any

from cupyx.scipy import sparse

from ..._base.locations import Location
from ..._base.private import confirm, private_api
from ..._base.sparse import Parts
from ..numpy.sparse import Scipy


class Cupyx(Scipy):
    """cupyx's matrices, which differ from SciPy's in their dtypes and their constructors."""

    module = "cupyx.scipy.sparse"
    dtypes = "bool float32 float64 complex64 complex128"
    prefers_matrix = True

    def locate(self, matrix: Any) -> Location:
        return Location("cuda", matrix.data.device.id)

    def index_dtype(self, parts: Parts, widest: str) -> str:
        """Many of its routines have only 32-bit indices. A larger index is then refused."""
        fits = max(*parts.shape, parts.values.shape[0]) < 2**31
        return "int32" if fits or not hasattr(sparse, "csr_array") else "int64"

    def construct(self, cls: Any, parts: Parts) -> Any:
        """Skip the public constructor's checks if possible, since the host would wait for them."""
        if _has_unchecked_constructors():
            first, second = parts.indices
            if parts.format == "coo":
                matrix = cls._from_parts(parts.values, first, second, parts.shape)
                is_right = matrix.row is first and matrix.col is second
            else:
                matrix = cls._from_parts(parts.values, second, first, parts.shape)
                matrix.has_canonical_format = True
                is_right = matrix.indptr is first and matrix.indices is second
            if is_right and matrix.data is parts.values and matrix.shape == parts.shape:
                return matrix
            _has_unchecked_constructors.give_up("they do not keep the arrays that they are given")
        return super().construct(cls, parts)


@private_api(
    "cupyx's unchecked constructors",
    fallback="the host waits for the GPU while a sparse matrix is checked",
)
def _has_unchecked_constructors() -> bool:
    """Calling them needs a GPU, so what they give is checked at each call."""
    expected = {
        sparse.csr_matrix: "data indices indptr shape",
        sparse.coo_matrix: "data row col shape",
    }
    for cls, names in expected.items():
        found = list(inspect.signature(cls._from_parts).parameters)
        confirm(found[:4] == names.split(), "they take other arguments")
    return True
