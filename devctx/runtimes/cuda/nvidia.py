"""NVIDIA's GPUs: counted through NVML, and switched through the driver."""

from __future__ import annotations

import os
from collections.abc import Callable

from ...plugin import installed_version
from . import driver, loans, nvml, shared_stream, streams, switch
from .roster import roster


class Nvidia:
    select = staticmethod(switch.select)
    visit = staticmethod(switch.visit)
    has_context = staticmethod(driver.is_active)
    synchronize = staticmethod(driver.synchronize)
    lend = staticmethod(loans.lend)
    capturing = staticmethod(shared_stream.capturing)

    def current(self) -> int:
        return switch.local.switch.current()

    def calm_test(self, index: int) -> Callable[[], bool]:
        get_context, holders = driver.api().cuCtxGetCurrent, roster.hooks.holders
        context = object()  # It equals nothing that the driver gives, until the first full check.

        def is_calm() -> bool:
            nonlocal context
            if get_context()[1] != context or holders:
                if not _may_copy(index):
                    return False
                context = driver.context(index)
            for handle_on in roster.stream_handles:
                if (handle := handle_on(index)) and streams.is_captured(handle):
                    return False
            return True

        return is_calm

    def catch_up(self) -> None:
        switch.local.switch.refresh()

    def count(self) -> int | None:
        if driver.Fork.too_late:
            return 0
        if not driver.api():
            # On a machine with AMD's GPUs, a framework has to be imported to count them.
            return None if os.path.exists("/dev/kfd") else 0
        # Once the driver has started, it no longer reads CUDA_VISIBLE_DEVICES.
        if not driver.started() and (visible := nvml.visible()) is not None:
            return len(visible)
        return driver.count()  # With MIG, or without NVML, the driver has to be started.

    def in_use(self) -> list[int]:
        count = driver.count() if driver.started() else 0
        return list(filter(driver.has_context, range(count)))

    def why_missing(self, visible: int) -> str | None:
        if driver.Fork.too_late:
            return (
                "this process was forked after the CUDA driver had started "
                "(use the 'spawn' start method, or fork before the first allocation)"
            )
        if not driver.api():
            if nvml.gpus() is None:
                return "no NVIDIA driver is installed"
            if installed_version("cuda-bindings") is None:
                return "devctx needs cuda-bindings, which exists for x86-64 and ARM only"
            return "the NVIDIA driver's CUDA library cannot be loaded, though its NVML can"
        if reason := _hidden(visible):
            return reason
        if visible:
            return None
        was_asked = nvml.visible() is None
        return (was_asked and driver.why_not_started()) or "the NVIDIA driver found no GPU"

    def problems(self, visible: int) -> list[str]:
        roster.update(start=False)
        found = [f"Some GPUs are hidden: {reason}." for reason in [_hidden(visible)] if reason]
        for name in roster.unhooked:
            found.append(
                f"{name} is imported, and devctx has no hooks for it, so a GPU block creates its "
                "context on entry."
            )
        for name, reason in roster.broken.items():
            found.append(
                f"{name} cannot be hooked ({reason}), so a GPU block creates a context on entry, "
                "and one on the earlier GPU on exit."
            )
        own = switch.local.switch
        gpus = roster.own_gpus if own.wanted is None else ()
        for name, said in zip(roster.started, (each.get() for each in gpus), strict=False):
            followers = [
                x.name for x in roster.libraries if x.follows and x.name not in roster.started
            ]
            if followers and said != (real := driver.current() or 0):
                found.append(
                    "The frameworks disagree on the current GPU: "
                    f"{', '.join(f'{each} says {real}' for each in followers)}, {name} says {said}."
                )
        return found


def _may_copy(index: int) -> bool:
    """Whether a library's own guard can visit a GPU and come back, and disturb nothing."""
    here = driver.bound()
    if here is None or index not in driver.live or switch.local.switch.lookout.on_duty:
        return False
    return here == index or not shared_stream.capturing(here)


def _hidden(visible: int) -> str | None:
    """Why only this many GPUs are visible, if the machine has more."""
    installed, setting = nvml.gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed and setting is not None and visible < len(installed):
        return f"CUDA_VISIBLE_DEVICES={setting!r} shows {visible} of {len(installed)} GPUs"
    return None
