"""Handing arrays from one framework, or device, to another."""

from .convert import device_of, to

__all__ = ["device_of", "to"]
