"""Comparing the bits of two CuPy arrays, without a wait."""

from __future__ import annotations

from typing import Any

import cupy
import cupyx

from .. import cuda
from .writes import SMALL, Comparison

_flag_differences = cupy.ElementwiseKernel(
    "T a, T b", "raw bool flag", "if (a != b) flag[0] = true", "devctx_flag_differences"
)


def compare(copy: Any, original: Any) -> Comparison:
    with cuda.on_gpu(copy.data.device_id):
        pair = [copy, original]
        if copy.nbytes > SMALL or not (copy.flags.c_contiguous and original.flags.c_contiguous):
            data = [cupy.ascontiguousarray(x).reshape(-1).view("u1") for x in pair]
            pair = [cupy.zeros(1, bool), cupy.zeros(1, bool)]
            _flag_differences(*data, pair[0])
        found = [x.get(out=cupyx.empty_like_pinned(x), blocking=False) for x in pair]
        event = cupy.cuda.get_current_stream().record()
    return Comparison(lambda: event.done, event.synchronize, *found)
