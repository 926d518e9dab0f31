"""What a plug-in builds on. One for a CUDA library also has `devctx.cuda`.

`devctx.plugin.autodiff` and `devctx.plugin.sparse` are modules of their own, loaded on demand.
"""

from .._errors import (
    CopyNeeded,
    DevctxError,
    DeviceUnavailableError,
    ExchangeError,
    InvalidDeviceError,
    warn,
)
from .buffer import Buffer, dtype_name
from .capabilities import CAPSULE, Branch, Indices, RandomState, Shortcut
from .framework import Framework
from .hooks import Hook
from .library import API_VERSION, Library
from .locations import ANY, CPU, DeviceLike, Location, Stream
from .runtime import Runtime
from .undo import Step, Undo, entered

__all__ = [
    "ANY",
    "API_VERSION",
    "CAPSULE",
    "CPU",
    "Branch",
    "Buffer",
    "CopyNeeded",
    "DevctxError",
    "DeviceLike",
    "DeviceUnavailableError",
    "ExchangeError",
    "Framework",
    "Hook",
    "Indices",
    "InvalidDeviceError",
    "Library",
    "Location",
    "RandomState",
    "Runtime",
    "Shortcut",
    "Step",
    "Stream",
    "Undo",
    "dtype_name",
    "entered",
    "warn",
]
