"""torch's default device: at most one function mode in a thread, at any depth of blocks.

A block hides every ``DeviceContext`` on torch's mode stack, and puts its own at the bottom, or
none for the CPU. Being a subclass, it is understood by ``get_default_device``,
``set_default_device``, checkpointing and ``torch.compile``.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._interfaces import Resume, Step, Undo
from ..._undo import entered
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

# Whether set_default_device takes over from a mode that it finds. If not, it has to exit ours.
_SUPERSEDES = _USABLE and hasattr(_DeviceContext("cpu"), "prev_mode")

_FACTORIES = _constructors() if _USABLE else set()
_MOVES = gpu.MOVES
_WATCHED = _FACTORIES | _MOVES
_SEEDS = {(torch.empty, torch.int64), (torch.as_tensor, torch.float64)}
_SAMPLING = ("torch.utils.data.sampler", "torch.utils.data.dataloader")
_CURRENT_GPU = torch.device("cuda")


class _Mode(_DeviceContext if _USABLE else object):  # type: ignore[misc]
    def __init__(self, device: Any) -> None:
        self.named, self.on_gpu = device, device.type == "cuda"
        # Factories follow the current GPU, as CuPy does, also inside either one's own guard.
        self.default = _CURRENT_GPU if self.on_gpu else device

    def __exit__(self, *_: object) -> None:
        _push_all([mode for mode in _take_all() if mode is not self])

    @property
    def device(self) -> Any:
        if self.on_gpu and not is_dynamo_compiling():
            return torch.device("cuda", deferral.current())
        return self.named

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            # The compiler can trace only torch's own set, and guards on a device with an index.
            kwargs = kwargs or {}
            if func in _constructors() and kwargs.get("device") is None:
                generator = kwargs.get("generator")
                kwargs["device"] = self.named if generator is None else generator.device
            return func(*args, **kwargs)
        if not kwargs:
            if func not in _WATCHED:
                return func(*args)
            if not deferral.claims and func not in _MOVES:
                return func(*args, device=self.default)
            kwargs = {} if func in _MOVES else {"device": self.default}
        elif func in _FACTORIES and kwargs.get("device") is None:
            if kwargs.get("generator") is not None:
                kwargs["device"] = kwargs["generator"].device
            # A DataLoader draws its seeds and weights for generators that are on the CPU.
            elif (func, kwargs.get("dtype")) not in _SEEDS or _caller() not in _SAMPLING:
                kwargs["device"] = self.default
        if deferral.claims:
            gpu.before_call(func, args, kwargs)
        return func(*args, **kwargs)


def _caller() -> object:
    """The module that called the function that the mode is handling."""
    return sys._getframe(2).f_globals.get("__name__")


def _take_all() -> list[Any]:
    """Empty the mode stack, and return it from the bottom up."""
    return [_pop() for _ in range(_depth())][::-1]


def _push_all(modes: Iterable[Any]) -> None:
    for mode in modes:
        _push(mode)


def _exchange_default(new: Any) -> Any:
    """Of the mode that ``set_default_device`` takes for the one that it set last."""
    old = vars(_default).pop("device_context", None)
    if new is not None:
        _default.device_context = new
    return old


def _restore(hidden: Sequence[tuple[int, Any]] = (), default: Any = None) -> Resume | None:
    if not (_depth() or hidden):
        return None
    set_inside = _exchange_default(default)
    modes, still_open = [], []
    for mode in _take_all():
        if not isinstance(mode, _DeviceContext):
            modes.append(mode)
        elif type(mode) is _Mode:
            pass
        elif mode is set_inside:
            torch.utils._device.CURRENT_DEVICE = mode.old_device
        else:
            still_open.append(mode)  # the user's own `with`, held across a yield
    for position, mode in hidden:
        modes.insert(position, mode)
    _push_all(modes)
    return Resume(functools.partial(_push_all, still_open)) if still_open else None


def _pop_own() -> Resume | None:
    """`_restore`, for the common case of a stack that was empty and is as the block left it."""
    try:
        if type(mode := _pop()) is _Mode:
            return None
        _push(mode)
    except RuntimeError:  # something else has popped it
        pass
    return _restore()


@functools.cache
def step(device: Any) -> Step:
    if not _USABLE:
        return lambda: entered(torch.device(str(device)))
    mode = None if device.type == "cpu" else _Mode(device)

    def enter() -> Undo:
        if not _depth():
            if mode is None:
                return _restore
            if _SUPERSEDES:
                _push(mode)
                return _pop_own
        default = _exchange_default(None if _SUPERSEDES else mode)
        modes = _take_all()
        hidden = [pair for pair in enumerate(modes) if isinstance(pair[1], _DeviceContext)]
        _push_all([mode] if mode else [])
        _push_all(each for each in modes if not isinstance(each, _DeviceContext))
        return functools.partial(_restore, hidden, default)

    return enter


def current() -> Any:
    """The default device. For one without an index, ``get_default_device`` would allocate."""
    if not _USABLE:
        return torch.get_default_device()
    modes = _take_all()
    _push_all(modes)
    devices = [mode.device for mode in modes if isinstance(mode, _DeviceContext)]
    return devices[-1] if devices else torch.device("cpu")
