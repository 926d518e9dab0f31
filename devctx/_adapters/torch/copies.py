"""torch's own copy between two GPUs can create a context on every GPU in the machine."""

from __future__ import annotations

from typing import Any

import torch

from ... import cuda
from .gpu import streams


class PeerCopy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Any, device: Any) -> Any:
        """Make the source contiguous on its own GPU, and have the driver copy the bytes."""
        ctx.devices = tensor.device, device
        with cuda.on_gpu(tensor.get_device()):
            source = tensor.resolve_conj().resolve_neg().contiguous()
        with cuda.on_gpu(device.index):
            target = torch.empty_like(source, device=device)
        to, from_ = streams.current(device.index), streams.current(source.get_device())
        cuda.copy(target.data_ptr(), to, source.data_ptr(), from_, source.nbytes)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return PeerCopy.apply(grad, ctx.devices[0]), None

    @staticmethod
    def jvp(ctx: Any, tangent: Any, _: None) -> Any:
        return PeerCopy.apply(tangent, ctx.devices[1])
