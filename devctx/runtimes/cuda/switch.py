"""Each thread's current GPU, changed without creating a context.

Making a GPU current creates its context. So a switch to a GPU that has none is only noted, as
*pending*, and hooks in the frameworks carry it out just before the first call that needs it.
The same serves on leaving a block, when the earlier GPU was never used.

The hooks are shared by all threads, do nothing in a thread with no pending switch, and are
removed when there is none anywhere.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

from ..._interfaces import Undo
from ..._patches import Wrap
from ..._undo import undoing
from . import driver
from .client import Client

clients: list[Client] = []
#: How many claims there are on the hooks. Frameworks read it to skip their own checks.
claims = 0
_lock = threading.RLock()


class _Claim:
    """Keeps the hooks installed while it lives, which is no longer than its thread does."""

    def __init__(self) -> None:
        self.adjust(+1)

    def __del__(self) -> None:
        self.adjust(-1)

    @staticmethod
    def adjust(change: int) -> None:
        global claims
        with _lock:
            claims += change
            if claims == max(change, 0):
                for client in clients:
                    if client.patches:
                        client.patches.install() if claims else client.patches.remove()


class _Thread(threading.local):
    wanted: int | None = None
    #: Whether a client has been told of `wanted`. Its own setters then keep the answer current.
    told = False
    claim: _Claim | None = None
    cleanup: Undo | None = None
    #: The frameworks' own guards that were entered through `guard_hooks`, innermost first.
    guards: tuple[Any, ...] = ()


_thread = _Thread()


def attach(client: Client) -> None:
    with _lock:
        clients.append(client)
        if claims and client.patches:
            client.patches.install()
    if not client.patches:
        settle()


def rocm_client() -> Client | None:
    return next((client for client in clients if client.rocm), None)


def current() -> int:
    """The GPU that this thread's next allocation goes to."""
    if _thread.wanted is not None and not _thread.told:
        return _thread.wanted
    for client in clients:
        if (index := client.gpu()) is not None:
            return index
    return driver.current() or 0


def current_without_clients() -> int:
    """The GPU of a framework that has no notion of its own, and follows the driver."""
    return current() if waiting() or rocm_client() else driver.current() or 0


def with_contexts() -> list[int]:
    """The GPUs that have a context."""
    if rocm := rocm_client():
        return [current()] if rocm.started() else []
    return [i for i in range(driver.count() if driver.started() else 0) if driver.has_context(i)]


def waiting() -> bool:
    """Whether this thread has a pending switch."""
    return _thread.wanted is not None


def pending() -> int | None:
    """The GPU that this thread is yet to switch to. If it has a context by now, switch."""
    if _thread.wanted is None:
        return None
    index = current()
    if not driver.has_context(index):
        return index
    activate(index)
    return None


def settle() -> None:
    """Carry out this thread's pending switch, if there is one."""
    if _thread.wanted is not None:
        activate(current())


def tell() -> None:
    """Pass a pending switch on to a client that has started since."""
    if _thread.wanted is not None and not _thread.told:
        _defer(_thread.wanted)


def activate(index: int) -> None:
    """Make the GPU current now, creating its context if need be."""
    if not rocm_client():
        driver.bind(index)
    _forget()
    _set(index)


def select(index: int) -> Undo:
    """Make the GPU current, for real only if it has a context already."""
    if index in driver.live and _thread.wanted is None:
        return _way_back(_exchange(index))
    undo = partial(_restore, current(), _thread.wanted is not None)
    _restore(index, True)
    return undo


@cache
def _way_back(index: int) -> Undo:
    def undo() -> None:
        if _thread.wanted is None and index in driver.live:
            _set(index)
        else:
            _restore(index, False)

    return undo


def visit(index: int) -> Undo:
    """Make the GPU current for real, for a moment. The hooks stay, and do nothing meanwhile."""
    undo = partial(_restore, current(), _thread.wanted is not None, _thread.claim)
    activate(index)
    return undo


def visiting(index: int) -> AbstractContextManager[None]:
    return undoing(visit(index))


def _restore(index: int, was_pending: bool, claim: _Claim | None = None) -> None:
    if index in driver.live or driver.has_context(index):
        if _thread.wanted is not None:
            _forget()
        _set(index)
    elif driver.forked:
        _forget()
    elif index == 0 and not was_pending and not rocm_client() and driver.current() is None:
        _forget()  # with no context current, every runtime takes GPU 0 by itself
        for client in clients:
            client.defer(0)
    elif all(client.patches for client in clients):
        _defer(index)
    else:
        activate(index)  # the right device comes before the unused context


def _first_switch(index: int) -> int:
    global _exchange, _set
    for client in clients:
        if own := client.switchers():
            _exchange, _set = own  # the others follow, through the driver
            return _exchange(index)
    earlier = driver.current() or 0
    driver.bind(index)
    return earlier


# Both change to a GPU that has a context. They are a client's own, once one has started.
_exchange: Callable[[int], int] = _first_switch
_set: Callable[[int], object] = _first_switch


def _defer(index: int) -> None:
    _thread.wanted = None  # so that telling the clients sets off no hook
    _thread.told = any([client.defer(index) for client in clients])  # noqa: C419
    _thread.wanted = index
    _thread.claim = _thread.claim or _Claim()


def on_forget(undo: Undo) -> None:
    """Have something that a hook left in this thread cleared when the switch is pending no more."""
    _thread.cleanup = undo


def _forget() -> None:
    cleanup = _thread.cleanup
    _thread.wanted = _thread.claim = _thread.cleanup = None
    if cleanup:
        cleanup()


def settle_first(original: Callable[..., Any]) -> Callable[..., Any]:
    """The hook for a function that uses the current GPU."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        settle()
        return original(*args, **kwargs)

    return hook


def switch_first(original: Callable[[int], Any]) -> Callable[[int], Any]:
    """The hook for a function that sets the current GPU, and so overrules a pending switch."""

    def hook(device: int) -> Any:
        if _thread.wanted is not None and device >= 0:
            activate(device)
        return original(device)

    return hook


def guard_hooks(cls: type, attribute: str) -> list[tuple[type, str, Wrap]]:
    """The hooks for a framework's own guard, which keeps its GPU in ``attribute``.

    Left to itself, it would go back to the GPU that is really current, and not the pending one.
    """

    def wrap_enter(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def hook(guard: Any) -> Any:
            index = getattr(guard, attribute)
            if (_thread.wanted is None and not _thread.guards) or index is None or index < 0:
                return original(guard)
            _thread.guards = (guard, visit(index), _thread.guards)
            return guard

        return hook

    def wrap_exit(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(guard: Any, *error: Any) -> Any:
            if not _thread.guards or _thread.guards[0] is not guard:
                return original(guard, *error)
            _, undo, _thread.guards = _thread.guards
            undo()
            return False

        return hook

    return [(cls, "__enter__", wrap_enter), (cls, "__exit__", wrap_exit)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
