"""Deferral for CuPy, which cannot name a GPU without creating its context.

While a switch is pending, every way into CuPy that depends on the current GPU is wrapped:

- What *uses* the GPU carries out the switch first. It has to be first: a kernel reads the GPU
  before it allocates, and switching under it would file it in the wrong GPU's cache. So the
  hooks are on the kernels' types, which also catches names that were bound earlier.
- What only *asks* is answered for the pending GPU, which stays without a context.
- What works on an array's or a stream's *own* GPU visits that one, and leaves the switch pending.

Allocations deep inside compiled code are caught by a thread-local allocator. It is armed only
as an array is being made, and steps aside for anything that reads or sets the allocator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy
from cupy import _core, cuda
from cupy.cuda import device, memory, pinned_memory, stream
from cupy.random import _bit_generator
from cupy_backends.cuda.api import runtime

from ..._patches import Patches, Wrap
from ...runtimes.cuda import deferral
from ...runtimes.cuda.deferral import settle_first

Function = Callable[..., Any]

_RUNTIME_USERS = """
    deviceSynchronize deviceGetLimit deviceSetLimit deviceEnablePeerAccess memGetInfo malloc
    mallocManaged mallocAsync mallocArray hostAlloc hostRegister streamCreate streamCreateWithFlags
    streamCreateWithPriority eventCreate eventCreateWithFlags ipcOpenMemHandle
"""
_get_local, _set_local = memory._get_thread_local_allocator, memory._set_thread_local_allocator
_really_current = runtime.getDevice


def patches() -> Patches:
    table: list[tuple[Any, str, Wrap]] = [
        # Using the GPU
        (cupy.ufunc, "__call__", settle_first),
        (cupy.ElementwiseKernel, "__call__", settle_first),
        (cupy.ReductionKernel, "__call__", settle_first),
        (_core._reduction._SimpleReductionKernel, "__call__", settle_first),
        (cupy.RawKernel, "__call__ compile kernel", settle_first),
        (cupy.RawModule, "compile get_function get_global module", settle_first),
        (cuda.Module, "load load_file", settle_first),
        (_core, "array", settle_first),
        (cupy.ndarray, "copy", settle_first),
        (cupy.random.RandomState, "__init__", settle_first),
        (_bit_generator.BitGenerator, "__init__", settle_first),
        (cuda.Stream, "__init__", settle_first),
        (cuda.Event, "__init__", settle_first),
        (stream._BaseStream, "__enter__ use", settle_first),
        (cuda.MemoryPool, "malloc set_limit get_limit", settle_first),
        (cuda.PinnedMemory, "__init__", settle_first),
        (cupy.ndarray, "__new__", _arm_allocator),
        (memory, "_get_thread_local_allocator _set_thread_local_allocator", _disarm_first),
        # Asking
        (cuda.Device, "__init__", _default_to_pending),
        (cuda.MemoryPool, "used_bytes free_bytes total_bytes n_free_blocks", _answer(lambda _: 0)),
        (cuda.MemoryPool, "free_all_blocks", _answer(lambda _: None)),
        # Working on a GPU of their own
        (cupy.ndarray, "get set __deepcopy__", _visit(lambda array: array.data.device_id)),
        (cupy, "from_dlpack", _visit(_gpu_of_producer)),
        (stream._BaseStream, "synchronize record wait_event done", _visit(lambda s: s.device_id)),
        (cuda.Device, "synchronize mem_info compute_capability", _visit(lambda gpu: gpu.id)),
        (cuda.Device, "_get_handle", _handle_of_pending),
        # Setting it
        (cuda.Device, "use", _use),
        *deferral.guard_hooks(cuda.Device, "id"),
    ]
    for module in {runtime, cuda.runtime}:  # one module or two, by release
        table += [
            (module, _RUNTIME_USERS, settle_first),
            (module, "getDevice", _answer(int)),
            (module, "setDevice", deferral.switch_first),
        ]
    for inner, names, wrap in (
        (memory, "alloc malloc_managed malloc_async", settle_first),
        (memory, "get_allocator set_allocator", _disarm_first),
        (pinned_memory, "alloc_pinned_memory", settle_first),
        (device, "get_device_id", _answer(int)),
        (stream, "get_current_stream", _default_to_pending_gpu),
    ):
        table += [(inner, names, wrap), (cuda, names, wrap)]
    return Patches(table)


class _Allocator:
    """Stands in front of the thread's own allocator, if it has one, for one allocation."""

    def __init__(self) -> None:
        self.earlier = _get_local()

    def __call__(self, size: int) -> Any:
        _disarm()
        deferral.settle()
        return memory.alloc(size)


def _disarm() -> None:
    if isinstance(armed := _get_local(), _Allocator):
        _set_local(armed.earlier)


def _arm_allocator(original: Function) -> Function:
    def hook(*args: Any, **kwargs: Any) -> Any:
        if deferral.waiting() and not isinstance(_get_local(), _Allocator):
            _set_local(_Allocator())  # a view allocates nothing, so it cannot simply switch here
            deferral.on_forget(_disarm)
        return original(*args, **kwargs)

    return hook


def _disarm_first(original: Function) -> Function:
    def hook(*args: Any, **kwargs: Any) -> Any:
        _disarm()
        return original(*args, **kwargs)

    return hook


def _answer(for_gpu: Callable[[int], object]) -> Wrap:
    def wrap(original: Function) -> Function:
        def hook(*args: Any, **kwargs: Any) -> Any:
            index = deferral.pending()
            return original(*args, **kwargs) if index is None else for_gpu(index)

        return hook

    return wrap


def _default_to_pending(original: Function) -> Function:
    def hook(self: Any, device: Any = None) -> None:
        original(self, deferral.pending() if device is None else device)

    return hook


def _default_to_pending_gpu(original: Function) -> Function:
    def hook(device_id: int = -1) -> Any:
        index = deferral.pending() if device_id == -1 else device_id
        return original(-1 if index is None else index)

    return hook


def _visit(gpu_of: Callable[[Any], int | None]) -> Wrap:
    def wrap(original: Function) -> Function:
        def hook(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not deferral.waiting() or (index := gpu_of(self)) is None:
                return original(self, *args, **kwargs)
            # A default stream has -1, and is the current GPU's.
            with deferral.visiting(deferral.current() if index < 0 else index):
                return original(self, *args, **kwargs)

        return hook

    return wrap


def _gpu_of_producer(producer: Any) -> int | None:
    kind, index = getattr(producer, "__dlpack_device__", lambda: (None, None))()
    return index if kind == 2 else None


def _handle_of_pending(original: Function) -> Function:
    """Library handles come from a `Device` that CuPy keeps for the GPU that is really current."""
    visiting = _visit(lambda gpu: gpu.id)(original)

    def hook(self: Any, *args: Any) -> Any:
        if deferral.waiting():
            kept = device._get_device()
            kept.id = _really_current()  # it may have just been made, and so been given the other
            if self is kept:
                deferral.settle()
                self = device._get_device()
        return visiting(self, *args)

    return hook


def _use(original: Function) -> Function:
    def hook(self: Any) -> Any:
        return deferral.switch_first(lambda _: original(self))(self.id)

    return hook
