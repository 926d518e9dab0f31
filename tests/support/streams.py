"""Moving values on a GPU with copies alone, which the simulator runs, and without devctx.

The simulator runs queued work as late as it may. On hardware, `delay` has that effect.
"""

import numpy

from . import arrays, driver, need

torch, cupy = need("torch"), need("cupy")
SIZE = 4096
runtime = cupy.cuda.runtime


def upload(framework, values):
    """Contiguous values, on the current GPU."""
    if framework == "torch":
        return arrays.make("torch", values).cuda()
    x = cupy.ndarray(values.shape, values.dtype, cupy.cuda.alloc(values.nbytes))
    x.data.copy_from_host(values.ctypes.data, values.nbytes)
    return x


def download(x):
    """The values of any layout, after waiting for the GPU."""
    dtype = numpy.dtype(arrays.dtype_of(x))
    if 0 in x.shape:
        return numpy.empty(x.shape, dtype)
    strides = x.strides if hasattr(x, "strides") else [s * dtype.itemsize for s in x.stride()]
    reach = [(n - 1) * step for n, step in zip(x.shape, strides, strict=True)]
    low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
    block = numpy.empty(high - low + dtype.itemsize, "u1")
    with cupy.cuda.Device(driver.gpu_of(x)):
        runtime.deviceSynchronize()
        runtime.memcpy(
            block.ctypes.data, driver.pointer(x) + low, block.size, runtime.memcpyDefault
        )
    return numpy.ndarray(x.shape, dtype, block, -low, strides).copy()


def side(framework):
    """A context manager for a new stream that does not wait for the default one."""
    if framework == "torch":
        return torch.cuda.stream(torch.cuda.Stream())
    return cupy.cuda.Stream(non_blocking=True)


def handle(framework):
    if framework == "torch":
        return torch.cuda.current_stream().cuda_stream
    return cupy.cuda.get_current_stream().ptr


def empty(framework):
    if framework == "torch":
        return torch.empty(SIZE, dtype=torch.uint8, device="cuda")
    return cupy.empty(SIZE, "u1")


def fill(x, value):
    runtime.memsetAsync(driver.pointer(x), value, SIZE, handle(arrays.framework_of(x)))


def copy(out, x):
    stream = handle(arrays.framework_of(out))
    runtime.memcpyAsync(driver.pointer(out), driver.pointer(x), SIZE, runtime.memcpyDefault, stream)


def delay(framework):
    if not driver.SIMULATED:
        stream = handle(framework)
        with torch.cuda.stream(
            torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
        ):
            torch.cuda._sleep(500_000_000)


def assert_computed(found, expected):
    """For a test marked ``hardware``. The simulator runs no kernels, so there only shapes count."""
    assert found.shape == expected.shape
    if not driver.SIMULATED:
        numpy.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def late(framework, value):
    """An array that holds zeros until the framework's current stream gets round to filling it."""
    x = empty(framework)
    fill(x, 0)
    runtime.streamSynchronize(handle(framework))
    delay(framework)
    fill(x, value)
    return x


def mark(framework):
    """A function that says whether what is queued on the current stream now has been done."""
    event = runtime.eventCreate()
    runtime.eventRecord(event, handle(framework))
    return lambda: runtime.eventQuery(event) == 0


def finish(x):
    """The bytes of ``x`` once its framework's current stream, and no other, is done."""
    stream, host = handle(arrays.framework_of(x)), numpy.empty(SIZE, "u1")
    runtime.memcpyAsync(host.ctypes.data, driver.pointer(x), SIZE, runtime.memcpyDefault, stream)
    runtime.streamSynchronize(stream)
    return host


def overwrite_pool(framework):
    """Take whatever the pool will hand out, and write to it as soon as the stream allows."""
    taken = [empty(framework) for _ in range(4)]
    for x in taken:
        fill(x, 9)
    runtime.streamSynchronize(handle(framework))
