"""Handing arrays from one framework, or device, to another.

For each set of options, `api` finds a `converter`. For each sort of array, that has `plan` work out
a list of `steps`, and keeps it. `transfer` takes any step with every check, and `fast` has what may
stand in for it. `batches` does all this for each array in a container.
"""

from .api import to
from .containers.kinds import register_container
from .locating import device_of

__all__ = ["device_of", "register_container", "to"]
