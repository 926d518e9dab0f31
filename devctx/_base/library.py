"""What devctx knows of any library, whether or not it has arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from .loading import loading
from .locations import Location, Stream

#: The version of the plug-in interface.
API_VERSION = 1


class Library:
    """The base of `devctx.Framework` and `devctx.cuda.Library`."""

    #: The `API_VERSION` that the plug-in was written for, as a literal.
    api_version: int
    #: The name that users call it by, and the module whose import brings it in.
    name: str
    module: str
    #: The kinds on which it uses the runtime's current device, so that guarding it selects one.
    follows: tuple[str, ...] = ()

    def lacks(self, kind: str) -> str | None:
        """Why this build cannot use a kind of device, as a clause, or None if it can."""
        return None

    def stream(self, where: Location) -> Stream | None:
        """This thread's current stream on a GPU. None stands for the legacy default stream."""
        return None

    def _on_gpus(self) -> Library:
        """The object that has its methods as a CUDA library. They may be loaded only for a GPU."""
        return self


class Build(NamedTuple):
    """What an installed framework was built for, found without importing it."""

    version: str
    #: Each kind of device that it can use, with the major version of the toolkit if that is known.
    kinds: Mapping[str, int | None]
    #: Whether ``auto`` may choose one of those for it, before it has been imported.
    counts_for_auto: bool = True
    #: The kinds whose devices devctx can count only by importing this build, as with ROCm's.
    enumerates: Collection[str] = ()


def installed_version(distribution: str) -> str | None:
    """The version of a distribution, or None if it is not installed."""
    with loading:
        from importlib import metadata

        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            return None
