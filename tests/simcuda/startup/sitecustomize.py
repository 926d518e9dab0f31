"""Runs as each simulated process starts, to do what the simulator's libraries cannot."""

import ctypes

import wrapt


@wrapt.when_imported("jax._src.hardware_utils")
def show_jax_the_gpus(module):
    """JAX looks for /dev/nvidia0 before it tries its plug-in."""
    module.has_visible_nvidia_gpu = lambda: True


@wrapt.when_imported("cuda.bindings.cyruntime")
def give_the_bindings_a_simulated_runtime(module):
    """They link NVIDIA's statically. Compiled callers, such as CuPy, go through these capsules."""
    runtime = ctypes.CDLL("libcudart_cupy.so")
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    set_pointer = prototype(("PyCapsule_SetPointer", ctypes.pythonapi))
    for name, capsule in module.__pyx_capi__.items():
        if hasattr(runtime, name):
            set_pointer(capsule, getattr(runtime, name))
