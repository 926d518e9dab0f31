"""The simulator itself, against the sources that its README names."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support import driver, need

cu = need("cuda.bindings.driver")
Result = cu.CUresult

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]


def ok(results):
    """The value that a driver call gives, if any. The call must have succeeded."""
    assert results[0] == Result.CUDA_SUCCESS
    return results[-1]


def status(results):
    return results[0]


def runtime(name, *arguments):
    """Call torch's copy of the runtime, which shares most error codes with the driver."""
    return getattr(ctypes.CDLL("libcudart.so.13"), name)(*arguments)


def address(handle):
    return ctypes.c_void_p(int(handle))


def primary(gpu):
    ok(cu.cuInit(0))
    return ok(cu.cuDevicePrimaryCtxRetain(gpu))


def use(gpu):
    """Make a GPU's primary context current, and return it."""
    context = primary(gpu)
    ok(cu.cuCtxSetCurrent(context))
    return context


def current():
    return int(ok(cu.cuCtxGetCurrent()))


def new_stream():
    return ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def new_event():
    return ok(cu.cuEventCreate(0))


def new_byte(value=0):
    """One byte of memory in the current context."""
    pointer = ok(cu.cuMemAlloc(1))
    ok(cu.cuMemcpyHtoD(pointer, bytes([value]), 1))
    return pointer


def read(pointer):
    """A byte of device memory as it is now, whatever is queued on non-blocking streams."""
    value = bytearray(1)
    ok(cu.cuMemcpyDtoH(value, pointer, 1))
    return value[0]


def begin_capture(stream):
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))


def end_capture(stream):
    return ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))


def assert_capture_is_lost(stream):
    assert status(cu.cuStreamEndCapture(stream)) == Result.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


# The context stack


def test_setting_no_context_pops_the_stack():
    below = use(0)
    ok(cu.cuCtxPushCurrent(primary(1)))
    ok(cu.cuCtxSetCurrent(0))
    assert current() == int(below)
    for _ in range(2):  # The second time, the stack is empty already.
        ok(cu.cuCtxSetCurrent(0))
        assert current() == 0
    assert status(cu.cuCtxPopCurrent()) == Result.CUDA_ERROR_INVALID_CONTEXT


def test_setting_a_context_replaces_the_top_of_the_stack():
    below = use(0)
    ok(cu.cuCtxPushCurrent(primary(1)))
    top = use(2)
    assert [int(ok(cu.cuCtxPopCurrent())) for _ in range(2)] == [int(top), int(below)]
    assert current() == 0


def test_the_stack_is_deep_and_belongs_to_one_thread():
    contexts = [int(primary(depth % 3)) for depth in range(200)]
    for context in contexts:
        ok(cu.cuCtxPushCurrent(context))
    assert in_another_thread(current) == 0
    assert [int(ok(cu.cuCtxPopCurrent())) for _ in contexts] == contexts[::-1]
