"""torch's default device: at most one function mode in a thread, at any depth of blocks.

torch keeps a single ``DeviceContext`` at the bottom of its mode stack. Ours is a subclass that
takes that place, so ``torch.device`` blocks, ``set_default_device``, ``get_default_device`` and
``torch.compile`` treat it as their own. For the CPU, the place is left empty.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._interfaces import Step, Undo
from ...runtimes.cuda import deferral
from .. import private
from . import gpu

_PRIVATE = (
    private("torch.utils._device:DeviceContext"),
    private("torch.utils._device:_device_constructors"),
    private("torch:_GLOBAL_DEVICE_CONTEXT"),
    private("torch._C:_len_torch_function_stack"),
    private("torch._C:_push_on_torch_function_stack"),
    private("torch._C:_pop_torch_function_stack"),
)
_DeviceContext, _constructors, _default, _depth, _push, _pop = _PRIVATE
_USABLE = all(_PRIVATE)

# Plain sets: a frozenset here silently turns torch.compile off.
_FACTORIES = _constructors() if _USABLE else set()
_WATCHED = _FACTORIES | gpu.MOVES
_SEEDS = {torch.empty, torch.as_tensor}
_SAMPLING = ("torch.utils.data.sampler", "torch.utils.data.dataloader")
_CURRENT_GPU = torch.device("cuda")


class _Mode(_DeviceContext if _USABLE else object):  # type: ignore[misc]
    def __init__(self, device: Any) -> None:
        self.named, self.on_gpu = device, device.type == "cuda"
        # Factories follow the current GPU, as CuPy does, also inside either one's own guard.
        self.default = _CURRENT_GPU if self.on_gpu else device

    @property
    def device(self) -> Any:
        if self.on_gpu and not is_dynamo_compiling():
            return torch.device("cuda", deferral.current())
        return self.named

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs:
            if func not in _WATCHED:
                return func(*args)
            kwargs = {}
        compiling = is_dynamo_compiling()
        if func in _FACTORIES and kwargs.get("device") is None:
            if kwargs.get("generator") is not None:
                kwargs["device"] = kwargs["generator"].device
            elif compiling:
                kwargs["device"] = self.named  # with its index, for compiled code to guard on
            # A DataLoader draws its seeds and weights for generators that are on the CPU.
            elif func not in _SEEDS or sys._getframe(1).f_globals.get("__name__") not in _SAMPLING:
                kwargs["device"] = self.default
        if not compiling and deferral.claims:
            gpu.before_call(func, args, kwargs)
        return func(*args, **kwargs)


def _swap(mode: Any) -> Any:
    """Put a mode, or None, in the device context's place, and return what was there."""
    earlier, others = None, []
    for _ in range(_depth()):
        top = _pop()
        if isinstance(top, _DeviceContext):
            earlier = top
        else:
            others.append(top)
    if mode is not None:
        _push(mode)
    while others:
        _push(others.pop())
    return earlier


def _restore(mode: Any = None, default: Any = None) -> None:
    if _depth():
        if getattr(_default, "device_context", None) is not None:
            torch.set_default_device(None)  # one that was set inside the block
        _swap(mode)
    elif mode is not None:
        _push(mode)
    if default is not None:
        _default.device_context = default


@functools.cache
def step(device: Any) -> Step:
    if not _USABLE:
        return functools.partial(_enter_publicly, str(device))
    mode = None if device.type == "cpu" else _Mode(device)

    def enter() -> Undo:
        if not _depth():
            if mode is not None:
                _push(mode)
            return _restore
        # Hidden meanwhile, or set_default_device would take our mode for the one it had set.
        default, _default.device_context = getattr(_default, "device_context", None), None
        return functools.partial(_restore, _swap(mode), default)

    return enter


def _enter_publicly(name: str) -> Undo:
    guard = torch.device(name)
    guard.__enter__()
    return functools.partial(guard.__exit__, None, None, None)


def current() -> Any:
    """The default device. For one without an index, ``get_default_device`` would allocate."""
    if not _USABLE:
        return torch.get_default_device()
    mode = _swap(None)
    _swap(mode)
    return torch.device("cpu") if mode is None else mode.device
