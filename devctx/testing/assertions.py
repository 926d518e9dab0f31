"""Assertions that need no particular test runner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import product

from .._base.availability import locate
from .._base.locations import DeviceLike
from .._blocks.device import Device, device_guard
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
    expected = set(map(locate, allowed))
    with watch() as seen:
        yield
    new = sorted(each for each in seen.contexts if locate(each) not in expected)
    expect(not new, "\n".join([f"new contexts on {', '.join(new)}", *map(seen._describe, new)]))


def expect_blocks_to_nest(devices: Iterable[Device], current: Callable[[], object]) -> None:
    """Open an empty block of each device inside each other. None may create a context.

    ``current`` gives the `Location` that is current, or None if there is no such notion.
    """
    first = current()
    with watch() as seen:
        for outer, inner in product(devices, repeat=2):
            # Once the process has used a GPU, only a lazy block leaves another alone.
            with device_guard(outer, lazy=True):
                with device_guard(inner, lazy=True):
                    expect(current() in (None, locate(inner)), f"{inner} was not entered")
                expect(current() in (None, locate(outer)), f"{outer} was not restored")
            expect(current() == first, f"the device was {first}, and is left as {current()}")
    expect(not seen.contexts, f"an empty block initialised a device: {seen}")
