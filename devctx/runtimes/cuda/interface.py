"""What the CUDA runtime needs from a framework that uses the thread's current GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from ..._interfaces import Stream, Undo
from ..._patches import Patches

#: Two functions that change to a GPU that has a context. The first returns the earlier one.
Switchers = tuple[Callable[[int], int], Callable[[int], object]]


class Client(ABC):
    name: str
    #: Whether this is a ROCm build, for which the framework stands in for the driver.
    rocm = False
    #: Hooks on the framework's first use of the current GPU. With None, nothing is deferred.
    patches: Patches | None = None

    @abstractmethod
    def gpu(self) -> int | None:
        """The GPU that the framework takes to be current, or None if the driver's word holds."""

    @abstractmethod
    def switchers(self) -> Switchers | None:
        """The framework's own, once `gpu` has an answer."""

    def defer(self, index: int) -> bool:
        """Name the current GPU without creating its context, if the framework can."""
        return False

    @abstractmethod
    def new_stream(self, index: int) -> Stream: ...

    @abstractmethod
    def parse_stream(self, stream: object, current: int) -> Stream | None:
        """One of the framework's own streams, or None for anything else."""

    @abstractmethod
    def current_stream(self, index: int) -> Stream: ...

    @abstractmethod
    def use_stream(self, stream: Stream) -> Undo:
        """Make the stream current. Both this and its undoing run with its GPU current."""

    # Asked of ROCm builds only.

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def started(self) -> bool: ...

    @abstractmethod
    def synchronize(self, index: int) -> None: ...
