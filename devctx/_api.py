"""The public names, which `devctx` itself loads on the first use of any."""

from ._bridge import bridge
from ._buffer import Buffer
from ._device import Device, Guard, current_device, device, device_guard, devices, set_device
from ._errors import (
    CopyNeeded,
    DevctxError,
    DevctxWarning,
    DeviceUnavailableError,
    ExchangeError,
    InvalidDeviceError,
)
from ._exchange import device_of, to
from ._interfaces import API_VERSION, Framework, Location, Runtime, Stream
from ._ipython import load_ipython_extension
from ._registry import register
from ._report import info
from ._sharing import empty_cache, shared_memory_pool, stream, synchronize

__all__ = [
    "API_VERSION",
    "Buffer",
    "CopyNeeded",
    "DevctxError",
    "DevctxWarning",
    "Device",
    "DeviceUnavailableError",
    "ExchangeError",
    "Framework",
    "Guard",
    "InvalidDeviceError",
    "Location",
    "Runtime",
    "Stream",
    "bridge",
    "current_device",
    "device",
    "device_guard",
    "device_of",
    "devices",
    "empty_cache",
    "info",
    "load_ipython_extension",
    "register",
    "set_device",
    "shared_memory_pool",
    "stream",
    "synchronize",
    "to",
]
