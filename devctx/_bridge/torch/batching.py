"""``torch.vmap`` for a flat list of tensors, as a vectorised bridge needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._base.private import confirm, in_a_new_thread, private_api
from ..interface import Function, with_gaps

Axes = Sequence[int | None]


def vmap(function: Function, arrays: Sequence[Any], axes: Axes) -> list[Any]:
    """Map over the first axis of those arrays whose entry in ``axes`` is 0.

    The function may give None among its results, as a backward pass does. Each example draws its
    own random numbers, as it would in a call of its own.
    """
    present: list[bool] = []

    def without_nones(*xs: Any) -> list[Any]:
        found = function(*xs)
        present.extend(y is not None for y in found)
        return [y for y in found if y is not None]

    if bare := _bare_vmap():
        return with_gaps(bare(without_nones, arrays, axes), present)
    return with_gaps(torch.vmap(without_nones, axes, randomness="different")(*arrays), present)


@private_api("torch's batching of tensors", fallback="a vectorised bridge to torch is slower")
@in_a_new_thread
def _bare_vmap() -> Callable[[Function, Sequence[Any], Axes], list[Any]]:
    """``torch.vmap`` spends longer on its arguments' pytrees than a small layer takes to run."""
    from torch._C._functorch import (
        _add_batch_dim,
        _remove_batch_dim,
        _vmap_decrement_nesting,
        _vmap_increment_nesting,
    )

    def bare(function: Function, arrays: Sequence[Any], axes: Axes) -> list[Any]:
        size = len(arrays[axes.index(0)])
        level = _vmap_increment_nesting(size, "different")
        try:
            examples = [
                x if axis is None else _add_batch_dim(x, axis, level)
                for x, axis in zip(arrays, axes, strict=True)
            ]
            return [_remove_batch_dim(y, level, size, 0) for y in function(*examples)]
        finally:
            _vmap_decrement_nesting()

    def example(row: Any, shared: Any) -> list[Any]:
        return [row.sum() + shared, shared]

    # The public call also loads the rules that torch has only as decompositions.
    arrays, axes = [torch.arange(6).reshape(2, 3), torch.ones(1)], (0, None)
    both = zip(torch.vmap(example, axes)(*arrays), bare(example, arrays, axes), strict=True)
    confirm(all(torch.equal(*pair) for pair in both), "it does not give what torch.vmap does")
    return bare
