"""Short forms of the driver's and the runtime's calls, for tests of the simulator."""

import ctypes

from ..support import driver, need

cu = need("cuda.bindings.driver")
Result = cu.CUresult


def ok(results):
    """The value that a driver call gives, if any. The call must have succeeded."""
    assert results[0] == Result.CUDA_SUCCESS
    return results[-1]


def status(results):
    return results[0]


def runtime(name, *arguments):
    """Call torch's copy of the runtime, which shares most error codes with the driver."""
    return getattr(driver.runtime(), name)(*arguments)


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
