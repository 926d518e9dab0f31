"""NumPy."""

from __future__ import annotations

from ..._interfaces import Build
from .. import installed_version


def build() -> Build | None:
    version = installed_version("numpy")
    return Build(version) if version else None
