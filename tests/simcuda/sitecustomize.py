"""Runs as each simulated process starts, to do what the simulator's libraries cannot."""

import wrapt


@wrapt.when_imported("jax._src.hardware_utils")
def show_jax_the_gpus(module):
    """JAX looks for /dev/nvidia0 before it tries its plug-in."""
    module.has_visible_nvidia_gpu = lambda: True
