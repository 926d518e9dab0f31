"""The truth about contexts and pointers, asked of the CUDA driver, real or simulated."""

import ctypes
import functools
import os

SIMULATED = "SIMCUDA" in os.environ
#: A GPU other than 0 where there is one, for tests that are worth running on a single GPU too.
FAR = min(2, int(os.environ.get("DEVCTX_TEST_GPUS", 1)) - 1)


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def runtime():
    """torch's copy of the CUDA runtime. A real one can be found only once torch has loaded it."""
    if SIMULATED:
        return ctypes.CDLL("libcudart.so.13")
    import torch

    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")


def _ask(function, *before, after=()):
    answer = ctypes.c_int()
    return (
        None
        if getattr(_library(), function)(*before, ctypes.byref(answer), *after)
        else answer.value
    )


def started():
    return _ask("cuDeviceGetCount") is not None


def count():
    """Starts the driver."""
    _library().cuInit(0)
    return _ask("cuDeviceGetCount") or 0


def contexts():
    flags = ctypes.byref(ctypes.c_uint())
    gpus = range(_ask("cuDeviceGetCount") or 0)
    return [gpu for gpu in gpus if _ask("cuDevicePrimaryCtxGetState", gpu, flags)]


def pointer(array):
    if hasattr(array, "unsafe_buffer_pointer"):
        return array.unsafe_buffer_pointer()
    if hasattr(array, "gpu_data"):
        return array.__cuda_array_interface__["data"][0]
    return array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr


def gpu_of(array):
    """The GPU that really holds any library's array, or an address; None for the host."""
    address = ctypes.c_void_p(array if isinstance(array, int) else pointer(array))
    on_device = _ask("cuPointerGetAttribute", after=(2, address)) == 2
    return _ask("cuPointerGetAttribute", after=(9, address)) if on_device else None


def host_waits():
    """How often the host has waited for a GPU. Only the simulator counts them."""
    return _library().sim_host_syncs() if SIMULATED else 0


def staged_copies():
    """How many copies between two GPUs went through the host. Only the simulator counts them."""
    return _library().sim_staged_copies() if SIMULATED else 0
