"""Assertions that need no particular test runner."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._base.locations import DeviceLike
from .._blocks.device import device
from .._tools.watch import watch


class NotTried(Exception):
    """This machine, process or plug-in lacks what a check needs. The message says what."""


def expect(condition: object, otherwise: str) -> None:
    """Fail a check. Unlike ``assert``, this is not removed by ``python -O``."""
    if not condition:
        raise AssertionError(otherwise)


@contextmanager
def assert_no_new_contexts(*allowed: DeviceLike) -> Iterator[None]:
    """A block that fails if it gives a device a context, and names the line. It creates none.

    Args:
        allowed: The devices that may get one.

    Example:
        >>> with devctx.testing.assert_no_new_contexts(), devctx.device("auto"):
        ...     pass
    """
    expected = [device(each).resolve() for each in allowed]
    with watch() as seen:
        yield
    new = sorted(seen.contexts.keys() - expected)
    expect(not new, f"new contexts on {', '.join(new)}\n{seen}")
