"""Handing arrays from one framework, or device, to another.

There are two tiers. `routes` is a table of the frameworks' own quick ways for plain arrays, and
`transfer.convert` does all else. Containers, casts and sparse matrices are loaded at first use.
"""

from .api import to

__all__ = ["to"]
