"""JAX with its CUDA plug-in, for test modules that run under `installs.jax_on_gpus`."""

import os

import numpy

from . import driver, need

jax = need("jax")
if driver.SIMULATED:  # JAX looks for /dev/nvidia0 before it tries its plug-in.
    need("jax._src.hardware_utils").has_visible_nvidia_gpu = lambda: True
    # Asking a newer CUPTI for its version needs the driver's private tables, which it lacks.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"


def put(values, gpu):
    return jax.device_put(numpy.asarray(values), jax.devices("gpu")[gpu]).block_until_ready()
