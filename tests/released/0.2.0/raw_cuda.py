"""A toy CUDA library over the driver, and the plug-in that makes it follow devctx's blocks.

Run it on a machine with a GPU: python examples/raw_cuda.py
"""

import sys
import threading

from cuda.bindings import driver

import devctx
from devctx import cuda

# The library. It knows nothing of devctx, and works in whichever context is current.

settings = threading.local()


def current_stream():
    return getattr(settings, "stream", 0)


def set_stream(handle):
    settings.stream = handle


def zeros(size):
    """Allocate and clear memory. Returns its address."""
    status, address = driver.cuMemAlloc(size)
    if status:
        raise RuntimeError(status.name)
    driver.cuMemsetD8Async(address, 0, size, current_stream())
    return int(address)


# The plug-in.


@devctx.register
class RawCuda(cuda.Library):
    api_version = 1
    name, module = "raw_cuda", __name__

    def hooks(self):
        return [cuda.Hook(sys.modules[self.module], "zeros", cuda.uses_gpu)]

    def stream(self, where):
        return devctx.Stream(where.index, current_stream())

    def use_stream(self, stream):
        earlier = current_stream()
        set_stream(stream.handle)
        return lambda: set_stream(earlier)


if __name__ == "__main__":
    with devctx.devices("cuda")[-1] as gpu:
        print(f"{gpu} has a context: {gpu.initialized}")
        print(f"allocated on cuda:{cuda.gpu_of_pointer(zeros(16))}")
        with devctx.stream() as shared:
            print(f"on the shared stream: {current_stream() == shared.handle}")
