"""The two plug-in interfaces. The built-in runtimes and frameworks implement the same two."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ._buffer import Buffer
from ._errors import ExchangeError

if TYPE_CHECKING:
    from ._autodiff import Autodiff

API_VERSION = 1

#: Puts back what was there before.
Undo = Callable[[], object]
#: Makes one change, and returns its `Undo`, or None if nothing had to change.
Step = Callable[[], "Undo | None"]
#: Takes an array and ``readonly``, and returns the shared array, or None to decline.
Shortcut = Callable[[Any, bool], Any]


class Resume(NamedTuple):
    """An `Undo` may return one, for state that the block's body set up and still needs.

    It is called once the block is entered again after a suspension, or at once if it has ended.
    """

    again: Callable[[], object]


class Location(NamedTuple):
    """A device as plug-ins see it: a runtime's kind and an index."""

    kind: str
    index: int  # type: ignore[assignment]


CPU = Location("cpu", 0)
#: The index of an array that is spread over several devices, or of a device named without one.
ANY = -1


class Stream(NamedTuple):
    """A stream's GPU and raw handle, and the framework's object, which keeps it alive."""

    gpu: int
    handle: int
    owner: Any = None


class Build(NamedTuple):
    """What an installed framework was built for, found without importing it."""

    version: str
    accelerators: frozenset[str] = frozenset()
    cuda: int | None = None  # the major version


class Runtime(ABC):
    """A kind of device. Only `activate` may initialise one."""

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
        return index < (self.count() or 0)

    def why_missing(self, index: int) -> str:
        """Why there is no such device, as a clause."""
        return f"there are {self.count() or 0} {self.kind} devices"

    def describe(self, index: int) -> Mapping[str, object]:
        """Any of ``name``, ``memory_used`` and ``memory_total`` (bytes), for `devctx.info`."""
        return {}


class Framework(ABC):
    """An array library: recognise its arrays, guard its default device, export and import."""

    #: The `API_VERSION` that the plug-in was written for, as a literal.
    api_version: int
    #: The name that `devctx.to` takes, and the module whose import brings the framework in.
    name: str
    module: str
    #: The framework's own name for each kind of device that it can have.
    kinds: Mapping[str, str]
    #: The kinds on which it uses the runtime's current device, so that guarding it selects one.
    follows: tuple[str, ...] = ()
    #: Whether a CPU-only build of it is often imported along the way. Such a build then warns,
    #: and does not make a device unavailable, as long as another installed framework can use it.
    incidental = False
    #: Whether read-only memory stays read-only in its arrays, so that it needs no copy.
    keeps_readonly = False
    #: Whether none of its arrays can be written to.
    immutable = False

    # Recognising

    @abstractmethod
    def owns(self, cls: type) -> bool:
        """Whether instances of ``cls`` are this framework's arrays."""

    @abstractmethod
    def locate(self, array: Any) -> Location:
        """Where the array lives."""

    @abstractmethod
    def native(self, where: Location) -> Any:
        """The framework's own device object."""

    def parse(self, device: object) -> Location | None:
        """The inverse of `native`, or None for an object that is not one of its devices."""
        return None

    def kind_of(self, name: str) -> str:
        """The inverse of `kinds`."""
        for kind, own in self.kinds.items():
            if own == name:
                return kind
        return name.lower()

    def lacks(self, kind: str) -> str | None:
        """Why this build cannot use one of its `kinds`, as a clause, or None if it can."""
        return None

    def runtimes(self) -> Iterable[Runtime]:
        """Kinds of device that only the framework knows about."""
        return ()

    # Guarding

    def guard(self, where: Location) -> Step | None:
        """Prepare the step that sends this thread's new arrays to ``where``.

        The step runs on every entry, must nest, and should not initialise the device.
        """
        return None

    def current(self) -> Location | None:
        """Where this thread's new arrays go, found without initialising anything."""
        return None

    # Exporting and importing

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Describe the array's memory, made safe for use on the consumer's stream.

        Raises `CopyNeeded` if only a copy can be exported, and `ExchangeError` if nothing can.
        """
        if consumer is None:
            return Buffer.from_dlpack(array)
        rocm = array.__dlpack_device__()[0] == 10  # where the default stream is 0 and not 1
        buffer = Buffer.from_dlpack(array, stream=consumer.handle or int(not rocm))
        # The producer's stream is unknown, so only the host can wait before memory goes back.
        if hasattr(consumer.owner, "synchronize"):
            buffer.owner = Lease(buffer.owner, consumer.owner.synchronize)
        return buffer

    @abstractmethod
    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """An array on ``where`` over the buffer's memory, which it must keep alive.

        Raises `CopyNeeded` for a layout, and `ExchangeError` for a dtype, that it cannot take.
        """

    @abstractmethod
    def copy(self, array: Any, where: Location) -> Any:
        """A dense copy of one of its arrays, on any device that it has."""

    def normalize(self, array: Any) -> Any:
        """A copy of an array that `export` refused with `CopyNeeded`, which it will accept."""
        return self.copy(array, self.locate(array))

    def upload(self, buffer: Buffer, where: Location) -> Any:
        """A copy of host memory on a device."""
        return self.copy(self.wrap(buffer.compact_on_host(), CPU), where)

    def download(self, array: Any) -> Buffer:
        """A copy of a device's array on the host."""
        return self.export(self.copy(array, CPU), None)

    def stream(self, where: Location) -> Stream | None:
        """This thread's current stream on a GPU."""
        return None

    def requires_grad(self, array: Any) -> bool:
        return False

    def detach(self, array: Any) -> Any:
        """The same memory, outside the autograd graph."""
        return array

    def lack_of(self, dtype: str) -> ExchangeError:
        """The error for a dtype that the framework does not have."""
        return ExchangeError(f"{self.name} has no dtype {dtype}. Cast the array first.")

    # Optional: speed, gradients, compilers and memory

    def shortcut(self, source: str, target: str) -> Shortcut | None:
        """A faster route between two named frameworks, of which this is one."""
        return None

    def plain_capsule(self, array: Any) -> Any:
        """An unversioned capsule if the array is on the host, aligned, without negative strides,
        outside autograd and (unless `immutable`) writable. Otherwise None."""
        return None

    def from_plain_capsule(self, capsule: Any) -> Any:
        """An array over another framework's `plain_capsule`. None or an error declines."""
        return None

    def adopt(self, result: Any) -> Any:
        """A function's result as an array, if it is a scalar that stands for one."""
        return result

    def protect(self, array: Any) -> Any:
        """The same values, in an array through which ``array`` cannot be written to."""
        return array if self.immutable else self.copy(array, self.locate(array))

    def autodiff(self) -> Autodiff | None:
        """What `devctx.bridge` needs of a framework with gradients."""
        return None

    def narrowed(self) -> Mapping[str, str]:
        """The integer dtypes that the framework, as it is set up, replaces with narrower ones."""
        return {}

    def keep_eager(self, function: Callable[..., Any]) -> None:
        """Have the framework's compiler, if it traces Python, call this without tracing it."""
        return None

    def synchronize(self, where: Location) -> None:
        """Wait for work that the framework has not yet handed to the device's runtime."""
        return None

    def empty_cache(self) -> None:
        """Give unused memory back, on initialised devices only."""
        return None


class Lease:
    """Keeps borrowed memory alive, and calls ``release`` before it lets go."""

    __slots__ = ("owner", "release")

    def __init__(self, owner: object, release: Undo) -> None:
        self.owner, self.release = owner, release

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.release()
