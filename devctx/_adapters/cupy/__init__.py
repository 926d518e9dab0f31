"""CuPy."""

from __future__ import annotations

from ..._base.library import Build, installed_version


def build() -> Build | None:
    """CuPy has one distribution for each CUDA or ROCm release, and the name says which."""
    import re
    from importlib import metadata
    from importlib.util import find_spec

    if find_spec("cupy") is None:
        return None
    for cuda in (13, 12):
        if version := installed_version(f"cupy-cuda{cuda}x"):
            return Build(version, {"cuda": cuda})
    name = metadata.packages_distributions().get("cupy", ["cupy"])[0]
    major = re.search(r"cuda(\d\d)", name)
    version = installed_version(name) or "unknown"
    return Build(version, {"cuda": int(major[1]) if major else None})
