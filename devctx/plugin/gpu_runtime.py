"""All that the core knows of GPUs. Plug-ins use `devctx.cuda`, and do not implement this."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from .buffer import Buffer
from .framework import Framework
from .library import Library
from .locations import Stream
from .runtime import Runtime
from .undo import Step, Undo


class Pool(Protocol):
    """One pool of memory for several libraries."""

    #: The frameworks that it is made of, which are imported for it.
    members: Sequence[str]

    def enter(self) -> None: ...
    def leave(self) -> None: ...
    def enable(self) -> None: ...
    def disable(self) -> None: ...


class GpuRuntime(Runtime):
    """The one runtime that a bare number means, and that has streams."""

    pool: Pool
    #: Further spellings of the kind, which a plug-in may take for a kind of its own.
    other_names: tuple[str, ...]

    @abstractmethod
    def index_of(self, serial: str) -> int | None:
        """The GPU that has this serial, or None if the text does not look like one."""

    @abstractmethod
    def index_for_rank(self, rank: int, scheduled: bool) -> int:
        """A process's GPU, given its rank on the host and whether a scheduler gave that rank."""

    @abstractmethod
    def cannot_run(self, library: str, toolkit: int | None) -> str | None:
        """Why a library that was built with this major version of the toolkit cannot run."""

    @abstractmethod
    def freest(self) -> int | None:
        """The visible GPU with the most free memory, or None if that cannot be found out."""

    @abstractmethod
    def bound(self) -> int | None:
        """The GPU of the context that is really current in this thread, if it has one."""

    @abstractmethod
    def in_use(self) -> list[int]:
        """The GPUs that have a context, found without counting them all."""

    @abstractmethod
    def problems(self) -> list[str]:
        """Sentences for `devctx.info`."""

    @abstractmethod
    def adopt(self, libraries: Iterable[Library]) -> None:
        """Take note of all the libraries that are imported now."""

    @abstractmethod
    def catch_up(self) -> None:
        """Bring this thread's current GPU up to date with the libraries."""

    @abstractmethod
    def visit(self, index: int) -> Undo:
        """Make a GPU current for real, for the length of one of devctx's own calls."""

    @abstractmethod
    def check_shareable(self, what: str) -> None:
        """Raise `DeviceUnavailableError` unless libraries can share a stream or a pool here."""

    @abstractmethod
    def parse_stream(self, source: object) -> Stream:
        """Any library's stream, or a `TypeError`. A default stream's GPU is `ANY`."""

    @abstractmethod
    def take_stream(self, index: int) -> tuple[Stream, Undo]:
        """A stream that no block is using, and what gives it back."""

    @abstractmethod
    def stream_steps(self, stream: Stream) -> Callable[[], dict[str, Step]]:
        """What gives the steps that put each library on a stream, as more are imported."""

    @abstractmethod
    def capturing(self, index: int) -> Mapping[str, Stream]:
        """The libraries whose work in this thread is being recorded in a graph, and is not run."""

    @abstractmethod
    def calm_test(self, index: int) -> Callable[[], bool]:
        """What says if a library's own copy on a GPU would make no context and spoil no graph."""

    @abstractmethod
    def has_interface(self, x: object) -> bool:
        """Whether an object describes GPU memory by the runtime's own array protocol."""

    @abstractmethod
    def read_interface(self, x: Any) -> Buffer:
        """The memory of such an object. Exporting the buffer waits for the object's stream."""

    @abstractmethod
    def download(self, buffer: Buffer) -> Buffer:
        """A copy on the host, of memory that is in order with the legacy stream."""

    @abstractmethod
    def is_pinned(self, address: int) -> bool:
        """Whether a GPU can read this host memory while the host goes on."""

    @abstractmethod
    def keep_until_done(self, memory: object, stream: Stream) -> None:
        """Hold an object until the work that is now queued on a stream has run."""

    @abstractmethod
    def lend(self, source: Framework, array: Any, consumer: Stream) -> Buffer:
        """Export an array, and keep its memory from its framework until the consumer is done."""

    @abstractmethod
    def return_loans(self) -> None:
        """Give back any lent memory that could not be given back when it was dropped."""
