"""The interface of a kind of device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

from .undo import Undo


class Runtime(ABC):
    """A kind of device. Only `activate` may create a context.

    A subclass sets ``api_version`` and ``kind``, and writes the four abstract methods.
    The rest is optional.

    Example:
        >>> class Toy(devctx.Runtime):
        ...     api_version, kind = 1, "toy"
        ...     def count(self): return 2
        ...     def is_initialized(self, index): return True
        ...     def activate(self, index): pass
        ...     def synchronize(self, index): pass
        >>> _ = devctx.register(Toy)
        >>> devctx.devices("toy")
        [devctx.device('toy:0'), devctx.device('toy:1')]
    """

    #: The `API_VERSION` that the plug-in was written for, as a literal.
    api_version: int
    #: The lower-case name before the colon, and other spellings of it.
    kind: str
    aliases: tuple[str, ...] = ()
    #: This kind's name in each framework that does not know it already.
    names: Mapping[str, str] = {}
    #: The index that the bare kind stands for. `ANY` means `current()` on entry.
    default_index = 0
    #: Whether index 0 is written without its index, as in ``cpu`` and ``mps``.
    bare = False
    #: Whether the host can address the memory, so that arrays are shared with it.
    host_memory = False
    #: The DLPack device types of this kind's memory.
    dlpack_types: tuple[int, ...] = ()
    #: The framework behind `Device.xp`.
    array_framework: str | None = None
    #: ``auto`` takes the usable kind with the highest priority above zero.
    priority = 0

    @abstractmethod
    def count(self) -> int | None:
        """How many devices there are. None has devctx import a framework built for this kind."""

    @abstractmethod
    def is_initialized(self, index: int) -> bool:
        """Whether the device has a context."""

    @abstractmethod
    def activate(self, index: int) -> None:
        """Create the device's context, if it has none."""

    @abstractmethod
    def synchronize(self, index: int) -> None:
        """Wait for the work on an initialised device."""

    def select(self, index: int) -> Undo | None:
        """Make the device current in this thread, if the runtime has such a notion."""
        return None

    def current(self) -> int:
        """The index that `select` last chose in this thread."""
        return 0

    def has(self, index: int) -> bool:
        """Whether there is a device with this index."""
        return index < (self.count() or 0)

    def why_missing(self, index: int) -> str:
        """Why there is no such device, as a clause."""
        return f"there are {self.count() or 0} {self.kind} devices"

    def describe(self, index: int) -> Mapping[str, object]:
        """Any of ``name``, ``memory_used`` and ``memory_total`` (bytes), for `devctx.info`."""
        return {}
