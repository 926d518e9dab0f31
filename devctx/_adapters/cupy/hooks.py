"""Deferral for CuPy, which cannot name a GPU without creating its context.

Every function and constructor in CuPy's compiled wrappers of CUDA counts as a use of the current
GPU, unless it is listed as none. So one that a new release adds creates the block's context, and
does not run on another GPU. The table has the rest:

- Kernels carry out the switch before anything else. A kernel reads the GPU before it allocates,
  and switching under it would file it in the wrong GPU's cache.
- What only *asks* is answered for the pending GPU, which stays without a context.
- What works on an array's or a stream's *own* GPU visits that one, and leaves the switch pending.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import cupy
import cupy_backends.cuda.libs
import wrapt
from cupy import _core
from cupy.cuda import device, memory, stream
from cupy_backends.cuda.api import runtime

from ... import cuda
from ..._cuda import driver
from ..._cuda.switch import local
from ...cuda import Hook, asks_gpu, sets_gpu, uses_gpu, visits_gpu
from . import allocation

Function = Callable[..., Any]

_PACKAGES = (cupy.cuda, cupy.fft, cupy.random, cupy_backends.cuda.api, cupy_backends.cuda.libs)
#: The modules that never touch a GPU.
_HOST_MODULES = "common jitify memory_hook nvrtc nvtx _driver_enum _runtime_enum"
#: The functions and classes that need no GPU, or that are told which.
_NO_USE = """
    check_status get_build_version get_version driverGetVersion runtimeGetVersion getVersion
    check_result getProperty get_cache_dir get_current_callback_manager get_current_plan
    get_current_stream
    getDeviceCount getDeviceProperties deviceGetAttribute deviceGetByPCIBusId deviceGetPCIBusId
    deviceCanAccessPeer pointerGetAttributes pointerGetMemoryType from_pointer is_memory_pinned
    set_pinned_memory_allocator eventQuery eventSynchronize
    free freeArray freeAsync freeHost destroy destroyGenerator destroySurfaceObject ctxDestroy
    destroyTextureObject devicePrimaryCtxRelease eventDestroy graphDestroy graphExecDestroy
    linkDestroy memPoolDestroy moduleUnload streamDestroy
    createMatDescr setMatDiagType setMatFillMode setMatIndexBase setMatType destroyMatDescr
    destroyBsric02Info destroyBsrilu02Info destroyCsric02Info destroyCsrilu02Info destroyDnMat
    destroyDnVec destroyGesvdjInfo destroyParams destroySpMat destroySpVec destroySyevjInfo
    spDestroy spGEAM_destroyDescr spGEMM_destroyDescr spSM_destroyDescr
    CFunctionAllocator CFunctionAllocatorMemory PythonFunctionAllocator MemoryPointer MemoryPool
    PythonFunctionAllocatorMemory PooledMemory SingleDeviceMemoryPool UnownedMemory
    PinnedMemoryPointer PinnedMemoryPool PooledPinnedMemory MemPoolProps PointerAttributes
    CIntptr CNumpyArray CPointer CUIntMax Module Handle ExternalStream Generator
    ChannelFormatDescriptor ResourceDescriptor TextureDescriptor
"""


def hooks() -> Iterator[Hook]:
    """The table comes first, since of two hooks on one name the first counts."""
    yield from _table()
    for package in _PACKAGES:
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if module := sys.modules.get(found.name):
                yield from _uses(module)
            else:  # CuPy imports cuFFT, cuBLAS and the like only when they are needed.
                wrapt.register_post_import_hook(lambda m: cuda.add_hooks(_uses(m)), found.name)


def _uses(module: ModuleType) -> Iterator[Hook]:
    """A `uses_gpu` hook for each public function and constructor of a compiled module."""
    compiled = not getattr(module, "__file__", ".py").endswith(".py")
    if not compiled or module.__name__.rpartition(".")[2] in _HOST_MODULES.split():
        return
    exempt = set(_NO_USE.split())
    for name, value in list(vars(module).items()):
        if name.startswith("_") or name in exempt or not callable(value):
            continue
        is_own = getattr(value, "__module__", None) == module.__name__
        if isinstance(value, type):
            if is_own and "__init__" in vars(value) and not issubclass(value, Exception):
                yield Hook(value, "__init__", uses_gpu)
        elif is_own or getattr(value, "__name__", None) != name:  # A mock may have its place now.
            yield Hook(module, name, uses_gpu)


def _table() -> list[Hook]:
    """The hooks that are written by hand."""
    own_memory = visits_gpu(lambda array, *_, **__: _gpu_of(array.data))
    pointer_calls = " ".join(x for x in vars(memory.MemoryPointer) if x.startswith(("copy", "mem")))
    stream_calls = " ".join(
        name
        for name, value in vars(stream._BaseStream).items()
        if not name.startswith("_") and (callable(value) or isinstance(value, property))
    )
    # The configuration is a module in some releases, whose functions are then found by name.
    plan_cache_calls = " ".join(x for x in vars(type(cupy.fft.config)) if "plan_cache" in x)
    return [
        # Using the GPU
        Hook(cupy.ufunc, "__call__", uses_gpu, reached_by=cupy.add),
        Hook(cupy.ElementwiseKernel, "__call__", uses_gpu),
        Hook(cupy.ReductionKernel, "__call__", uses_gpu),
        Hook(_core._reduction._SimpleReductionKernel, "__call__", uses_gpu),
        Hook(cupy.RawKernel, "__call__ compile kernel", uses_gpu),
        Hook(cupy.RawModule, "compile get_function get_global module", uses_gpu),
        Hook(cupy.cuda.Module, "load load_file", uses_gpu),
        Hook(cupy.cuda.Function, "__call__", uses_gpu),
        Hook(cupy.cuda.Graph, "launch upload", uses_gpu),
        Hook(_core.core, "array ascontiguousarray asfortranarray compile_with_cache", uses_gpu),
        Hook(cupy.ndarray, "copy", uses_gpu),
        Hook(cupy.random.RandomState, "__init__", uses_gpu),
        Hook(stream._BaseStream, "__enter__ use", uses_gpu),
        Hook(memory.MemoryPool, "malloc set_limit get_limit", uses_gpu),
        Hook(memory.MemoryAsyncPool, "malloc", uses_gpu),
        Hook(cupy.cuda.PinnedMemoryPool, "malloc", uses_gpu),
        Hook(type(cupy.fft.config), plan_cache_calls, uses_gpu),
        allocation.hook(),
        # Asking
        Hook(runtime, "getDevice", asks_gpu(int)),
        Hook(device, "get_device_id", asks_gpu(int)),
        Hook(
            device.Device, "__init__", _device_of_pending_gpu, reached_by=lambda: device.Device(0)
        ),
        Hook(stream, "get_current_stream", _stream_of_pending_gpu),
        Hook(memory.MemoryPool, "used_bytes free_bytes total_bytes", asks_gpu(lambda _: 0)),
        Hook(memory.MemoryPool, "n_free_blocks", asks_gpu(lambda _: 0)),
        Hook(memory.MemoryPool, "free_all_blocks", asks_gpu(lambda _: None)),
        # Needing some context, but none in particular
        Hook(runtime, "eventElapsedTime", cuda.knows_gpu(starts=True)),
        Hook(stream, "get_elapsed_time", cuda.knows_gpu(starts=True)),
        # Working on a GPU of their own
        Hook(cupy.ndarray, "get set fill __deepcopy__ __dlpack__", own_memory),
        Hook(memory.MemoryPointer, pointer_calls, visits_gpu(lambda p, *_, **__: _gpu_of(p))),
        Hook(_core.dlpack, "from_dlpack", visits_gpu(_gpu_of_producer)),
        Hook(stream._BaseStream, stream_calls, visits_gpu(_gpu_of_stream)),
        Hook(stream.Event, "record", visits_gpu(lambda _, stream=None: _gpu_of_stream(stream))),
        Hook(device.Device, "synchronize mem_info compute_capability", visits_gpu(_own_id)),
        Hook(device.Device, "_get_handle", _handle_of_pending_gpu),
        # Setting it
        Hook(runtime, "setDevice", sets_gpu(lambda device: device)),
        Hook(device.Device, "use", sets_gpu(_own_id)),
        *cuda.guard_hooks(device.Device, "id"),
    ]


def _own_id(gpu: Any, *_: object) -> int:
    return int(gpu.id)


def _gpu_of(pointer: Any) -> int:
    """An empty array has no memory, and needs no GPU."""
    if not pointer.ptr:
        return -1
    return int(pointer.device_id)


def _gpu_of_stream(stream: Any, *_: object, **__: object) -> int | None:
    """A default stream has -1, and is the current GPU's."""
    if stream is None or stream.device_id < 0:
        return None
    return int(stream.device_id)


def _gpu_of_producer(producer: Any, **_: object) -> int | None:
    """Return the GPU of a DLPack producer's memory, or None for the current one.

    DLPack's types 2 and 13 are CUDA's plain and managed memory. Any other is copied to the current
    GPU. A bare capsule names none.
    """
    kind, index = getattr(producer, "__dlpack_device__", lambda: (None, -1))()
    return index if kind in (2, 13, None) else None


def _device_of_pending_gpu(original: Function) -> Function:
    """Wrap ``Device.__init__``, so that ``Device()`` means the pending GPU."""

    def hook(self: Any, device: Any = None) -> None:
        if device is None:
            device = cuda.pending_gpu()
        original(self, device)

    return hook


def _stream_of_pending_gpu(original: Function) -> Function:
    """Wrap ``get_current_stream``, so that by default it looks at the pending GPU."""

    def hook(device_id: int = -1) -> Any:
        if device_id == -1 and (pending := cuda.pending_gpu()) is not None:
            device_id = pending
        return original(device_id)

    return hook


def _handle_of_pending_gpu(original: Function) -> Function:
    """Library handles come from a `Device` that CuPy keeps for the GPU that is really current."""
    visiting = visits_gpu(_own_id)(original)

    def hook(self: Any, *args: Any) -> Any:
        if local.switch.wanted is not None:
            kept = device._get_device()
            kept.id = driver.current() or 0  # If it is new, it was given the pending GPU.
            if self is kept:
                cuda.settle()
                self = device._get_device()
        return visiting(self, *args)

    return hook
