"""Private APIs of other libraries, each tried once before it is relied on.

A name that is still there in a new release may have changed its meaning. So each API comes with a
*trial*: a function that imports it, checks what it does, and returns it. If the trial raises, the
adapter takes the public way, and `devctx.info` says so.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Generic, TypeVar

from .loading import loading

T = TypeVar("T")

#: Those of the adapters that have been loaded, by name.
apis: dict[str, PrivateApi[object]] = {}


class PrivateApi(Generic[T]):
    """Calling it gives what its trial returned, or None if the trial failed.

    Threads that come at the same time each run the trial, since a lock could deadlock with an
    import.
    """

    def __init__(self, name: str, fallback: str, trial: Callable[[], T]) -> None:
        self.name, self.fallback, self.trial = name, fallback, trial
        self.tried = False
        self.value: T | None = None
        #: Why it is not used.
        self.failure: str | None = None

    def __call__(self) -> T | None:
        if not self.tried:
            try:
                require_private_apis()
                with loading:
                    self.value = self.trial()
            except Exception as error:
                self.give_up(describe(error))
            self.tried = True
        return self.value

    def give_up(self, reason: str) -> None:
        """Stop using it. This is for behaviour that shows only in a real call."""
        self.value, self.failure, self.tried = None, reason, True


def private_api(name: str, *, fallback: str) -> Callable[[Callable[[], T]], PrivateApi[T]]:
    """Decorate a trial. ``fallback`` is a clause that says what happens without the API."""

    def declare(trial: Callable[[], T]) -> PrivateApi[T]:
        api = PrivateApi(name, fallback, trial)
        apis[name] = api  # type: ignore[assignment]
        return api

    return declare


def require_private_apis() -> None:
    """Raise if the user has turned them all off, in case one misbehaves and passes its trial."""
    if os.environ.get("DEVCTX_PUBLIC_ONLY") == "1":
        raise RuntimeError("DEVCTX_PUBLIC_ONLY is set")


def confirm(condition: object, otherwise: str) -> None:
    """A trial's ``assert``, which ``python -O`` does not remove."""
    if not condition:
        raise RuntimeError(otherwise)


def in_a_new_thread(trial: Callable[[], T]) -> Callable[[], T]:
    """For a trial that the caller's modes, transforms or traces must not see.

    It must not be run while its library is being imported, for which the thread could then wait.
    """

    @functools.wraps(trial)
    def run() -> T:
        with loading:
            from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(trial).result()

    return run


def describe(error: Exception) -> str:
    """Return the first line of an error, with its type unless it is a trial's own."""
    first_line = str(error).partition("\n")[0]
    if type(error) is RuntimeError:
        return first_line
    return f"{type(error).__name__}: {first_line}"


def fallbacks() -> list[str]:
    """A sentence for each API that has been tried, and is not used."""
    return [
        f"{api.name} is not used ({api.failure}), so {api.fallback}."
        for api in list(apis.values())
        if api.failure is not None
    ]
