"""How long the hooks stay installed: for as long as a switch can wait again for the same reason.

Installing them takes as long as a hundred blocks do, so they cannot come and go with each. Instead,
each reason to wait holds them until it has ended for good, and no thread is still waiting by it.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from . import driver
from .libraries import cuda_libraries


class Reason(NamedTuple):
    """Why the hooks are installed."""

    #: It ends when this GPU gets a context. With None, it ends when any does.
    gpu: int | None
    #: Whether the hooks that are `Hook.only_in_blocks` are needed too.
    all_hooks: bool
    #: Whether it also ends when a library that keeps a GPU of its own has started, and can be told.
    until_libraries_defer: bool = False

    def has_ended(self) -> bool:
        if self.until_libraries_defer and cuda_libraries.own_gpus and not cuda_libraries.outdated:
            return True
        return bool(driver.live) if self.gpu is None else self.gpu in driver.live


reason = cache(Reason)
#: The process has no context yet.
COLD = Reason(None, all_hooks=True)
#: A library that can leave another GPU current is imported. No GPU has this index, so it lasts.
DRIFT = Reason(-1, all_hooks=True)


def hold(why: Reason) -> None:
    """Install the hooks that this reason needs, if they are not installed."""
    cuda_libraries.hooks.hold(why)
    if why.all_hooks:
        cuda_libraries.block_hooks.hold(why)


def ended() -> list[Reason]:
    """The reasons that hold the hooks, though they no longer apply."""
    return [why for why in cuda_libraries.hooks.holders.copy() if why.has_ended()]  # type: ignore[attr-defined,misc]


def release(
    reasons: list[Reason], still_in_use: Collection[Reason | None], *, but_guards: bool
) -> None:
    """With ``but_guards``, the set that has the hooks on the libraries' own guards stays."""
    for why in reasons:
        if why not in still_in_use:
            cuda_libraries.block_hooks.release(why)
            if not but_guards:
                cuda_libraries.hooks.release(why)
