"""JAX's default device, set without starting JAX.

Only a platform's name can be given before the backend has started, and that means its first
device. For any other, a stand-in is set, and JAX's one look-up of the default device is wrapped
to swap in the real one. By then JAX is starting its backend anyway.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax

from ..._base.hooks import Hook, lasting
from ..._base.loading import loading
from ..._base.locations import CPU, Location
from ..._base.private import confirm, private_api
from ..._base.registry import registry
from ..._base.settings import Setting, State, stepwise
from ..._base.undo import entered


class _Deferred(str):
    """A platform's name to JAX's checks, but equal only to itself in JAX's caches."""

    where: Location
    resolve: Callable[[], Any]
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


@private_api(
    "JAX's setting of the default device",
    fallback="a block on any device but the first starts JAX, and every block is slower",
)
def _setting() -> Setting:
    """The trial sets a stand-in, and sees that JAX's own look-up finds it."""
    from jax._src.interpreters import pxla

    get, set_local = jax.default_device.get_local, jax.default_device.set_local
    # Older releases keep a second copy of the setting, in C++, on which jit's cache is keyed.
    mirror = getattr(jax.default_device, "_update_thread_local_hook", None)

    def set_both(value: Any) -> None:
        mirror(value if isinstance(value, (str, jax.Device)) else None)  # type: ignore[misc]
        set_local(value)

    earlier, seen_before = get(), jax.config.jax_default_device
    stand_in = object()
    try:
        set_local(stand_in)
        confirm(jax.config.jax_default_device is stand_in, "setting it has no effect")
        confirm(pxla.get_default_device() is stand_in, "JAX looks for it elsewhere")
    finally:
        set_local(earlier)
    confirm(jax.config.jax_default_device is seen_before, "it cannot be put back")
    return Setting(get, set_both if mirror else set_local)


def _resolve_first(setting: Setting, original: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap JAX's look-up of the default device."""

    def hook() -> Any:
        if isinstance(value := jax.default_device.value, _Deferred):
            setting.set(value.resolve())
        return original()

    return hook


@private_api(
    "JAX's record of its start",
    fallback="synchronize, and a block on any device but the first, start JAX",
)
def _start_record() -> Any:
    """Whether it is right shows only once JAX has started, which `note_start` sees to."""
    from jax._src.xla_bridge import backends_are_initialized

    confirm(isinstance(backends_are_initialized(), bool), "it is not a flag")
    return backends_are_initialized


def started() -> bool:
    """Whether JAX has started its backends. With no way to ask, it is assumed."""
    ask = _start_record()
    return ask is None or ask()


def is_known_to_have_started() -> bool:
    """As `started`, but with no way to ask, JAX is taken not to have started."""
    ask = _start_record()
    return ask is not None and ask()


def note_start() -> None:
    """To be called when JAX is known to have started."""
    if not started():
        _start_record.give_up("it missed the start")


def cpu() -> Location:
    """The virtual CPU that is this thread's default device, or else the first."""
    value = jax.config.jax_default_device
    if getattr(value, "platform", None) == "cpu":
        return Location("cpu", value.local_hardware_id or 0)
    return value.where if isinstance(value, _Deferred) and value.where.kind == "cpu" else CPU


def state(where: Location, platform: str, native: Callable[[Location], Any]) -> State:
    """The values of a block on this device. ``native`` gives JAX's object, and starts JAX."""
    # The name "gpu" means the first GPU that JAX may see, which need not be GPU 0.
    by_name = where.index == 0 and platform == "cpu"
    if (setting := _setting()) is None:
        sees_all = jax.config.read("jax_cuda_visible_devices") == "all"
        by_name |= where.index == 0 and platform == "gpu" and sees_all
        value = platform if by_name else native(where)
        return {stepwise("jax"): lambda: entered(jax.default_device(value))}
    if by_name or started():
        return {setting: platform if by_name else native(where)}

    def resolve() -> Any:
        device = native(where)
        registry.note_change()  # Later blocks need no stand-in.
        return device

    with loading:
        from jax._src.interpreters import pxla

    # The hook stays, since another thread may have a stand-in when JAX starts.
    lasting.add([Hook(pxla, "get_default_device", partial(_resolve_first, setting))])
    deferred = _Deferred(platform)
    deferred.where, deferred.resolve = where, cache(resolve)
    return {setting: deferred}
