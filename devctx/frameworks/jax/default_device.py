"""JAX's default device, set without starting JAX.

Only a platform's name can be given before the backend has started, and that means its first
device. For any other, a stand-in is set, and JAX's one look-up of the default device is wrapped
to swap in the real one. By then JAX is starting its backend anyway.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from ...plugin import CPU, Hook, Hooks, Location, Step, Undo, entered, private

_get = private("jax:default_device.get_local")
_set = private("jax:default_device.set_local")
_started = private("jax._src.xla_bridge:backends_are_initialized")
_placement = private("jax._src.interpreters.pxla")
_USABLE = _get and _set and _started and hasattr(_placement, "get_default_device")


# Older releases keep a second copy of the setting, in C++, on which jit's cache is keyed.
if _USABLE and (_mirror := private("jax:default_device._update_thread_local_hook")):
    _set_setting = _set

    def _set_both(value: Any) -> None:
        _mirror(value if isinstance(value, (str, jax.Device)) else None)
        _set_setting(value)

    _set = _set_both

#: What a thread has that has set no default device, which is the usual case.
_UNSET = private("jax._src.config:config_ext.unset")
_unset = partial(_set, _UNSET) if _USABLE else _set


class _Deferred(str):
    """A platform's name to JAX's checks, but equal only to itself in JAX's caches."""

    where: Location
    resolve: Callable[[], Any]
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


def _resolve_first(original: Callable[[], Any]) -> Callable[[], Any]:
    def hook() -> Any:
        if isinstance(value := jax.default_device.value, _Deferred):
            _set(value.resolve())
        return original()

    return hook


_hooks = Hooks()
_hooks.add([Hook(_placement, "get_default_device", _resolve_first)] if _USABLE else [])


def started() -> bool:
    """Whether JAX has started its backends. With no way to ask, it is assumed."""
    return bool(_started()) if _started else True


def cpu() -> Location:
    """The virtual CPU that is this thread's default device, or else the first."""
    value = jax.config.jax_default_device
    if getattr(value, "platform", None) == "cpu":
        return Location("cpu", value.local_hardware_id or 0)
    return value.where if isinstance(value, _Deferred) and value.where.kind == "cpu" else CPU


def step(where: Location, platform: str, native: Callable[[Location], Any]) -> Step:
    # The name "gpu" means the first GPU that JAX may see, which need not be GPU 0.
    by_name = where.index == 0 and platform == "cpu"
    if not _USABLE:
        sees_all = jax.config.read("jax_cuda_visible_devices") == "all"
        by_name |= where.index == 0 and platform == "gpu" and sees_all
        return lambda: entered(jax.default_device(platform if by_name else native(where)))

    def enter(value: Any = platform) -> Undo:
        earlier = _get()
        try:
            _set(value)
            return _unset if earlier is _UNSET else partial(_set, earlier)
        except BaseException:
            _set(earlier)
            raise

    def enter_deferred() -> Undo:
        if _started():
            return enter(native(where))
        deferred = _Deferred(platform)
        deferred.where, deferred.resolve = where, partial(native, where)
        earlier = _get()

        def undo() -> None:
            _set(earlier)
            _hooks.release(deferred)

        try:
            _hooks.hold(deferred)
            _set(deferred)
            return undo
        except BaseException:
            undo()
            raise

    return enter if by_name else enter_deferred
