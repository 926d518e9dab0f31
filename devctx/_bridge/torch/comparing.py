"""Comparing the bits of two tensors on a GPU, without a wait.

A tensor's version misses a write through ``.data``, a kernel of another library's, and batch
normalisation's statistics: https://github.com/pytorch/pytorch/issues/13402
"""

from __future__ import annotations

from typing import Any

import torch

from ..writes import SMALL, Comparison


def compare(copy: Any, original: Any) -> Comparison:
    pair = [x.detach().resolve_conj().reshape(-1).contiguous() for x in (copy, original)]
    pair = [x.view(torch.uint8) for x in pair]
    if copy.nbytes > SMALL or not original.is_contiguous():
        flag = pair[0].new_zeros(1)
        flag |= (pair[0] != pair[1]).any()
        pair = [flag, flag.new_zeros(1)]
    found = [x.to("cpu", non_blocking=True).numpy() for x in pair]
    event = torch.cuda.current_stream(copy.device).record_event()
    return Comparison(event.query, event.synchronize, *found)
