"""The plug-ins that are installed, each loaded no sooner than it is needed.

Loading a plug-in may import a framework, which takes seconds. So one is loaded when its own package
or its library is imported. All are loaded when a name turns up that devctx does not know, or when
every device has to be looked at.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING

from .loading import loading, part

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

LIBRARIES = "devctx.frameworks"


class EntryPoints:
    """The plug-ins that packages have declared, and what came of loading each."""

    def __init__(self) -> None:
        #: Each plug-in's label, with "ok" or what is wrong with it.
        self.states: dict[str, str] = {}
        self.all_loaded = self._watching = False
        #: The threads that have begun `watch`. A plug-in's import may call it again.
        self._watchers: set[int] = set()

    def load_all(self) -> None:
        """Load every installed plug-in, once. A faulty one is left out with a warning."""
        if not self.all_loaded:
            if points := _installed():
                part("_base.plugins").load(points)
            self.all_loaded = True

    def watch(self) -> None:
        """From now on, load each plug-in with its package or its library."""
        if not (self._watching or self.all_loaded or get_ident() in self._watchers):
            self._watchers.add(get_ident())
            if points := _installed():
                part("_base.plugins").watch(points)
            self._watching = True

    def faults(self) -> str:
        """A sentence on the plug-ins that were left out, for errors that they might explain."""
        left_out = [f"{label}: {state}" for label, state in self.states.items() if state != "ok"]
        if not left_out:
            return ""
        return f" Plug-ins left out: {'; '.join(left_out)}."


def _installed() -> list[EntryPoint]:
    """Runtimes come first. Listing them imports none."""
    with loading:
        from importlib import metadata

        select = metadata.entry_points().select
    return [*select(group="devctx.runtimes"), *select(group=LIBRARIES)]


def half_imported(module: str) -> bool:
    """Whether a module is in `sys.modules`, while its own code is still running."""
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


def when_imported(module: str, callback: Callable[[], object]) -> None:
    """Call back as the module's import ends, or at once if it has been imported."""
    with loading:
        import wrapt

        wrapt.register_post_import_hook(lambda _: callback(), module)
