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
        self,
        kind: str,
        drivers: str,
        *,
        aliases: tuple[str, ...] = (),
        bare: bool = False,
        priority: int = 0,
    ) -> None:
        self.kind, self.aliases, self.bare, self.priority = kind, aliases, bare, priority
        #: The frameworks that can bring it, as words for a message.
        self.drivers = drivers
        if "torch" in drivers:
            self.array_framework = "torch"

    def count(self) -> None:
        return None

    def is_initialized(self, index: int) -> bool:
        return False

    def why_missing(self, index: int) -> str:
        return f"devctx needs a build of {self.drivers} for {self.kind}, and none is installed"


def built_in() -> list[Runtime]:
    """Return all the built-in runtimes but that of the GPUs, which is loaded when it is needed."""
    return [
        Cpu(),
        Meta(),
        Placeholder("mps", "torch", aliases=("metal",), bare=True, priority=50),
        Placeholder("xpu", "torch or Paddle", priority=60),
        Placeholder("ipu", "Paddle", bare=True),
    ]
