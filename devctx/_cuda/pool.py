"""One library's allocator, used by the others."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from .._base.cuda_library import Allocator
from .._base.errors import DevctxError, DeviceUnavailableError
from .._base.undo import Undo
from .libraries import cuda_libraries


class _Local(threading.local):
    def __init__(self) -> None:
        self.blocks: list[list[Undo]] = []


class SharedPool:
    """The pool as a block for one thread, by `enter`, or for all threads, by `enable`."""

    members: Sequence[str] = ("torch", "cupy")

    def __init__(self) -> None:
        self._local = _Local()
        self._enabled: list[Undo] = []

    def enter(self) -> None:
        self._local.blocks.append(self._use(everywhere=False))

    def leave(self) -> None:
        _undo_all(self._local.blocks.pop())

    def enable(self) -> None:
        self.disable()
        self._enabled = self._use(everywhere=True)

    def disable(self) -> None:
        """End `enable`. Inside a block, that would be undone out of order, so it is refused."""
        if self._local.blocks:
            raise DevctxError("call enable() and disable() outside a shared_memory_pool() block.")
        _undo_all(self._enabled)

    def _use(self, everywhere: bool) -> list[Undo]:
        """Have each library that can borrow use the pool, and return the ways back."""
        allocator, users = _offered(), cuda_libraries.with_method("use_allocator")
        undos = [each.use_allocator(allocator, everywhere=everywhere) for each in users]
        return list(filter(None, undos))


def _offered() -> Allocator:
    """Return the allocator of the first imported library that offers one."""
    for library in cuda_libraries.with_method("allocator"):
        if allocator := library.allocator():
            return allocator
    raise DeviceUnavailableError("the shared pool is unavailable: no library offers an allocator.")


def _undo_all(undos: list[Undo]) -> None:
    while undos:
        undos.pop()()


pool = SharedPool()
