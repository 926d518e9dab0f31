"""The interface of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .buffer import DTYPES, Buffer, Lease, dtype_name
from .capabilities import Containers, DefaultDevice, FastPaths, Gradients, Upkeep
from .errors import ExchangeError
from .library import Library
from .locations import CPU, Location, Stream


class Arrays(Library, ABC):
    """The least that every framework has: it knows its arrays, and can make one over memory."""

    #: The framework's own name for each kind of device that it can have.
    kinds: Mapping[str, str]
    #: Whether read-only memory stays read-only in its arrays, so that it needs no copy.
    keeps_readonly = False
    #: Whether none of its arrays can be written to.
    immutable = False
    #: Whether `wrap` can share memory. If not, it gives a copy, and ``copy=False`` is refused.
    can_share = True
    #: Whether it has arrays without axes.
    has_0d = True
    #: Whether arrays that own their memory can be resized, unlike those from `wrap`.
    _resizable = False
    #: Whether it should make a copy itself, from a view. If not, the source makes one for it.
    _makes_copies = True
    #: Whether `wrap` is known to refuse all that it would get wrong, so that nobody need check.
    _checks_imports = False

    @abstractmethod
    def owns(self, cls: type) -> bool:
        """Whether instances of ``cls`` are this framework's arrays."""

    @abstractmethod
    def locate(self, array: Any) -> Location:
        """Where the array lives."""

    @abstractmethod
    def native(self, where: Location) -> Any:
        """The framework's own device object."""

    @abstractmethod
    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """An array on ``where`` over the buffer's memory, which it must keep alive.

        Raises `CopyNeeded` for a layout, and `ExchangeError` for a dtype, that it cannot take.
        """

    @abstractmethod
    def copy(self, array: Any, where: Location) -> Any:
        """A dense copy of one of its arrays, on any device that it has."""

    def _kind_of(self, name: str) -> str:
        """The inverse of `kinds`."""
        return next((kind for kind, own in self.kinds.items() if own == name), name.lower())

    def lack_of(self, dtype: str) -> ExchangeError:
        """The error for a dtype that the framework does not have."""
        return ExchangeError(f"{self.name} has no dtype {dtype}. Cast it with dtype=.")

    def _dtype_in(self, module: object, dtype: str) -> Any:
        """The dtype of this name in one of the framework's modules."""
        if not hasattr(module, dtype):
            raise self.lack_of(dtype)
        return getattr(module, dtype)


class Transfers(Arrays):
    """Ways to move data. The defaults are built from DLPack, `wrap` and `copy`."""

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Describe the array's memory, made safe for use on the consumer's stream.

        Raises `CopyNeeded` if only a copy can be exported, and `ExchangeError` if nothing can.
        For a capsule from before DLPack 1, set the buffer's ``readonly``, or writers get a copy.
        """
        if consumer is None:
            return Buffer.from_dlpack(array)
        # DLPack calls the default stream 0 on AMD's GPUs, which are type 10, and 1 on NVIDIA's.
        handle = consumer.handle
        if not handle and array.__dlpack_device__()[0] != 10:
            handle = 1
        buffer = Buffer.from_dlpack(array, stream=handle)
        # The producer's stream is unknown, so only the host can wait before memory goes back.
        if hasattr(consumer.owner, "synchronize"):
            buffer.owner = Lease(buffer.owner, consumer.owner.synchronize)
        return buffer

    def dtype_of(self, array: Any) -> str:
        """NumPy's or ml_dtypes' name for the array's dtype. Without ``dtype``, it is exported."""
        name = dtype_name(getattr(array, "dtype", None))
        if name in DTYPES or self._checks_imports:
            return name
        return self.export(array, None).dtype

    def _view_key(self, array: Any) -> Hashable:
        """What is equal only for the same view of the same memory, or None if that is slow to say.

        Tied arrays are found by this.
        """
        return None

    def _call_on(self, function: Callable[..., Any], array: Any, /, *others: Any) -> Any:
        """Call one of devctx's own functions on an array, in the way that costs least."""
        return function(array, *others)

    def _note_shared(self, array: Any) -> None:
        """Another framework has been given the array's memory, which must not be freed under it."""

    def _normalize(self, array: Any) -> Any:
        """A copy of an array that was refused with `CopyNeeded`, in C order if it can be."""
        return self.copy(array, self.locate(array))

    def _copy_narrow(self, array: Any, source: Library, where: Location) -> Any:
        """A copy of an array whose dtype has fewer than 8 bits, which no `Buffer` can describe."""
        return None

    def upload(self, buffer: Buffer, where: Location) -> Any:
        """A copy of host memory on a device."""
        return self.copy(self.wrap(buffer.compact_on_host(), CPU), where)

    def start_upload(self, buffer: Buffer, where: Location) -> Any:
        """As `upload`, from pinned memory, which devctx keeps. It need not wait for the copy.

        If it gives None, `upload` is used.
        """
        return None

    def can_cast(self, old: str, new: str, where: Location) -> bool:
        """Whether `cast_array` is worth asking, and rounds to the nearest value."""
        return type(self).cast_array is not Transfers.cast_array

    def cast_array(self, array: Any, dtype: str) -> Any:
        """A copy with another dtype on the same device, or None to leave that to NumPy."""
        return None

    def _inherit(self, cast: Any, array: Any) -> Any:
        """Give ``cast``, which NumPy has made, the subclass, graph and placing of ``array``."""
        if self.requires_grad(array):  # type: ignore[attr-defined]
            raise ExchangeError(f"{self.name} cannot keep the gradient through this cast.")
        return cast

    def download(self, array: Any) -> Buffer:
        """A copy of a device's array on the host."""
        return self.export(self.copy(array, CPU), None)

    def _protect(self, array: Any) -> Any:
        """The same values, in an array through which ``array`` cannot be written to."""
        if self.immutable:
            return array
        return self.copy(array, self.locate(array))


class Framework(Transfers, DefaultDevice, Gradients, Containers, Upkeep, FastPaths):
    """An array library. Only `wrap`, `copy` and the `Transfers` may create a context.

    A subclass sets ``api_version``, ``name``, ``module`` and ``kinds``, and writes the five
    abstract methods of `Arrays`. Each other base is a capability that it may take up or leave.
    A framework on NVIDIA GPUs also derives from `devctx.cuda.Library`.

    Example:
        >>> import array
        >>> class Stdlib(devctx.Framework):
        ...     api_version, name, module, kinds = 1, "stdlib", "array", {"cpu": "cpu"}
        ...     def owns(self, cls): return cls is array.array
        ...     def locate(self, x): return devctx.Location("cpu", 0)
        ...     def native(self, where): return None
        ...     def wrap(self, buffer, where): raise self.lack_of(buffer.dtype)
        ...     def copy(self, x, where): return x[:]
        >>> _ = devctx.register(Stdlib)
        >>> devctx.device_of(array.array("f"))
        devctx.device('cpu')
    """


class HostFramework(Framework):
    """What the core asks of the host's own framework, which is NumPy."""

    @abstractmethod
    def view_of(self, data: object, *, copy: bool | None) -> Any:
        """An array of whatever has ``__array__``, ``__array_interface__`` or a buffer.

        Raises `Unreadable` if there is none, and `ExchangeError` if it would have wrong values.
        """

    @abstractmethod
    def take(self, buffer: Buffer) -> Any:
        """An array that owns its memory, from a download that nobody else has."""

    @abstractmethod
    def cast_checked(self, array: Any, dtype: str, *, exact: bool) -> Any:
        """A cast that raises `ExchangeError` for a value that does not fit.

        With ``exact``, an integer must not be rounded either.
        """


class Unreadable(ExchangeError):
    """An object has an array protocol, and yet gives no array."""


class NotNumbers(ExchangeError):
    """A table is no array of numbers. In a container, it is a label."""
