"""Errors and warnings."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable

from .loading import load


class DevctxError(Exception):
    """The base of every error that devctx defines. Its one argument is the message.

    Errors and warnings create no context.

    Example:
        >>> issubclass(devctx.ExchangeError, devctx.DevctxError)
        True
    """


class InvalidDeviceError(DevctxError, ValueError):
    """The value does not name a device. It is a `DevctxError`, and creates no context.

    Example:
        >>> devctx.device("0,1")
        Traceback (most recent call last):
        devctx.InvalidDeviceError: '0,1' does not name a device. A block has one device; ...
    """


class DeviceUnavailableError(DevctxError, RuntimeError):
    """The device is spelled correctly, but cannot be used here and now.

    It is a `DevctxError`. The block has not been entered, and has created no context.

    Example:
        >>> devctx.set_device("cuda:99")
        Traceback (most recent call last):
        devctx.DeviceUnavailableError: cuda:99 is unavailable: ...
    """


class ExchangeError(DevctxError, BufferError):
    """The array cannot be handed over as asked. It is a `DevctxError`, and creates no context.

    Example:
        >>> import numpy
        >>> devctx.to(numpy.ones(2)[::-1], "torch", copy=False)
        Traceback (most recent call last):
        devctx.ExchangeError: the array cannot be shared, because it has a negative stride. ...
    """


class CopyNeeded(ExchangeError):
    """Raised by a framework for memory that cannot be shared, though a compact copy could be.

    Its one argument is the reason, as a clause. It creates no context.

    Example:
        >>> import numpy
        >>> devctx.Buffer.from_dlpack(numpy.ones(4)[::2]).require(dense=True)
        Traceback (most recent call last):
        devctx.CopyNeeded: it is stepped or broadcast
    """


class UnknownFrameworkError(DevctxError, ValueError):
    """The value does not name a framework."""


class MissingFrameworkError(DevctxError, ImportError):
    """The framework is known, but cannot be imported."""


class OldFrameworkError(MissingFrameworkError):
    """The framework is older than any release that devctx supports."""


class DevctxWarning(RuntimeWarning):
    """The program goes on, but not everything follows the device that was asked for.

    Its one argument is the message. It creates no context.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", devctx.DevctxWarning)
    """


# Tracebacks then show the name that the user would catch.
for _public in (
    DevctxError,
    InvalidDeviceError,
    DeviceUnavailableError,
    ExchangeError,
    CopyNeeded,
    DevctxWarning,
):
    _public.__module__ = "devctx"


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_said: set[str] = set()


def warn(message: str) -> None:
    """Warn, pointing at the nearest line that is not devctx's own."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DevctxWarning, stacklevel=level)


def warn_once(message: str) -> None:
    """Warn of each message once. One that a filter has turned into an error is raised each time."""
    if message not in _said:
        warn(message)
        _said.add(message)


def shorten(value: object) -> str:
    """The user's input, fit for a message. Arrays are not printed: that can start a device."""
    if isinstance(value, (str, bytes)):
        return repr(value[:40]) + ("..." if len(value) > 40 else "")
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e20):
        return repr(value)
    return f"an object of type {type(value).__name__}"


def suggest(word: str, choices: Iterable[str], suffix: str = "") -> str:
    """A sentence that offers the nearest of ``choices``, or nothing if none is near."""
    nearest = load("difflib").get_close_matches(word[:40], list(choices), n=1, cutoff=0.5)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0] + suffix!r}?"
