"""torch's default device: at most one function mode in a thread, at any depth of blocks.

A block hides every ``DeviceContext`` on torch's mode stack, and puts its own at the bottom, or
none for the CPU. Being a subclass, it is understood by ``get_default_device``,
``set_default_device``, checkpointing and ``torch.compile``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ... import cuda
from ...plugin import Resume, Step, Undo, entered, private, undoing
from . import data_loading, hooks

_PRIVATE = (
    private("torch.utils._device:DeviceContext"),
    private("torch.utils._device:_device_constructors"),
    private("torch:_GLOBAL_DEVICE_CONTEXT"),
    private("torch._C:_len_torch_function_stack"),
    private("torch._C:_push_on_torch_function_stack"),
    private("torch._C:_pop_torch_function_stack"),
    private("torch._C:_get_function_stack_at"),
)
_DeviceContext, _constructors, _default, _depth, _push, _pop, _mode_at = _PRIVATE
_USABLE = all(_PRIVATE)

# Whether set_default_device takes over from a mode that it finds. If not, it has to exit ours.
_SUPERSEDES = _USABLE and hasattr(_DeviceContext("cpu"), "prev_mode")

_FACTORIES = _constructors() if _USABLE else set()
_SAMPLING = data_loading.SAMPLING
_CURRENT_GPU = torch.device("cuda")
#: While this is empty, no thread's GPU is pending or held.
_holders = cuda.hooks.holders


class _Mode(_DeviceContext if _USABLE else object):  # type: ignore[misc]
    def __init__(self, device: Any) -> None:
        self.named, self.on_gpu = device, device.type == "cuda"
        # Factories follow the current GPU, as CuPy does, also inside either one's own guard.
        self.default = _CURRENT_GPU if self.on_gpu else device

    def __exit__(self, *_: object) -> None:
        _set_modes([mode for mode in _all_modes() if mode is not self])

    @property
    def device(self) -> Any:
        if self.on_gpu and not is_dynamo_compiling():
            return torch.device("cuda", cuda.current_gpu())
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
            if func not in _FACTORIES:
                return hooks.call(func, args, {}) if _holders else func(*args)
            if not _holders and func not in _SAMPLING:
                return func(*args, device=self.default)
            kwargs = {}
        if func in _FACTORIES and kwargs.get("device") is None:
            if kwargs.get("generator") is not None:
                kwargs["device"] = kwargs["generator"].device
            elif not (kwargs.get("pin_memory") or data_loading.is_sampling(func, kwargs)):
                kwargs["device"] = self.default
        return hooks.call(func, args, kwargs) if _holders else func(*args, **kwargs)


def _all_modes() -> list[Any]:
    """The mode stack, from the bottom up."""
    return list(map(_mode_at, range(_depth())))


def _set_modes(modes: list[Any]) -> None:
    try:
        while _depth():
            _pop()
        for mode in modes:
            _push(mode)
    except KeyboardInterrupt:  # Half a stack would lose other people's modes.
        _set_modes(modes)
        raise


def _set_default(mode: Any) -> None:
    """Set the mode that ``set_default_device`` takes for the one that it set last."""
    if mode is None:
        vars(_default).pop("device_context", None)
    else:
        _default.device_context = mode


def _restore(hidden: Sequence[tuple[int, Any]] = (), default: Any = None) -> Resume | None:
    """Take a block's mode off the stack, and put back those that it hid. It can be repeated."""
    if not (_depth() or hidden):
        return None
    set_inside: Any = getattr(_default, "device_context", None)
    modes, still_open = [], []
    for mode in _all_modes():
        if not isinstance(mode, _DeviceContext):
            modes.append(mode)
        elif type(mode) is _Mode or any(mode is each for _, each in hidden):
            pass
        elif mode is set_inside:
            torch.utils._device.CURRENT_DEVICE = mode.old_device
        else:
            still_open.append(mode)  # It is the user's own `with`, held across a yield.
    for position, mode in hidden:
        modes.insert(position, mode)
    _set_modes(modes)
    _set_default(default)
    return Resume(lambda: _set_modes(_all_modes() + still_open)) if still_open else None


def _pop_own() -> Resume | None:
    """`_restore`, for the common case of a stack that was empty and is as the block left it."""
    try:
        if type(mode := _pop()) is _Mode:
            return None
        _push(mode)
    except RuntimeError:  # It has been popped already.
        pass
    return _restore()


def _replace(mode: Any) -> Undo:
    """Hide every device's mode, and put this one, if any, at the bottom."""
    modes, default = _all_modes(), getattr(_default, "device_context", None)
    hidden = [pair for pair in enumerate(modes) if isinstance(pair[1], _DeviceContext)]
    others = [each for each in modes if not isinstance(each, _DeviceContext)]
    try:
        _set_default(None if _SUPERSEDES else mode)
        _set_modes([mode, *others] if mode else others)
        return functools.partial(_restore, hidden, default)
    except BaseException:
        _set_modes(modes)
        _set_default(default)
        raise


def _host_block() -> AbstractContextManager[None] | None:
    return undoing(step(torch.device("cpu"))()) if _Mode in map(type, _all_modes()) else None


_keep_loaders_on_host = functools.cache(lambda: data_loading.keep_on_host(_host_block))


@functools.cache
def step(device: Any) -> Step:
    if not _USABLE:
        return lambda: entered(torch.device(str(device)))
    mode = _Mode(device)

    def enter_cpu() -> Undo:
        if not _depth():
            return _restore
        # In a GPU block, a mode still has to see the calls that name that GPU.
        return _replace(mode if cuda.in_block() and cuda.is_watched() else None)

    def enter() -> Undo:
        if _depth() or not _SUPERSEDES:
            return _replace(mode)
        try:
            _push(mode)
            return _pop_own
        except BaseException:
            _pop_own()
            raise

    if device.type == "cpu":
        return enter_cpu
    _keep_loaders_on_host()
    return enter


def current() -> Any:
    """The default device. For one without an index, ``get_default_device`` would allocate."""
    if not _USABLE:
        return torch.get_default_device()
    devices = [mode.device for mode in _all_modes() if isinstance(mode, _DeviceContext)]
    return devices[-1] if devices else torch.device("cpu")
