"""The fastest routes for plain tensors. Each declines, with None, whatever needs a closer look."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, from_numpy, is_grad_enabled
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary as has_modes
from torch.utils.dlpack import from_dlpack, to_dlpack

from ..._base.buffer import PLAIN_DTYPES
from ..._base.capabilities import CAPSULE, Shortcut
from ..._base.loading import loading
from ..._base.locations import CPU, Location
from ..._base.private import confirm, private_api
from . import forward_mode, shared_memory, storages

_NAMES = {getattr(torch, name): name for name in PLAIN_DTYPES}
ORDINARY = (Tensor, torch.nn.Parameter)


def exporter(form: str) -> Shortcut | None:
    """Return the shortcut from a tensor to that form, if there is one.

    Each reads torch's level of forward-mode AD directly, so none is offered unless that is trusted.
    """
    if form not in (CAPSULE, "numpy", "cupy") or not forward_mode.levels():
        return None
    if form == "cupy":
        return partial(past_the_modes, _to_cupy())
    shared_memory.install_hooks()
    _without_modes()
    return _host_capsule if form == CAPSULE else _to_numpy


def importer(form: str) -> Shortcut | None:
    """Return the shortcut from that form to a tensor, if there is one."""
    if form == "numpy":
        return _from_numpy()
    if form == "cupy":
        return _from_cupy()
    return from_dlpack if form == CAPSULE else None


def copier(form: str, origin: Location, where: Location) -> Shortcut | None:
    """Return torch's own copy on one device, or between the host and a GPU."""
    if form != "torch":
        return None
    device = torch.device("cpu" if where == CPU else f"cuda:{where.index}")
    return partial(past_the_modes, methodcaller("to", device, copy=True))


@private_api("torch's switch for function modes", fallback="hand-overs in a block are slower")
def _without_modes() -> Any:
    """Return the class of a block in which no function mode sees a call."""
    without = torch._C.DisableTorchFunction
    with torch.device("meta"), without():
        confirm(not torch.empty(0).is_meta, "a mode still sees a call")
    return without


def past_the_modes(function: Callable[..., Any], x: Any, *others: Any) -> Any:
    """Call a function on a tensor. A block's mode would make each look several times slower."""
    if has_modes(x) and type(x) in ORDINARY:
        if without := _without_modes.value or _without_modes():
            with without():
                return function(x, *others)
    return function(x, *others)


def _host_capsule(x: Any) -> Any:
    """Return a capsule of a plain tensor's alias, if the tensor is on the host."""
    if not (x.is_cpu and x.dtype in _NAMES and _plain_address(x)):
        return None
    shared_memory.note_view(alias := x.detach())
    storages.fix_on_host(alias)
    return to_dlpack(alias)


def _plain_address(x: Any) -> int:
    """Where an aligned tensor begins whose memory says all about it, or 0 for any other."""
    if type(x) not in ORDINARY or x.is_neg() or x.is_conj() or x.is_nested:
        return 0
    if forward_ad._current_level >= 0 or (x.requires_grad and is_grad_enabled()):
        return 0
    try:
        address: int = x.data_ptr()
    except RuntimeError:  # It is sparse, or has no storage.
        return 0
    return 0 if address % x.itemsize else address


def _from_numpy() -> Shortcut:
    """NumPy is imported here, since torch does not need it."""
    with loading:
        from numpy import ndarray

        from ..numpy.dtypes import PLAIN

    def shortcut(x: Any) -> Any:
        if type(x) is ndarray and x.flags.behaved and (dtype := x.dtype) in PLAIN:
            try:
                tensor = from_numpy(x)
            except (ValueError, TypeError):  # A stride is negative, or is not in whole elements.
                return None
            # To NumPy, a complex number need only be aligned as its parts are.
            if dtype.kind != "c" or not tensor.data_ptr() % x.itemsize:
                return tensor
        return None

    return shortcut


def downloader() -> Shortcut:
    """Copies into an array that NumPy owns, which can be resized as any other can."""
    with loading:
        from numpy import ndarray

    def shortcut(x: Any) -> Any:
        if not (x.dtype in _NAMES and _plain_address(x)):
            return None
        strides = None
        if not x.is_contiguous():  # As `Tensor.cpu` does, keep the axes' order in memory.
            strides = [x.itemsize * n for n in torch.empty_like(x, device="meta").stride()]
        host = ndarray(x.shape, _NAMES[x.dtype], None, 0, strides)
        from_numpy(host).copy_(x)
        return host

    return shortcut


def _to_numpy(x: Any) -> Any:
    """Use ``Tensor.numpy``, which makes an alias itself, and keeps ``resize_`` from the storage."""
    if type(x) not in ORDINARY:
        return None
    if has_modes(x) and _without_modes.value:
        return past_the_modes(_to_numpy, x)
    try:
        if x.is_cpu and forward_ad._current_level < 0 and x.data_ptr():
            view = x.numpy()
            shared_memory.note_view(view.base)
            return view
    except (TypeError, RuntimeError):  # It refuses all else that it cannot share.
        pass
    return None


# Between torch and CuPy on one stream, there is nothing to order.


def _to_cupy() -> Shortcut:
    """Return the shortcut to CuPy. It declines unless the two have the same current stream."""
    with loading:
        from cupy import ndarray
        from cupy.cuda import MemoryPointer, UnownedMemory, get_current_stream

        from ..numpy.dtypes import exists, named
        from .gpu import streams

    names = _NAMES | {torch.bfloat16: "bfloat16"}
    dtypes = {own: named(name, "cupy") for own, name in names.items() if exists(name)}

    def shortcut(x: Any) -> Any:
        if not (x.is_cuda and (dtype := dtypes.get(x.dtype))):
            return None
        handle = streams.raw(index := x.get_device())
        if handle != get_current_stream(index).ptr or not (address := _plain_address(x)):
            return None
        streams.record(x, index, handle)
        storage = x.untyped_storage()
        start = storage.data_ptr()
        memory = UnownedMemory(start, storage.nbytes(), storages.Hold(storage), index)
        strides = None if x.is_contiguous() else [x.itemsize * n for n in x.stride()]
        return ndarray(x.shape, dtype, MemoryPointer(memory, address - start), strides)

    return shortcut


def _from_cupy() -> Shortcut:
    """Return the shortcut from CuPy. It declines unless the two have the same current stream."""
    with loading:
        from cupy import ndarray
        from cupy.cuda import get_current_stream

        from ..numpy.dtypes import PLAIN
        from .gpu import streams

    def shortcut(x: Any) -> Any:
        if type(x) is ndarray and x.dtype in PLAIN:
            index, pointer, size = x.data.device_id, x.data.ptr, x.itemsize
            # CuPy 14's capsule garbles these strides, even on an axis of length one:
            # https://github.com/cupy/cupy/issues/10172
            for step in x.strides:
                if step < 0 or step % size:
                    return None
            aligned = pointer and not pointer % size
            if aligned and streams.raw(index) == get_current_stream(index).ptr:
                try:
                    return from_dlpack(x.__dlpack__(stream=-1))
                except (BufferError, RuntimeError):  # It is managed memory.
                    pass
        return None

    return shortcut
