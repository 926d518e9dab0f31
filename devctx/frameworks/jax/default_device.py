"""JAX's default device, set without starting JAX.

Only a platform's name can be given before the backend has started, and that means its first
device. For any other, a stand-in is set, and JAX's one look-up of the default device is wrapped
to swap in the real one. By then JAX is starting its backend anyway.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from ..._interfaces import Location, Step, Undo
from ..._patches import Patches
from ..._undo import entered
from .. import private

_swap = private("jax:default_device.swap_local")
_set = private("jax:default_device.set_local")
_started = private("jax._src.xla_bridge:backends_are_initialized")
_placement = private("jax._src.interpreters.pxla")
_USABLE = _swap and _set and _started and hasattr(_placement, "get_default_device")


# Older releases keep a second copy of the setting, in C++, on which jit's cache is keyed.
if _USABLE and (_mirror := private("jax:default_device._update_thread_local_hook")):
    _swap_setting = _swap

    def _swap_both(value: Any) -> Any:
        _mirror(value if isinstance(value, (str, jax.Device)) else None)
        return _swap_setting(value)

    _swap = _set = _swap_both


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


_patches = Patches([(_placement, "get_default_device", _resolve_first)] if _USABLE else [])
_lock = threading.Lock()
_deferring = 0


def _count(change: int) -> None:
    global _deferring
    with _lock:
        _deferring += change
        _patches.install() if _deferring else _patches.remove()


def started() -> bool:
    """Whether JAX has started its backends. With no way to ask, it is assumed."""
    return bool(_started()) if _started else True


def step(where: Location, platform: str, native: Callable[[Location], Any]) -> Step:
    by_name = where.index == 0 and platform in ("cpu", "gpu")
    if not _USABLE:
        return lambda: entered(jax.default_device(platform if by_name else native(where)))
    if by_name:
        unset = _swap(platform)  # as a rule, what every later entry finds too
        _set(unset)
        usual = partial(_set, unset)
        return lambda: usual if (earlier := _swap(platform)) is unset else partial(_set, earlier)

    def enter() -> Undo:
        if _started():
            return partial(_set, _swap(native(where)))
        deferred = _Deferred(platform)
        deferred.where, deferred.resolve = where, partial(native, where)
        _count(+1)
        earlier = _swap(deferred)

        def undo() -> None:
            _set(earlier)
            _count(-1)

        return undo

    return enter
