"""The signs of CUDA code that no hook sees: its loading, and its changes of the current GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.machinery import ExtensionFileLoader
from typing import Any

from .._base.errors import warn
from .._base.hooks import Hook
from . import driver
from .libraries import cuda_libraries


@cache
def watch_loading(after_loading: Callable[[], None]) -> None:
    """Have a function called after each load of a shared object.

    This lasts as long as the blocks' hooks do, since only a waiting block needs to hear of it.
    """

    def then_look(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            after_loading()
            return result

        return hook

    loaders = (ctypes.CDLL, "__init__"), (ExtensionFileLoader, "create_module")
    cuda_libraries.block_hooks.add([Hook(owner, name, then_look) for owner, name in loaders])


def overtaking(pending: int | None) -> str | None:
    """Return a message if a waiting thread, which had no context, has gained another GPU's."""
    found = driver.current()
    if found is None or found == pending or cuda_libraries.may_have_left_a_context():
        return None
    return (
        f"something that devctx has no hook for used cuda:{found}, while the switch to "
        f"cuda:{pending} was still pending. Open the block with "
        f"devctx.device_guard('cuda:{pending}', lazy=False)."
    )


def take_back(held: int | None, found: int | None) -> int:
    """Make the held GPU current again, unless the user has chosen the other. Return which it is."""
    assert held is not None
    if found is not None and not cuda_libraries.may_have_left_a_context():
        return found
    driver.bind(held)
    if problem := drift(held, found):
        warn(problem)
    return held


def drift(held: int, found: int | None) -> str | None:
    """Return a message if a library without hooks may have followed another off the held GPU."""
    movers = [each.name for each in cuda_libraries.leaving_contexts if each.has_started()]
    followers = [name for name in cuda_libraries.unhooked if name not in movers]
    if found in (None, held) or not (movers and followers):
        return None
    return (
        f"{' or '.join(movers)} left cuda:{found} current in a block of cuda:{held}, "
        f"and {' or '.join(followers)}, which devctx has no hooks for, may have followed. "
        "Open a block around its calls, after those of the other."
    )
