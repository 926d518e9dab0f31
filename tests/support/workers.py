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


def in_free(barrier):
    with devctx.device("free") as entered:
        barrier.wait(120)
        return entered


def start_jax():
    """The contexts of the worker's process, once JAX has an array on its device."""
    from .gpu_jax import jax

    jax.device_put(1.0)
    return driver.contexts()


def device_of_the_worker(batch):
    return devctx.current_device()
