"""JAX with its CUDA plug-in, for test modules that run under `installs.jax_on_gpus`."""

import numpy

from . import need

jax = need("jax")


def put(values, gpu):
    return jax.device_put(numpy.asarray(values), jax.devices("gpu")[gpu]).block_until_ready()
