"""torch's default device through its private stack of modes: one mode at any depth of blocks.

A block hides every ``DeviceContext`` on torch's mode stack, and puts its own at the bottom, or
none for the CPU. Being a subclass, it is understood by ``get_default_device``,
``set_default_device``, checkpointing and ``torch.compile``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import _GLOBAL_DEVICE_CONTEXT as _default
from torch._C import _get_function_stack_at as _mode_at
from torch._C import _len_torch_function_stack as _depth
from torch._C import _pop_torch_function_stack as _pop
from torch._C import _push_on_torch_function_stack as _push
from torch.compiler import is_dynamo_compiling
from torch.utils._device import DeviceContext as _DeviceContext
from torch.utils._device import _device_constructors as _constructors

from ..._base.private import confirm
from ..._base.registry import registry
from ..._base.settings import Setting
from .data_loading import is_sampling

_FACTORIES = _constructors()
#: Once GPU blocks can wait for their first use, every call is made through the first of these,
#: and the second says whether one is waiting in this thread.
watch: Callable[..., Any] | None = None
is_watching: Callable[[], bool] = bool


class _Mode(_DeviceContext):  # type: ignore[misc]
    """Gives factories the block's device."""

    def __init__(self, device: Any) -> None:
        self.default, self.on_gpu = device, device.type == "cuda"

    def __exit__(self, *_: object) -> None:
        _set_modes([mode for mode in _all_modes() if mode is not self])

    @property
    def device(self) -> Any:
        """The device as torch's own code reads it. On a GPU, that is whichever is current."""
        if self.on_gpu and not is_dynamo_compiling():
            return torch.device("cuda", registry.gpu.current())
        return self.default

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Give a factory its device, and pass the call on.

        A factory keeps to its generator's device, and pinned memory and samplers stay on the host.
        """
        kwargs, is_compiling = kwargs or {}, is_dynamo_compiling()
        # The compiler can trace only torch's own set.
        is_factory = func in (_constructors() if is_compiling else _FACTORIES)
        if func is torch.normal:
            is_factory = (len(args) > 2 or "size" in kwargs) and kwargs.get("out") is None
        if is_factory and kwargs.get("device") is None:
            if kwargs.get("generator") is not None:
                kwargs["device"] = kwargs["generator"].device
            elif is_compiling:  # It guards on the current GPU's index.
                kwargs["device"] = self.default
                if self.on_gpu:
                    kwargs["device"] = torch.device("cuda", torch.cuda.current_device())
            elif not (kwargs.get("pin_memory") or is_sampling(func, kwargs)):
                kwargs["device"] = self.default
        if watch and not is_compiling:
            return watch(func, args, kwargs)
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


#: Keeps the place of a user's ``with torch.device``, whose exit pops whatever is on top.
_PLACEHOLDER = torch.overrides.BaseTorchFunctionMode()
# Whether set_default_device takes over from a mode that it finds. If not, it has to exit ours.
SUPERSEDES = hasattr(_DeviceContext("cpu"), "prev_mode")


class _Modes(NamedTuple):
    """The devices' modes of a thread. For none there is None, and one of ours stands for itself."""

    #: The one that ``set_default_device`` takes for the one that it set last.
    default: Any
    bottom: Any
    #: Those of the user's ``with torch.device``.
    users: list[Any]


def _read() -> Any:
    if not (depth := _depth()):
        return None
    if depth == 1 and type(mode := _mode_at(0)) is _Mode:
        return mode
    return _read_all()


def _write(modes: Any) -> None:
    """Make these the only devices' modes. As a rule, that is one push or one pop."""
    if not (depth := _depth()):
        if modes is None or modes is _HOST:
            return None
        if type(modes) is _Mode:
            return _push(modes)  # type: ignore[no-any-return]
    elif depth == 1 and type(found := _mode_at(0)) is _Mode:
        if modes is None:
            return _pop()  # type: ignore[no-any-return]
        if modes is found:
            return None
    return _write_all(modes)


def _read_all() -> _Modes:
    default, bottom, users = getattr(_default, "device_context", None), None, []
    for mode in _all_modes():
        if type(mode) is _Mode or mode is default:
            bottom = mode
        elif isinstance(mode, _DeviceContext):
            users.append(mode)
    return _Modes(default, bottom, users)


def _write_all(modes: Any) -> None:
    """Any mode that is not a device's stays where it is."""
    if modes is _HOST and not is_watching():
        modes = None
    if type(modes) is not _Modes:
        modes = _Modes(None if SUPERSEDES else modes, modes, [])
    default, bottom, users = modes
    replaced = default, getattr(_default, "device_context", None)
    stack = [mode for mode in _all_modes() if type(mode) is not _Mode and mode not in replaced]
    stack = [_PLACEHOLDER if isinstance(mode, _DeviceContext) else mode for mode in stack]
    places = [place for place, mode in enumerate(stack) if mode is _PLACEHOLDER]
    for place, mode in zip(reversed(places), reversed(users), strict=False):
        stack[place] = mode
    _set_modes([bottom, *stack] if bottom else stack)
    _default.device_context = default
    if not default:
        del _default.device_context


MODES = Setting(_read, _write) if SUPERSEDES else Setting(_read_all, _write_all)
_mode_for = functools.cache(_Mode)
#: A CPU block has this only inside a GPU block that waits, to see the calls that name that GPU.
_HOST = _mode_for(torch.device("cpu"))


def value_for(device: Any) -> Any:
    """Factories follow the current GPU, as CuPy does, also inside either one's own guard."""
    return _mode_for(torch.device(device.type) if device.type in ("cpu", "cuda") else device)


def has_a_block() -> bool:
    """Whether one of devctx's modes is on this thread's stack."""
    return _Mode in map(type, _all_modes())


def current() -> Any:
    """The default device. For one without an index, ``get_default_device`` would allocate."""
    devices = [mode.device for mode in _all_modes() if isinstance(mode, _DeviceContext)]
    return devices[-1] if devices else torch.device("cpu")


def try_out() -> None:
    """Raise unless the stack, and then a block that is built on it, behave as they should."""
    depth = _depth()
    with torch.overrides.BaseTorchFunctionMode() as idle:  # It does no harm if it is left behind.
        confirm(_depth() == depth + 1 and _mode_at(depth) is idle, "it misreads the stack")
        confirm(_pop() is idle and _depth() == depth, "it does not pop a mode")
        _push(idle)
    before, saved = _all_modes(), MODES.get()
    try:
        MODES.set(value_for(torch.device("meta")))
        confirm(torch.empty(0).is_meta, "a factory does not follow the mode")
        torch.set_default_device("cpu")
        confirm(_default.device_context is _all_modes()[0], "set_default_device is not seen")
    finally:
        MODES.set(saved)
    confirm(_all_modes() == before, "a block does not leave the stack as it was")
