"""One device for each worker of a thread pool, a process pool or a Dask cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._base.loading import loading
from .pools import initializer

if TYPE_CHECKING:
    from .dask_plugin import DaskPlugin

__all__ = ["DaskPlugin", "initializer"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "DaskPlugin":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with loading:
            from .dask_plugin import DaskPlugin  # Only this one needs Dask.

        return DaskPlugin
