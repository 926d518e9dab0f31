"""What `to` is asked for, and the steps that a plan is made of."""

from __future__ import annotations

import enum
from typing import NamedTuple

from .._base import availability
from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.locations import GPU, Location
from .._base.registry import registry
from .._base.undo import undoing

#: Pairs of an old dtype, or a kind of dtype, and a new one. None stands for any old one.
Casts = tuple[tuple[str | None, str], ...]


class Options(NamedTuple):
    """The arguments of `to`, once they have been checked."""

    target: Framework | None = None
    where: Location | None = None
    copy: bool | None = None
    readonly: bool = False
    detach: bool = False
    non_blocking: bool = False
    casts: Casts = ()
    #: Whether a cast must not round an integer.
    exact: bool = False


class Action(enum.Enum):
    """What a step does."""

    #: Detach the array if that is allowed, and otherwise refuse one that would lose its gradient.
    LEAVE_GRAPH = enum.auto()

    # These four give another framework memory that stays where it is. Each copies if it must.
    #: The user gets the result, so the rules of ownership apply.
    SHARE = enum.auto()
    #: The next step only reads the result, and then drops it.
    BORROW = enum.auto()
    #: An earlier step has made the memory, and nobody else has it.
    HAND_ON = enum.auto()
    #: The source makes a copy, for a target that should not make it itself.
    COPY_FOR = enum.auto()

    # These give an array with memory of its own.
    #: Within one framework, on the same device or to another.
    COPY = enum.auto()
    CAST = enum.auto()
    UPLOAD = enum.auto()
    DOWNLOAD = enum.auto()


class Step(NamedTuple):
    """An action, with the framework and the device before it and after it."""

    action: Action
    source: Framework
    origin: Location
    target: Framework
    where: Location
    options: Options
    #: For a cast, the old dtype and the new one.
    dtypes: tuple[str, str] = ("", "")


def on_host(where: Location) -> bool:
    """Whether the host can address the device's memory."""
    return availability.runtime_of(where.kind, counted=False).host_memory


def on_gpu_of(where: Location) -> undoing:
    """Return a block in which the device is current if it is a GPU, and that else does nothing."""
    if where.kind != GPU:
        return undoing(None)
    return undoing(registry.gpu.visit(where.index))


def refuse_copy(options: Options, reason: object) -> None:
    """A copy is about to be made for this reason. Raise if ``copy=False`` forbids it."""
    if options.copy is False:
        raise ExchangeError(
            f"the array cannot be shared, because {reason}. Pass copy=None to allow a copy."
        ) from None
