"""torch's default device through its private stack of modes: one mode at any depth of blocks.

A block hides every ``DeviceContext`` on torch's mode stack, and puts its own at the bottom, or
none for the CPU. Being a subclass, it is understood by ``get_default_device``,
``set_default_device``, checkpointing and ``torch.compile``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import _GLOBAL_DEVICE_CONTEXT as _default
from torch._C import _get_function_stack_at as _mode_at
from torch._C import _len_torch_function_stack as _depth
from torch._C import _pop_torch_function_stack as _pop
from torch._C import _push_on_torch_function_stack as _push
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext as _DeviceContext
from torch.utils._device import _device_constructors as _constructors

from ... import cuda
from ..._base.private import confirm
from ..._base.undo import Resume, Step, Undo, undoing
from ..._cuda import services
from . import data_loading, hooks

# Whether set_default_device takes over from a mode that it finds. If not, it has to exit ours.
_SUPERSEDES = hasattr(_DeviceContext("cpu"), "prev_mode")

_FACTORIES = _constructors()
_SAMPLING = data_loading.SAMPLING
_holders = services.block_hook_holders


class _Mode(_DeviceContext):  # type: ignore[misc]
    """Gives factories the block's device, and shows every call to `hooks` while that is needed."""

    def __init__(self, device: Any) -> None:
        self.default, self.on_gpu = device, device.type == "cuda"

    def __exit__(self, *_: object) -> None:
        _set_modes([mode for mode in _all_modes() if mode is not self])

    @property
    def device(self) -> Any:
        """The device as torch's own code reads it. On a GPU, that is whichever is current."""
        if self.on_gpu and not is_dynamo_compiling():
            return torch.device("cuda", cuda.current_gpu())
        return self.default

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Give a factory its device, and pass the call on.

        This runs for every call of torch's in a block, so the cases without keywords come first. A
        factory keeps to its generator's device, and pinned memory and samplers stay on the host.
        """
        if is_dynamo_compiling():
            # The compiler can trace only torch's own set, and guards on the current GPU's index.
            kwargs = kwargs or {}
            if func in _constructors() and kwargs.get("device") is None:
                if kwargs.get("generator") is not None:
                    kwargs["device"] = kwargs["generator"].device
                elif self.on_gpu:
                    kwargs["device"] = torch.device("cuda", torch.cuda.current_device())
                else:
                    kwargs["device"] = self.default
            return func(*args, **kwargs)
        if not kwargs:
            if func not in _FACTORIES:
                if _holders:
                    return hooks.call(func, args, {})
                return func(*args)
            if not _holders and func not in _SAMPLING:
                return func(*args, device=self.default)
            kwargs = {}
        if func in _FACTORIES and kwargs.get("device") is None:
            if kwargs.get("generator") is not None:
                kwargs["device"] = kwargs["generator"].device
            elif not (kwargs.get("pin_memory") or data_loading.is_sampling(func, kwargs)):
                kwargs["device"] = self.default
        if _holders:
            return hooks.call(func, args, kwargs)
        return func(*args, **kwargs)


def _all_modes() -> list[Any]:
    """The mode stack, from the bottom up."""
    return list(map(_mode_at, range(_depth())))


def _set_modes(modes: list[Any]) -> None:
    """Replace the whole stack. The first of the modes goes at the bottom."""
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


class _Placeholder(torch.overrides.BaseTorchFunctionMode):  # type: ignore[misc]
    """Keeps the place of a user's ``with torch.device``, whose exit pops whatever is on top."""

    def __init__(self, hidden: Any) -> None:
        self.hidden = hidden


def _restore(
    taken_off: Sequence[tuple[int, Any]] = (), placeholders: Sequence[Any] = (), default: Any = None
) -> Resume | None:
    """Take a block's mode off the stack, and put back those that it hid. It can be repeated.

    The body of the block may have changed the stack. Each mode that is found there is one of:

    - A placeholder, which gives its place back to the user's mode.
    - Any mode that is not a device's, which stays.
    - The block's own, or one that it hid, which goes or is put back.
    - One from ``set_default_device``, which ends with the block.
    - A ``with torch.device`` that is still open, which is resumed with the block.
    """
    if not (_depth() or taken_off):
        return None
    set_inside: Any = getattr(_default, "device_context", None)
    modes, still_open = [], []
    resume = Resume([], [])
    for mode in _all_modes():
        if mode in placeholders:
            modes.append(mode.hidden)
        elif not isinstance(mode, _DeviceContext) or any(mode is x.hidden for x in placeholders):
            modes.append(mode)
        elif type(mode) is _Mode or any(mode is each for _, each in taken_off):
            pass
        elif mode is set_inside:
            torch.utils._device.CURRENT_DEVICE = mode.old_device
            resume.in_the_block.append(functools.partial(torch.set_default_device, mode.device))
        else:
            still_open.append(mode)  # It is the user's own `with`, held across a yield.
    for position, mode in taken_off:
        modes.insert(position, mode)
    _set_modes(modes)
    _set_default(default)
    if still_open:
        resume.lasting.append(lambda: _set_modes(_all_modes() + still_open))
    return resume


def _replace(mode: Any) -> Undo:
    """Hide every device's mode, and put this one, if any, at the bottom."""
    modes, default = _all_modes(), getattr(_default, "device_context", None)
    kept = [mode] if mode else []
    taken_off, placeholders = [], []
    for position, each in enumerate(modes):
        if not isinstance(each, _DeviceContext):
            kept.append(each)
        elif type(each) is _Mode or each is default:
            taken_off.append((position, each))
        else:
            placeholders.append(_Placeholder(each))
            kept.append(placeholders[-1])
    try:
        _set_default(None if _SUPERSEDES else mode)
        _set_modes(kept)
        return functools.partial(_restore, taken_off, placeholders, default)
    except BaseException:
        _set_modes(modes)
        _set_default(default)
        raise


_mode_for = functools.cache(_Mode)


def step(device: Any) -> Step:
    """A block's step. An outermost block pushes its mode, and a repeated one does nothing."""
    # Factories follow the current GPU, as CuPy does, also inside either one's own guard.
    if device.type == "cuda":
        device = torch.device("cuda")
    mode = _mode_for(device)

    def enter_cpu() -> Undo:
        if not _depth():
            return _restore
        # In a GPU block, a mode still has to see the calls that name that GPU.
        if cuda.in_block() and services.is_watched():
            return _replace(mode)
        return _replace(None)

    def is_alone() -> bool:
        return _depth() == 1 and _mode_at(0) is mode

    def leave_outermost() -> Resume | None:
        if not is_alone():
            return _restore()
        _pop()
        return None

    def leave_nested() -> Resume | None:
        if is_alone():
            return None
        return _restore([(0, mode)])

    def enter() -> Undo:
        if not _SUPERSEDES:
            return _replace(mode)
        if _depth():
            if is_alone():
                return leave_nested
            return _replace(mode)
        try:
            _push(mode)
            return leave_outermost
        except BaseException:
            leave_outermost()
            raise

    return enter_cpu if device.type == "cpu" else enter


def has_a_block() -> bool:
    """Whether one of devctx's modes is on this thread's stack."""
    return _Mode in map(type, _all_modes())


def current() -> Any:
    """The default device. For one without an index, ``get_default_device`` would allocate."""
    devices = [mode.device for mode in _all_modes() if isinstance(mode, _DeviceContext)]
    if devices:
        return devices[-1]
    return torch.device("cpu")


def try_out() -> None:
    """Raise unless the stack, and then a block that is built on it, behave as they should."""
    depth = _depth()
    with torch.overrides.BaseTorchFunctionMode() as idle:  # It does no harm if it is left behind.
        confirm(_depth() == depth + 1 and _mode_at(depth) is idle, "it misreads the stack")
        confirm(_pop() is idle and _depth() == depth, "it does not pop a mode")
        _push(idle)
        confirm(_depth() == depth + 1 and _mode_at(depth) is idle, "it does not push a mode")
    before = _all_modes()
    with undoing(_replace(_Mode(torch.device("meta")))):
        confirm(torch.empty(0).is_meta, "a factory does not follow the mode")
        torch.set_default_device("cpu")
        confirm(_default.device_context is _all_modes()[0], "set_default_device is not seen")
    confirm(_all_modes() == before, "a block does not leave the stack as it was")
