"""Copies to, from and between GPUs, which touch no other GPU."""

from __future__ import annotations

from typing import Any

import torch

from ... import cuda
from .gpu import ROCM, streams


def copy(tensor: Any, device: Any) -> Any:
    """``tensor.to(device, copy=True)``, where one end or both are on a GPU."""
    between = tensor.is_cuda and device.type == "cuda" and tensor.device != device
    ordinary = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if between and ordinary and not ROCM:
        return _PeerCopy.apply(tensor, device)
    with cuda.on_gpu(device.index if device.type == "cuda" else tensor.get_device()):
        return tensor.to(device, copy=True)


class _PeerCopy(torch.autograd.Function):  # type: ignore[misc]
    """torch's own copy between two GPUs can create a context on every GPU in the machine."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, device: Any) -> Any:
        """Make the source dense on its own GPU, and have the driver copy the bytes."""
        ctx.devices = tensor.device, device
        with cuda.on_gpu(device.index):
            target = torch.empty_like(tensor, device=device)
        with cuda.on_gpu(tensor.get_device()):
            source = tensor.resolve_conj().resolve_neg()
            if source.stride() != target.stride():
                source = source.new_empty_strided(target.shape, target.stride()).copy_(source)
        to, from_ = streams.current(device.index), streams.current(source.get_device())
        cuda.copy(target.data_ptr(), to, source.data_ptr(), from_, source.nbytes)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return _PeerCopy.apply(grad, ctx.devices[0]), None

    @staticmethod
    def jvp(ctx: Any, tangent: Any, _: None) -> Any:
        return _PeerCopy.apply(tangent, ctx.devices[1])
