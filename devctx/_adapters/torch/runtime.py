"""Kinds of device that torch drives: mps, xpu, and a renamed PrivateUse1 backend."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from ..._base.runtime import Runtime
from ..._base.undo import Undo


class _TorchRuntime(Runtime):
    """A kind of device that devctx reaches only through torch's module of that name."""

    api_version = 1
    priority = 40
    array_framework = "torch"

    def __init__(self, name: str) -> None:
        self.name, self.kind, self.names = name, name.lower(), {"torch": name}
        self.dlpack_types = {"mps": (8,), "xpu": (14,)}.get(name, ())

    def ask(self, function: str, default: object) -> object:
        """A backend's module need not have every function, or exist at all."""
        return getattr(getattr(torch, self.name, None), function, lambda: default)()

    def count(self) -> int:
        return int(self.ask("device_count", 1))  # type: ignore[call-overload,no-any-return]

    def is_initialized(self, index: int) -> bool:
        """mps does not say, so there this is whether it holds any memory."""
        if self.name == "mps":
            return bool(self.count() and torch.mps.driver_allocated_memory())
        return bool(self.ask("is_initialized", False))

    def activate(self, index: int) -> None:
        torch.empty(1, device=torch.device(self.name, index))

    def synchronize(self, index: int) -> None:
        wait = getattr(getattr(torch, self.name, None), "synchronize", None)
        if wait and self.name == "mps":  # There is only one, and its function takes no index.
            wait()
        elif wait:
            wait(index)


class _Accelerator(_TorchRuntime):
    """A kind with a current device. Setting that starts the backend, so a lone one is not set."""

    def select(self, index: int) -> Undo | None:
        if self.count() == 1:
            return None
        undo = functools.partial(torch.accelerator.set_device_index, self.current())
        torch.accelerator.set_device_index(index)
        return undo

    def current(self) -> int:
        if self.count() == 1:
            return 0
        return int(torch.accelerator.current_device_index())


@functools.cache
def _runtime(name: str) -> Runtime:
    """A backend that is only a name, as PrivateUse1 may be, has no current device."""
    has_one = hasattr(getattr(torch, name, None), "current_device")
    if has_one:
        return _Accelerator(name)
    return _TorchRuntime(name)


def runtimes() -> Iterator[Runtime]:
    """Yield a runtime for each kind that this build has, or that a backend has registered."""
    if torch.backends.mps.is_built():
        yield _runtime("mps")
    if getattr(torch.version, "xpu", None):
        yield _runtime("xpu")
    name = getattr(torch.accelerator.current_accelerator(), "type", "privateuseone")
    if name not in ("privateuseone", "cuda", "mps", "xpu"):
        yield _runtime(name)
