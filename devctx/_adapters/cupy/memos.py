"""Taking back what ``cupy.memoize(for_each_device=True)`` has filed under the wrong GPU.

In CuPy 14 it reads the current GPU in compiled code, past every hook. It stores the result under
that one, though the function's first use has carried out a pending switch meanwhile.
"""

from __future__ import annotations

import gc
import itertools
from typing import Any

import cupy

from ... import cuda
from ..._base.private import confirm, private_api
from ..._base.undo import Undo


@private_api(
    "CuPy's list of memoised results",
    fallback="cupy.clear_memo() is called when a pending switch has given a GPU its context",
)
def _memos() -> list[dict[Any, Any]]:
    """Compiled code keeps the list, so it is found as what refers to a new function's table."""
    result = object()
    function = cupy.memoize()(lambda: result)
    function()
    parts = gc.get_referents(*gc.get_referents(function))
    (memo,) = [x for x in parts if type(x) is dict and any(y is result for y in x.values())]
    confirm(list(memo) == [(-1, ())], "a key does not begin with the GPU")
    (memos,) = [x for x in gc.get_referrers(memo) if type(x) is list and x is not parts]
    return memos


def note(gpu: int) -> Undo:
    """Return what drops the results that are filed under this GPU from now on."""
    memos = _memos()
    if memos is None:
        in_use = cuda.gpus_in_use()

        def forget_all() -> None:
            if cuda.gpus_in_use() != in_use:
                cupy.clear_memo()

        return forget_all
    sizes = list(map(len, memos))

    def forget() -> None:
        if list(map(len, memos)) != sizes:
            for memo, size in itertools.zip_longest(memos[:], sizes, fillvalue=0):
                for key in list(memo)[size:]:  # type: ignore[arg-type]
                    if key[0] == gpu:
                        memo.pop(key, None)  # type: ignore[union-attr]

    return forget
