"""A toy array library for a toy accelerator. It knows nothing of devctx."""

import numpy

from . import driver

__version__ = "1.0"


class Array:
    """An array on one of the devices, whose memory is really the host's."""

    def __init__(self, data, device=None):
        self.device = driver.get_device() if device is None else device
        driver.initialize(self.device)  # deferred until a device first holds an array
        self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()

    def __repr__(self):
        return f"Array({self.data.tolist()}, device={self.device})"


def full(shape, value):
    return Array(numpy.full(shape, value, "float32"))


def from_dlpack(producer, device=None):
    return Array(numpy.from_dlpack(producer), device)


def axpy(a, x, y):
    """``a * x + y``, on the device that both arrays are on."""
    if x.device != y.device:
        raise ValueError(f"x is on device {x.device}, and y on device {y.device}")
    return Array(numpy.asarray(a * x.data + y.data), x.device)
