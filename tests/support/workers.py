"""Tasks for workers, in a module that is quick for a new process to import."""

import devctx

from . import driver


def device_after(barrier):
    """No worker can take two of these, since each waits for all the others."""
    barrier.wait(120)
    return devctx.current_device()


def allocate(barrier=None):
    """The worker's device, the GPU of a new array, and the contexts of its process."""
    import cupy

    if barrier:
        barrier.wait(120)
    return devctx.current_device(), driver.gpu_of(cupy.empty(4)), driver.contexts()
