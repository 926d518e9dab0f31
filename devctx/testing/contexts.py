"""Assertions that need no particular test runner."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._blocks.device import Device, device_at, locate
from .._catalog import availability
from .._catalog.registry import registry
from ..plugin import DeviceLike


def expect(condition: object, otherwise: str) -> None:
    if not condition:  # This is not an assert statement, which -O would remove.
        raise AssertionError(otherwise)


def _initialized() -> set[Device]:
    return {each for each in map(device_at, availability.locations()) if each.initialized}


@contextmanager
def assert_no_new_contexts(*allowed: DeviceLike) -> Iterator[None]:
    """A block that fails if it gives a device a context. It creates none itself.

    Args:
        allowed: The devices that may get one.

    Example:
        >>> with devctx.testing.assert_no_new_contexts(), devctx.device("auto"):
        ...     pass
    """
    registry.entry_points.load_all()
    expected = _initialized() | {device_at(locate(spec)) for spec in allowed}
    yield
    new = sorted(_initialized() - expected)
    expect(not new, f"new contexts on {', '.join(new)}")
