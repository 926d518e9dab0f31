"""NumPy."""

from __future__ import annotations

from ..._base.library import Build, installed_version


def build() -> Build | None:
    version = installed_version("numpy")
    if not version:
        return None
    return Build(version, {"cpu": None})
