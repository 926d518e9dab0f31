"""Kinds of device that have no driver of their own to talk to."""

from __future__ import annotations

from .runtime import Runtime


class _AlwaysReady(Runtime):
    """One device, which needs no context and queues no work."""

    api_version = 1
    bare = True

    def count(self) -> int | None:
        return 1

    def is_initialized(self, index: int) -> bool:
        return True

    def activate(self, index: int) -> None:
        """There is no context to create."""

    def synchronize(self, index: int) -> None:
        """There is no queue to wait for."""


class Cpu(_AlwaysReady):
    """The host. Only JAX tells ``cpu:N`` from ``cpu``."""

    kind = "cpu"
    host_memory = True
    dlpack_types = (1,)
    array_framework = "numpy"

    def has(self, index: int) -> bool:
        return True  # To a framework without virtual devices, cpu:N is the plain CPU.


class Meta(_AlwaysReady):
    """torch's device for tensors that have a shape and no data."""

    kind = "meta"


class Placeholder(_AlwaysReady):
    """Holds a name, so that it can be spelled, until a framework brings the real runtime."""

    def __init__(
        self, kind: str, *, aliases: tuple[str, ...] = (), bare: bool = False, priority: int = 0
    ) -> None:
        self.kind, self.aliases, self.bare, self.priority = kind, aliases, bare, priority
        if kind in ("mps", "xpu"):
            self.array_framework = "torch"

    def count(self) -> None:
        return None

    def is_initialized(self, index: int) -> bool:
        return False

    def why_missing(self, index: int) -> str:
        return f"no installed framework is built for {self.kind}"
