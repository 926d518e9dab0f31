"""Sparse matrices. Each is split into plain arrays, which cross as any others do."""

from __future__ import annotations

from typing import Any

from .._base.errors import CopyNeeded, ExchangeError
from .._base.framework import Framework
from . import cast
from .options import Options, refuse_copy
from .places import destination, visiting
from .transfer import convert


def convert_matrix(x: Any, source: Framework, options: Options) -> Any:
    """Split the matrix, convert its values and its indices, and join them in the target.

    Returns None for one of a framework's own arrays, if that can do all that is asked by itself.
    """
    formats: Any = source.sparse()
    origin = formats.locate(x)
    target, where = destination(source, origin, options)
    old = source.dtype_of(x)
    new = cast.new_dtype(options.casts, old)
    if target is source and source.owns(type(x)):
        if new == old or (cast.rounds_alike(old, new) and not cast.may_round(old, new)):
            return None
    elif (target, where, new) == (source, origin, old) and not options.copy:
        return x
    if (targets := target.sparse()) is None:
        raise ExchangeError(
            f"this {type(x).__name__} is sparse, and devctx cannot make a sparse matrix in "
            f"{target.name}. Call toarray() or to_dense() first."
        )
    if options.detach:
        x = source.detach(x)
    try:
        with visiting(origin):
            parts = formats.split(x, may_copy=options.copy is not False)
    except CopyNeeded as reason:
        refuse_copy(options, reason)
        raise
    if parts.is_matrix is None:
        parts = parts._replace(is_matrix=options.is_matrix)
    options = options._replace(target=target, where=where)
    values = convert(parts.values, source, options)
    widest = "int64" if "int64" in map(source.dtype_of, parts.indices) else "int32"
    casts = ((None, targets.index_dtype(parts, widest)),)
    if new != old:  # A matrix changes its indices in place, so it must not share only those.
        options = options._replace(copy=True)
    options = options._replace(casts=casts, exact=False)
    indices = tuple(convert(each, source, options) for each in parts.indices)
    with visiting(where):
        return targets.join(parts._replace(values=values, indices=indices))
