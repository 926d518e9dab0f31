"""torch's sparse tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._base.errors import CopyNeeded, ExchangeError
from ..._base.locations import Location
from ..._base.sparse import Parts, SparseFormats

_LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
_FORMATS = {layout: name for name, layout in _LAYOUTS.items()}


class TorchSparse(SparseFormats):
    """torch's COO, CSR and CSC tensors, as far as they are plain matrices."""

    def __init__(self, locate: Callable[[Any], Location]) -> None:
        self._locate = locate

    def locate(self, matrix: Any) -> Location:
        return self._locate(matrix)

    def split(self, matrix: Any, *, may_copy: bool) -> Parts:
        """Coalescing would copy, so a COO tensor is left as it is unless autograd needs that."""
        format = _FORMATS.get(matrix.layout)
        if format is None or matrix.dim() != 2 or matrix.dense_dim():
            raise ExchangeError(
                "this sparse tensor is not a plain matrix in CSR, CSC or COO format. "
                "Call to_sparse_csr() or to_dense() first."
            )
        if format == "csr":
            arrays = [matrix.values(), matrix.crow_indices(), matrix.col_indices()]
        elif format == "csc":
            arrays = [matrix.values(), matrix.ccol_indices(), matrix.row_indices()]
        elif matrix.is_coalesced() or matrix.requires_grad:
            matrix = matrix.coalesce()
            arrays = [matrix.values(), *matrix.indices()]
        else:  # Repeated entries add up, in every framework.
            arrays = [matrix._values(), *matrix._indices()]
        if not (may_copy or all(each.is_contiguous() for each in arrays)):
            raise CopyNeeded("its parts are not contiguous")
        values, first, second = (each.contiguous() for each in arrays)
        # torch's own product of two CSR tensors on the host has its columns out of order.
        return Parts(format, tuple(matrix.shape), values, (first, second), is_sorted=False)

    def index_dtype(self, parts: Parts, widest: str) -> str:
        return "int64" if parts.format == "coo" else widest

    def join(self, parts: Parts) -> Any:
        """The indices of a COO tensor are copied, since torch keeps both rows in one array."""
        values, how = parts.values, {"device": parts.values.device, "check_invariants": False}
        if parts.format != "coo":
            layout = _LAYOUTS[parts.format]
            return torch.sparse_compressed_tensor(
                *parts.indices, values, parts.shape, layout=layout, **how
            )
        indices = torch.empty((2, len(values)), dtype=torch.int64, device=values.device)
        indices[0], indices[1] = parts.indices
        return torch.sparse_coo_tensor(indices, values, parts.shape, **how)
