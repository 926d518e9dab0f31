"""Handing arrays from one framework, or device, to another."""

from .._containers.kinds import register_container
from .api import to
from .locating import device_of

__all__ = ["device_of", "register_container", "to"]
