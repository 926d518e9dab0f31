"""One device string for PyTorch, CuPy, NumPy, JAX and Paddle.

Importing devctx imports no framework, starts no driver, and loads each part on its first use.
"""

from ._base.loading import part as _part

__version__ = "0.4.0"

#: The public names, by the module that each is loaded from.
_PARTS = {
    "_blocks.device": "Device Guard current_device device device_guard devices set_device",
    "_base.buffer": "Buffer",
    "_base.framework": "Framework",
    "_base.library": "API_VERSION",
    "_base.locations": "DeviceLike Location Stream",
    "_base.plugins": "register",
    "_base.runtime": "Runtime",
    "_base.errors": "CopyNeeded DevctxError DevctxWarning DeviceUnavailableError ExchangeError "
    "InvalidDeviceError",
    "_exchange": "to",
    "_exchange.containers.kinds": "register_container",
    "_exchange.locating": "device_of",
    "_bridge.bridge": "Bridge bridge",
    "_blocks.sharing": "SharedMemoryPool SharedStream empty_cache shared_memory_pool stream "
    "synchronize",
    "_tools.benchmark": "benchmark",
    "_tools.ipython": "load_ipython_extension",
    "_tools.report": "Report info",
    "_tools.timings": "Comparison Timing",
    "_tools.watch": "Watch watch",
}

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from ._names import *  # noqa: F403
else:
    __all__ = sorted(" ".join(_PARTS.values()).split())

    def __getattr__(name):
        for module, names in _PARTS.items():
            if name in names.split():
                globals()[name] = value = getattr(_part(module), name)
                return value
        if name in ("cuda", "plugin", "testing", "workers"):
            return _part(name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
