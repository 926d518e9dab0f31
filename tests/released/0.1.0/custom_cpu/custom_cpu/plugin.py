"""All that devctx needs: a runtime for the devices, and a framework for the arrays."""

import custom_cpu
import devctx

from . import driver


class CustomCpuRuntime(devctx.Runtime):
    api_version = 1
    kind = "custom_cpu"
    host_memory = True  # so arrays are shared with the host, and not copied

    def count(self):
        return driver.DEVICE_COUNT

    def is_initialized(self, index):
        return index in driver.initialized

    def activate(self, index):
        driver.initialize(index)

    def synchronize(self, index):
        """Every operation has finished by the time that it returns."""

    def select(self, index):
        earlier = driver.get_device()
        driver.set_device(index)
        return lambda: driver.set_device(earlier)

    def current(self):
        return driver.get_device()


class CustomCpuFramework(devctx.Framework):
    api_version = 1
    name = module = "custom_cpu"
    kinds = {"custom_cpu": "custom_cpu"}
    follows = ("custom_cpu",)  # its default device is the runtime's, so it needs no guard

    def owns(self, cls):
        return issubclass(cls, custom_cpu.Array)

    def locate(self, array):
        return devctx.Location("custom_cpu", array.device)

    def native(self, where):
        return where.index

    def current(self):
        return devctx.Location("custom_cpu", driver.get_device())

    def wrap(self, buffer, where):
        if buffer.dtype.startswith(("bfloat", "float8", "complex32")):
            raise self.lack_of(buffer.dtype)
        buffer.require(forward=False)  # any strides will do, if they are aligned
        return custom_cpu.from_dlpack(buffer, where.index)

    def copy(self, array, where):
        return custom_cpu.Array(array.data.copy(), where.index)
