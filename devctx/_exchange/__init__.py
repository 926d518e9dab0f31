"""Handing arrays from one framework, or device, to another.

For each set of options, `api` finds a `converter`. For each sort of array, that has `plan` work out
a list of `steps`, and keeps it. `transfer` takes any step with every check, and `fast` has what may
stand in for it. `containers` does all this for each array in a container. That, `cast` and `sparse`
are each loaded at their first use.
"""

from .api import to

__all__ = ["to"]
