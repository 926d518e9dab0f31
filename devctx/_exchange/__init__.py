"""Handing arrays from one framework, or device, to another."""

from .containers import register_container
from .convert import to
from .locating import device_of

__all__ = ["device_of", "register_container", "to"]
