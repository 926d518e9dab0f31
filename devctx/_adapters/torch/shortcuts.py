"""The fastest routes for plain tensors. Each declines, with None, whatever needs a closer look."""

from __future__ import annotations

from functools import cache, partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary as has_modes
from torch.utils import dlpack

from ..._base.buffer import PLAIN_DTYPES
from ..._base.capabilities import CAPSULE, Shortcut
from ..._base.locations import CPU, Location
from ..._base.private import confirm, private_api
from . import forward_mode, shared_memory, storages

_PLAIN = frozenset(getattr(torch, name) for name in (*PLAIN_DTYPES, "bfloat16"))
_COMPLEX = frozenset(dtype for dtype in _PLAIN if dtype.is_complex)
_ORDINARY = (Tensor, torch.nn.Parameter)
_to_capsule = dlpack.to_dlpack
_from_capsule = dlpack.from_dlpack


def exporter(form: str) -> Shortcut | None:
    """Return the shortcut from a tensor to that form, if there is one.

    Each reads torch's level of forward-mode AD directly, so none is offered unless that is trusted.
    """
    if form not in (CAPSULE, "numpy", "cupy") or not forward_mode.levels():
        return None
    _without_modes()
    if form == "cupy":
        return _to_cupy()
    shared_memory.install_hooks()
    return _host_capsule if form == CAPSULE else _to_numpy


def importer(form: str) -> Shortcut | None:
    """Return the shortcut from that form to a tensor, if there is one."""
    if form == CAPSULE:
        return _from_capsule  # type: ignore[no-any-return]
    if form == "numpy":
        return _from_numpy()
    if form == "cupy":
        return _from_cupy()
    return None


def copier(form: str, origin: Location, where: Location) -> Shortcut | None:
    """Return torch's own copy on one device, or between the host and a GPU."""
    if form != "torch":
        return None
    if origin == where:
        return lambda x: x.clone() if type(x) in _ORDINARY else None
    move = methodcaller("to", torch.device("cpu" if where == CPU else f"cuda:{where.index}"))
    return partial(past_the_modes, move)


@private_api("torch's switch for function modes", fallback="hand-overs in a block are slower")
def _without_modes() -> Any:
    """Return the class of a block in which no function mode sees a call."""
    without = torch._C.DisableTorchFunction
    with torch.device("meta"), without():
        confirm(not torch.empty(0).is_meta, "a mode still sees a call")
    return without


def past_the_modes(function: Shortcut, x: Any) -> Any:
    """Call a function on a tensor. A block's mode would make each look several times slower."""
    if type(x) in _ORDINARY and (without := _without_modes.value or _without_modes()):
        with without():
            return function(x)
    return function(x)


def _host_capsule(x: Any) -> Any:
    """Return a capsule of a plain tensor's alias, if the tensor is on the host."""
    if not x.is_cpu or (alias := _alias(x)) is None:
        return None
    shared_memory.note_view(alias)
    return _to_capsule(alias)


def _alias(x: Any) -> Any:
    """For a plain tensor, another that keeps its memory after ``x.data =`` or ``x.set_``."""
    if not (type(x) in _ORDINARY and forward_ad._current_level < 0):
        return None
    try:
        if (dtype := x.dtype) in _PLAIN and not (
            x.is_neg() or (x.requires_grad and is_grad_enabled())
        ):
            pointer = x.data_ptr()  # This raises if it is sparse or has no storage.
            if pointer and not pointer % dtype.itemsize and not x.is_nested:
                if dtype in _COMPLEX and x.is_conj():
                    return None
                return x.detach()
    except RuntimeError:
        pass
    return None


def _from_numpy() -> Shortcut:
    """NumPy is imported here, since torch does not need it."""
    from numpy import ndarray

    from ..numpy.dtypes import COMPLEX, PLAIN

    from_numpy, real = torch.from_numpy, PLAIN - COMPLEX

    def shortcut(x: Any) -> Any:
        if type(x) is ndarray and x.flags.behaved:
            try:
                if x.dtype in real:
                    return from_numpy(x)
                # To NumPy, a complex number need only be aligned as its parts are.
                if x.dtype in COMPLEX and not (y := from_numpy(x)).data_ptr() % x.itemsize:
                    return y
            except (ValueError, TypeError):  # A stride is negative, or is not in whole elements.
                pass
        return None

    return shortcut


@cache
def downloader() -> Shortcut:
    """Copies into an array that NumPy owns, which can be resized as any other can."""
    from numpy import dtype, ndarray

    dtypes = {getattr(torch, name): dtype(name) for name in PLAIN_DTYPES}
    from_numpy = torch.from_numpy

    def shortcut(x: Any) -> Any:
        if type(x) not in _ORDINARY or (own := dtypes.get(x.dtype)) is None:
            return None
        if x.requires_grad or forward_mode.has_tangent(x):
            return None
        try:
            strides = None
            if not x.is_contiguous():  # As `Tensor.cpu` does, keep the axes' order in memory.
                strides = [x.itemsize * n for n in torch.empty_like(x, device="meta").stride()]
            if not x.data_ptr():
                return None
            host = ndarray(x.shape, own, None, 0, strides)
        except RuntimeError:  # It is sparse or nested.
            return None
        from_numpy(host).copy_(x)
        return host

    return partial(past_the_modes, shortcut)


def _to_numpy(x: Any) -> Any:
    """Use ``Tensor.numpy``, which makes an alias itself, and keeps ``resize_`` from the storage."""
    if type(x) in _ORDINARY and forward_ad._current_level < 0:
        if has_modes(x) and _without_modes.value:
            return past_the_modes(_to_numpy, x)
        try:
            if x.is_cpu and x.data_ptr():
                view = x.numpy()
                shared_memory.note_view(view.base)
                return view
        except (TypeError, RuntimeError):  # It refuses all else that it cannot share.
            pass
    return None


# Between torch and CuPy on one stream, there is nothing to order and a bare capsule will do.


def _to_cupy() -> Shortcut:
    """Return the shortcut to CuPy. It declines unless the two have the same current stream."""
    from cupy import from_dlpack
    from cupy.cuda import get_current_stream

    from .gpu import streams

    def shortcut(x: Any) -> Any:
        if type(x) in _ORDINARY and has_modes(x) and _without_modes.value:
            return past_the_modes(shortcut, x)
        if x.is_cuda and (raw := streams.raw) is not None:
            handle = raw(index := x.get_device())
            if handle == get_current_stream(index).ptr and (alias := _alias(x)) is not None:
                streams.record(x, index, handle)
                storages.fix_while_alive(alias)
                try:
                    return from_dlpack(_to_capsule(alias))
                except NotImplementedError:  # It is bfloat16, and ml_dtypes is missing.
                    pass
        return None

    return shortcut


def _from_cupy() -> Shortcut:
    """Return the shortcut from CuPy. It declines unless the two have the same current stream."""
    from cupy import ndarray
    from cupy.cuda import get_current_stream

    from ..numpy.dtypes import PLAIN
    from .gpu import streams

    def shortcut(x: Any) -> Any:
        if type(x) is ndarray and x.dtype in PLAIN and streams.raw is not None:
            data = x.data
            index, pointer, size = data.device_id, data.ptr, x.itemsize
            # CuPy 14's capsule garbles these strides, even on an axis of length one:
            # https://github.com/cupy/cupy/issues/10172
            for step in x.strides:
                if step < 0 or step % size:
                    return None
            aligned = pointer and not pointer % size
            if aligned and streams.raw(index) == get_current_stream(index).ptr:
                try:
                    return _from_capsule(x.__dlpack__(stream=-1))
                except (BufferError, RuntimeError):  # It is managed memory.
                    pass
        return None

    return shortcut
