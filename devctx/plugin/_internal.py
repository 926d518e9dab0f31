"""What the core and the built-in adapters use besides `devctx.plugin`. It is not stable."""

from .._errors import shorten
from .buffer import DTYPES, HOST, PLAIN_DTYPES, host_buffer
from .framework import HostFramework, Unreadable
from .hooks import Hooks
from .library import Build, Listing, installed_version
from .private import confirm, in_a_new_thread, private_api, require_private_apis
from .undo import Resume, undoing

__all__ = [
    "DTYPES",
    "HOST",
    "PLAIN_DTYPES",
    "Build",
    "Hooks",
    "HostFramework",
    "Listing",
    "Resume",
    "Unreadable",
    "confirm",
    "host_buffer",
    "in_a_new_thread",
    "installed_version",
    "private_api",
    "require_private_apis",
    "shorten",
    "undoing",
]
