"""What `to` is asked for."""

from __future__ import annotations

from typing import NamedTuple, cast

from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.library import Library
from .._base.locations import Location

#: As a target, the NumPy-like framework of the device that the result is on.
XP = cast(Framework, Library())
XP.name = "xp"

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
    #: For ``like=`` a sparse matrix, whether its ``*`` is the matrix product.
    is_matrix: bool | None = None
    #: Whether a cast must not round an integer.
    exact: bool = False
    #: Whether devctx itself only reads the result, and drops it. No rule of ownership then applies.
    borrows: bool = False

    def is_idle(self) -> bool:
        """Whether nothing is asked for, but perhaps a framework."""
        return not (self.where or self.copy or self.casts or self.detach)


def refuse_copy(options: Options, reason: object) -> None:
    """A copy is about to be made for this reason. Raise if ``copy=False`` forbids it."""
    if options.copy is False:
        raise ExchangeError(
            f"the array cannot be shared, because {reason}. Pass copy=None to allow a copy."
        ) from None
