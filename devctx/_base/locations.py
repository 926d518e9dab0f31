"""Devices and streams, as plug-ins see them."""

from __future__ import annotations

from functools import cache, partial
from typing import Any, NamedTuple, Protocol, SupportsIndex


class Location(NamedTuple):
    """A device as plug-ins see it. Making one creates no context.

    Attributes:
        kind: The `Runtime.kind` of the device.
        index: Which one of that kind, or `ANY`.

    Example:
        >>> devctx.Location("cuda", 1).index
        1
    """

    kind: str
    index: int  # type: ignore[assignment]


CPU = Location("cpu", 0)
#: The kind that a bare number means, and the other names of that kind.
GPU, GPU_ALIASES = "cuda", ("gpu", "dcu")
#: The index of an array that is spread over several devices, or of a device named without one.
ANY = -1
#: A GPU's location. Looking it up is quicker than making it.
gpu_at = cache(partial(Location, GPU))


class Stream(NamedTuple):
    """A stream as plug-ins see it. Making one creates no context.

    Attributes:
        gpu: The index of the stream's GPU.
        handle: The driver's handle. The legacy default stream is 0.
        owner: The library's own object, which keeps the stream alive.

    Example:
        >>> devctx.Stream(gpu=1, handle=0).owner is None
        True
    """

    gpu: int
    handle: int
    owner: Any = None


# Libraries' device objects are told by their shape, so that a type checker needs none installed.


class _HasType(Protocol):
    @property
    def type(self) -> str: ...


class _HasId(Protocol):
    @property
    def id(self) -> int: ...


class _Place(Protocol):
    def is_cpu_place(self) -> bool: ...


#: What names a device: a string or `Device`, a GPU's index, or a framework's device object.
DeviceLike = str | SupportsIndex | _HasType | _HasId | _Place
