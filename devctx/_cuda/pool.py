"""One library's allocator, used by the others."""

from __future__ import annotations

from functools import partial

from .._base.errors import DevctxError, DeviceUnavailableError
from .._base.leaving import Leaving
from .._base.settings import State, stepwise
from .._base.undo import Step, Undo, together
from .libraries import cuda_libraries

#: The one that lends its allocator, and those that have to be imported to borrow it.
members = ("torch", "cupy")
_BLOCKS = stepwise("the shared pool")
_enabled: list[Undo] = []


def use(everywhere: bool = False) -> Undo:
    """Have each library that can borrow use the pool of the first that offers one."""
    for lender in cuda_libraries.with_method("allocator"):
        if allocator := lender.allocator():
            users = cuda_libraries.with_method("use_allocator")
            return together(each.use_allocator(allocator, everywhere=everywhere) for each in users)
    raise DeviceUnavailableError("the shared pool is unavailable: no library offers an allocator.")


def _use_in_this_thread(inner: Step | None = None) -> Undo:
    """A block that is resumed has the step to the ``inner`` allocator that it left off with."""

    def look() -> Step | None:
        for library in cuda_libraries.with_method("_other_allocator"):
            if step := library._other_allocator():
                return partial(_use_in_this_thread, step)
        return None

    return Leaving(together(step() for step in (use, inner) if step), look)


def state() -> State:
    """Return the values of a block for one thread."""
    return {_BLOCKS: _use_in_this_thread}


def enable() -> None:
    disable()
    _enabled.append(use(everywhere=True))


def disable() -> None:
    """End `enable`. Inside a block, that would be undone out of order, so it is refused."""
    if _BLOCKS.get():
        raise DevctxError("call enable() and disable() outside a shared_memory_pool() block.")
    while _enabled:
        _enabled.pop()()
