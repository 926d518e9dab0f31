"""The CUDA driver's contexts.

Every framework has a CUDA runtime of its own. What they share is this driver, and its stack of
current contexts for each thread. Only `start`, `count` and `context` start it.

A *primary* context is the one that all runtimes use on a GPU. Retaining it creates it, and devctx
never releases one. Asking whether it exists creates nothing, which is what lets a block know when a
switch is free.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._base.errors import DeviceUnavailableError
from .._base.loading import at_fork, loading

FORKED = (
    "this process was forked after the CUDA driver had started "
    "(use the 'spawn' start method, or fork before the first allocation)"
)
NOT_INITIALIZED, _NO_DEVICE = 3, 100
#: What the driver's codes mean when it cannot start or make a context, and what to do then.
_CAUSES = {
    2: "it has too little free memory for a context. Free some, or choose another GPU",
    NOT_INITIALIZED: FORKED,
    34: "the loaded CUDA library is the toolkit's stub. Take its folder off LD_LIBRARY_PATH",
    46: "it is in exclusive or prohibited mode, and cannot be shared. Choose another GPU, or see "
    "the compute mode in nvidia-smi",
    _NO_DEVICE: "the NVIDIA driver found no GPU",
    802: "the system is not ready. On a machine with NVSwitch, start nvidia-fabricmanager",
    803: "the driver's library does not match its kernel module. Reboot, or reinstall the driver",
    804: "the forward-compatibility library does not support this GPU. Remove cuda-compat from "
    "the library path, or upgrade the driver",
}
_UNKNOWN_CAUSE = "the NVIDIA driver failed. See whether nvidia-smi works"

#: The GPUs that are known to have a context. One that is missing here may have got one since.
live: set[int] = set()
_contexts: dict[int, Any] = {}
#: The same the other way round, by each context's handle.
_gpus: dict[int, int] = {}
#: The GPUs that have refused to give a context.
refused: set[int] = set()


class Start:
    """What is known of the driver's start in this process."""

    #: How many GPUs the driver has, once it has been asked. That never changes.
    count: int | None = None
    #: Why it would not start, once that has been tried and was more than a lack of GPUs.
    failure: str | None = None


class Fork:
    """What a fork has done to this process's use of CUDA."""

    #: Whether this is a child that was forked after the driver started, and cannot use CUDA.
    too_late = False
    driver_had_started = False


@functools.cache
def api() -> Any:
    """NVIDIA's bindings, or None if this system has none, or no driver."""
    try:
        with loading:
            from cuda.bindings import driver

        driver.cuDriverGetVersion()
    except (ImportError, RuntimeError, OSError):
        return None
    return driver


def has_amd_gpus() -> bool:
    """Whether ROCm's kernel driver is loaded. It is for a processor's own graphics too."""
    return os.path.exists("/dev/kfd")


def call(name: str, *args: object, gpu: int | None = None) -> Any:
    """The last thing that a function gives. With ``gpu``, a failure means that it is unusable."""
    if (bindings := api()) is None:
        raise DeviceUnavailableError("CUDA is unavailable: no NVIDIA driver is installed.")
    results = getattr(bindings, name)(*args)
    if not results[0]:
        return results[-1]
    if gpu is not None:
        raise DeviceUnavailableError(f"cuda:{gpu} is unavailable: {_explain(name, results[0])}.")
    raise refusal(name, results[0])


def refusal(name: str, status: Any) -> DeviceUnavailableError:
    """The error for a driver function that has failed with this status."""
    return DeviceUnavailableError(f"the CUDA driver refused {name}: {status.name}")


def _explain(name: str, status: Any) -> str:
    """Return the cause of a failed call and its remedy, as a clause."""
    return f"{_CAUSES.get(int(status), _UNKNOWN_CAUSE)} ({name} gave {status.name})"


@functools.cache
def version() -> int | None:
    """The newest major version of CUDA that the driver can run."""
    if api() is None:
        return None
    return int(call("cuDriverGetVersion")) // 1000


def start(gpu: int) -> None:
    """Start the driver, or raise an error that names this GPU and the cause."""
    if api() is None or not count():
        call("cuInit", 0, gpu=gpu)


def started() -> bool:
    """Whether anything in the process has started the driver. Asking does not start it."""
    bindings = api()
    return bindings is not None and not Fork.too_late and not bindings.cuDeviceGetCount()[0]


def count() -> int:
    """Return how many GPUs the driver has, or 0 if it fails. This starts the driver."""
    if Start.count is None:
        if status := api().cuInit(0)[0]:
            Start.failure = None if int(status) == _NO_DEVICE else _explain("cuInit", status)
            return 0
        Start.count = int(call("cuDeviceGetCount"))
    return Start.count


def has_context(index: int) -> bool:
    """Whether the GPU's primary context exists."""
    return index in live or is_active(index)


def any_context() -> bool:
    """Whether any GPU's primary context exists."""
    if live:
        return True
    if not (Start.count or started()):
        return False
    get_state = api().cuDevicePrimaryCtxGetState
    for index in range(count()):
        if get_state(index)[2]:
            return is_active(index)
    return False


def is_active(index: int) -> bool:
    """As `has_context`, but it always asks the driver, since a program can reset a GPU."""
    if (bindings := api()) and not Fork.too_late and bindings.cuDevicePrimaryCtxGetState(index)[2]:
        live.add(index)
        return True
    return False


def current() -> int | None:
    """The GPU of this thread's context, or None if it has none."""
    if Fork.too_late or not (bindings := api()):
        return None
    status, device = bindings.cuCtxGetDevice()
    return None if status else int(device)


@functools.cache
def status_check() -> Callable[[], int]:
    """Return a function that gives 0 if this thread has a context, and else the driver's reason.

    It does what `current` does in half the time, which is much of what a block takes.
    """
    library = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    return functools.partial(library.cuCtxGetDevice, ctypes.byref(ctypes.c_int()))


def context(index: int) -> Any:
    """The GPU's primary context, which is created if need be."""
    if index not in _contexts:
        start(index)
        refused.add(index)
        _contexts[index] = call("cuDevicePrimaryCtxRetain", index, gpu=index)
        refused.discard(index)
        _gpus[int(_contexts[index])] = index
        live.add(index)
    return _contexts[index]


def bind(index: int) -> None:
    """Make the GPU's primary context current in this thread."""
    if index not in _contexts or api().cuCtxSetCurrent(_contexts[index])[0]:
        call("cuCtxSetCurrent", context(index))


def users_context() -> Any:
    """Return this thread's context if the user made it, and None if it is a primary one."""
    if (index := current()) is None:
        return None
    found = call("cuCtxGetCurrent")
    primary = has_context(index) and int(found) == int(context(index))
    return None if primary else found


def bound() -> int | None:
    """The GPU whose primary context is known to be current in this thread, if any."""
    return _gpus.get(int(api().cuCtxGetCurrent()[1])) if _gpus else None


def gpu_of(address: int) -> int:
    """The GPU that holds the memory at an address."""
    attribute = api() and api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call("cuPointerGetAttribute", attribute, address))


def is_pinned(address: int) -> bool:
    """Whether an address is in pinned host memory. Asking does not start the driver."""
    if not (live or started()):
        return False
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    status, kind = api().cuPointerGetAttribute(attribute, address)
    return not status and kind == api().CUmemorytype.CU_MEMORYTYPE_HOST


class Pushed:
    """A context that is current for a moment, in a way that is safe even from a finaliser."""

    __slots__ = ("context", "needed")

    def __init__(self, context: Any) -> None:
        self.context, self.needed = context, api().cuCtxGetCurrent()[1] != context

    def __enter__(self) -> None:
        if self.needed:
            call("cuCtxPushCurrent", self.context)

    def __exit__(self, *_: object) -> None:
        if self.needed:
            call("cuCtxPopCurrent")


@contextmanager
def called_back() -> Iterator[int]:
    """A block for a library's callback. It gives the GPU that the library has made current.

    That one is current again afterwards, whatever blocks are open, since the library relies on it.
    """
    index = current()
    try:
        yield index or 0
    finally:
        if index is not None and current() != index:
            bind(index)


def synchronize(index: int) -> None:
    """Wait for all the work on a GPU, and leave the thread's current context as it is."""
    with Pushed(context(index)):
        call("cuCtxSynchronize")


def _before_fork() -> None:
    """Note whether the driver has started. In the child, it is no longer safe to ask."""
    has_bindings = api.cache_info().currsize > 0  # A fork is no reason to import them.
    Fork.driver_had_started = Fork.too_late or (has_bindings and started())


def _in_child() -> None:
    """Forget the parent's contexts, which a child cannot use."""
    Fork.too_late = Fork.driver_had_started
    Start.count = None
    live.clear()
    _contexts.clear()
    _gpus.clear()


at_fork(before=_before_fork, after_in_child=_in_child)
