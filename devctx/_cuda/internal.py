"""What the built-in adapters use besides `devctx.cuda`. It is not stable."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._base.undo import Undo
from . import driver, streams
from .libraries import cuda_libraries
from .streams import fill, read
from .switch import local

__all__ = [
    "block_hook_holders",
    "bound_gpu",
    "called_back",
    "fill",
    "is_permanent",
    "is_watched",
    "read",
    "when_settled",
]

#: While this set is empty, no block's GPU is pending or held in any thread.
block_hook_holders = cuda_libraries.block_hooks.holders


def bound_gpu() -> int | None:
    """The GPU whose context is really current in this thread, if any is."""
    return driver.current()


@contextmanager
def called_back() -> Iterator[int]:
    """A block for a library's callback. It gives the GPU that the library has made current.

    That one is current again afterwards, whatever blocks are open, since the library relies on it.
    """
    index = driver.current()
    try:
        yield index or 0
    finally:
        if index is not None and driver.current() != index:
            driver.bind(index)


def is_watched() -> bool:
    """Whether this thread's GPU is pending or held, so that hooks have something to do."""
    return local.switch.wanted is not None


def when_settled(cleanup: Undo) -> None:
    """Have what a hook left in this thread cleared away, once the switch is pending no more."""
    local.switch.cleanups.add(cleanup)


def is_permanent(handle: int) -> bool:
    """Whether devctx made this stream. It then lives as long as the process."""
    return handle in streams.permanent
