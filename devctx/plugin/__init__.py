"""All that an adapter builds on. The built-in adapters use nothing else, but for `devctx.cuda`.

`devctx.plugin.autodiff` and `devctx.plugin.sparse` are modules of their own, loaded on demand.
"""

from .._errors import (
    CopyNeeded,
    DevctxError,
    DeviceUnavailableError,
    ExchangeError,
    InvalidDeviceError,
    shorten,
    warn,
)
from .buffer import DTYPES, HOST, PLAIN_DTYPES, Buffer, dtype_name
from .capabilities import CAPSULE, Branch, Indices, RandomState, Shortcut
from .framework import Framework, HostFramework, Unreadable
from .hooks import Hook, Hooks
from .library import API_VERSION, Build, Library, Listing, installed_version
from .locations import ANY, CPU, DeviceLike, Location, Stream
from .private import confirm, in_a_new_thread, private_api, require_private_apis
from .runtime import Runtime
from .undo import Resume, Step, Undo, entered, undoing

__all__ = [
    "ANY",
    "API_VERSION",
    "CAPSULE",
    "CPU",
    "DTYPES",
    "HOST",
    "PLAIN_DTYPES",
    "Branch",
    "Buffer",
    "Build",
    "CopyNeeded",
    "DevctxError",
    "DeviceLike",
    "DeviceUnavailableError",
    "ExchangeError",
    "Framework",
    "Hook",
    "Hooks",
    "HostFramework",
    "Indices",
    "InvalidDeviceError",
    "Library",
    "Listing",
    "Location",
    "RandomState",
    "Resume",
    "Runtime",
    "Shortcut",
    "Step",
    "Stream",
    "Undo",
    "Unreadable",
    "confirm",
    "dtype_name",
    "entered",
    "in_a_new_thread",
    "installed_version",
    "private_api",
    "require_private_apis",
    "shorten",
    "undoing",
    "warn",
]
