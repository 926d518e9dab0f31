"""What a library that uses CUDA tells devctx about itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from . import library
from .hooks import Hook
from .locations import Location, Stream
from .undo import Step, Undo

if TYPE_CHECKING:
    from .settings import Entry, Values


class OwnGpu(NamedTuple):
    """The functions of a library that keeps a current GPU of its own, beside the driver's."""

    get: Callable[[], int]
    #: Changes to a GPU that has a context, for the driver too.
    set: Callable[[int], object]
    #: Names a GPU that has none, and leaves it to the library to create one when it must.
    #: It returns False if it cannot do that now, and the GPU then gets its context at once.
    defer: Callable[[int], bool]


class Allocator(NamedTuple):
    """A pool of GPU memory that other libraries may draw on."""

    #: From a size in bytes and a stream to an address. Raises `MemoryError` if the GPU is full.
    allocate: Callable[[int, Stream], int]
    free: Callable[[int], object]
    #: How many bytes the pool holds on a GPU.
    reserved: Callable[[int], int]


class Hip(NamedTuple):
    """The functions by which a ROCm build stands in for the driver."""

    count: Callable[[], int]  # type: ignore[assignment]
    get: Callable[[], int]
    set: Callable[[int], object]
    synchronize: Callable[[int], object]
    #: Whether the library has used a GPU by itself.
    started: Callable[[], bool]


class Library(library.Library):
    """A library that works on the thread's current GPU. Registering one creates no context.

    A subclass sets ``api_version``, ``name`` and ``module``. That is enough for it to be right:
    while it is imported, blocks switch GPUs on entry. With `hooks`, they wait for its first use.
    With ``stream`` and `use_stream`, it joins `devctx.stream`. A library that has arrays derives
    from `devctx.Framework` as well.

    Example:
        >>> class Numba(devctx.cuda.Library):
        ...     api_version, name, module = 1, "my_numba", "numba.cuda"
        ...     def hooks(self):
        ...         from numba.cuda.cudadrv.devices import _Runtime
        ...         return [devctx.cuda.Hook(_Runtime, "ensure_context", devctx.cuda.uses_gpu)]
    """

    follows: tuple[str, ...] = ("cuda",)
    #: Whether its calls can leave another GPU current as a side effect. While such a library is
    #: imported, the others' hooks stay for the length of each block, and put the GPU back.
    leaves_context = False

    def has_started(self) -> bool:
        """For a library that `leaves_context`, whether it may have left one by now."""
        return True

    def hooks(self) -> Iterable[Hook] | None:
        """The functions that use, ask for or set the current GPU, or None if they are not known.

        If this raises, as for a release that it does not fit, blocks defer nothing at all.
        """
        return None

    def helpers(self) -> Iterable[str]:
        """The CUDA code that it has loaded for its own use, and calls only from behind its hooks.

        Each is the name of a library, or the path of a folder with a separator at its end. Any
        other CUDA code without hooks makes blocks switch on entry.
        """
        return ()

    def stream_handle(self, gpu: int) -> int:
        """The handle of `stream` on a GPU that has a context, if there is a quicker way to it."""
        stream = self.stream(Location("cuda", gpu))
        return stream.handle if stream else 0

    def use_stream(self, stream: Stream) -> Undo | None:
        """Make a stream current. Both this and its undoing run with the stream's GPU current."""
        return None

    def parse_stream(self, stream: object) -> Stream | None:
        """One of the library's own stream objects, or None. A default stream's GPU is `ANY`."""
        return None

    def stream_of(self, array: object, where: Location) -> Stream | None:
        """For a framework, the stream that may still be writing to an array."""
        return self.stream(where)

    def allocator(self) -> Allocator | None:
        """The library's pool, if others may draw on it."""
        return None

    def use_allocator(self, allocator: Allocator, *, everywhere: bool) -> Undo | None:
        """Allocate from another library's pool, in this thread or in all."""
        return None

    def _other_allocator(self) -> Step | None:
        """If this thread's allocator is not a borrowed one, return the step that sets it again."""
        return None

    def own_gpu(self, *, start: bool) -> OwnGpu | None:
        """For a library that keeps a current GPU of its own, its functions once it has started.

        With ``start``, the driver is running, and the library is to start without a context.
        """
        return None

    def note_caches(self, gpu: int) -> Undo | None:
        """For a library with caches for each GPU, which it looks up in past every hook.

        A call is under way that may have taken this GPU for the current one. Return a function
        that drops whatever has been filed under it since. That is called at the next switch.
        """
        return None

    def _entry(self, gpu: int, values: Values) -> Entry:
        """What it adds to the entry of a block with these values. Only torch's is asked."""
        raise NotImplementedError

    def _gate(self, is_on_another: bool | None) -> None:
        """Hear that this thread wants a GPU, and whether it is on another. None ends that."""

    def prepare_start(self, others: list[Library], gpu: int | None) -> None:
        """For a library that takes every GPU, or most of its memory, when it starts.

        It is told which other CUDA libraries are imported, and the process's own GPU if it has
        been given one. This is called whenever either changes, also in a program without GPUs.
        """

    def problems(self) -> list[str]:
        """Sentences for `devctx.info`."""
        return []

    def hip(self) -> Hip | None:
        """For a ROCm build, its way to the GPUs."""
        return None


def overrides(adapter: object, method: str) -> bool:
    """Whether this is a CUDA library with a method of its own by that name."""
    if not isinstance(adapter, Library):
        return False
    return getattr(getattr(adapter, method), "__func__", None) is not getattr(Library, method)
