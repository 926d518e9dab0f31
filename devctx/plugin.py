"""What a plug-in builds on. One for a CUDA library also has `devctx.cuda`.

`devctx.plugin.autodiff` and `devctx.plugin.sparse` are modules of their own.
"""

import sys

from ._base import sparse
from ._base.buffer import Buffer, dtype_name
from ._base.capabilities import CAPSULE, Branch, Indices, RandomState, Shortcut
from ._base.errors import (
    CopyNeeded,
    DevctxError,
    DeviceUnavailableError,
    ExchangeError,
    InvalidDeviceError,
    warn,
)
from ._base.framework import Framework
from ._base.hooks import Hook
from ._base.library import API_VERSION, Library
from ._base.locations import ANY, CPU, DeviceLike, Location, Stream
from ._base.runtime import Runtime
from ._base.undo import Step, Undo, entered
from ._bridge import interface as autodiff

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

# As with `os.path`, these can then be imported, though this module is no package.
sys.modules[f"{__name__}.autodiff"] = autodiff
sys.modules[f"{__name__}.sparse"] = sparse
