"""The plug-ins that are installed, each loaded no sooner than it is needed.

Loading a plug-in may import a framework, which takes seconds. So one is loaded when its own package
or its library is imported. All are loaded when a name turns up that devctx does not know, or when
every device has to be looked at.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from .errors import warn
from .loading import part

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_RUNTIMES, _LIBRARIES = "devctx.runtimes", "devctx.frameworks"


class EntryPoints:
    """The plug-ins that packages have declared, and what came of loading each."""

    def __init__(self) -> None:
        #: Each plug-in's label, with "ok" or what is wrong with it.
        self.states: dict[str, str] = {}
        self.all_loaded = self._watching = False

    def load_all(self) -> None:
        """Load every installed plug-in, once. A faulty one is left out with a warning."""
        if not self.all_loaded:
            self._load(_installed())
            self.all_loaded = True

    def watch(self) -> None:
        """Load a package's plug-ins when it, or the module that one is named for, is imported."""
        if self._watching or self.all_loaded:
            return
        self._watching, points = True, _installed()
        for point in points:
            if point.group == _LIBRARIES:
                own = [each for each in points if _package(each) == _package(point)]
                for module in {point.name, _package(point), point.module}:
                    when_imported(module, partial(self._on_import, own, module))

    def _on_import(self, points: list[EntryPoint], module: str) -> None:
        """A plug-in that is itself importing the module is left until its own import ends."""
        self._load([x for x in points if x.module == module or not half_imported(x.module)])

    def _load(self, points: list[EntryPoint]) -> None:
        """The warnings come last, since a filter may turn them into errors."""
        faults = []
        for point in points:
            label = f"{point.name} ({point.value})"
            if self.states.get(label, "ok") == "ok":
                try:
                    part("_base.plugins").register(point.load())
                except Exception as error:
                    self.states[label] = f"{type(error).__name__}: {error}"
                    faults.append(label)
        for label in faults:
            warn(f"the plug-in {label} is left out: {self.states[label]}")

    def faults(self) -> str:
        """A sentence on the plug-ins that were left out, for errors that they might explain."""
        left_out = [f"{label}: {state}" for label, state in self.states.items() if state != "ok"]
        if not left_out:
            return ""
        return f" Plug-ins left out: {'; '.join(left_out)}."


def _installed() -> list[EntryPoint]:
    """Runtimes come first. Listing them imports none."""
    from importlib import metadata

    select = metadata.entry_points().select
    return [*select(group=_RUNTIMES), *select(group=_LIBRARIES)]


def _package(point: EntryPoint) -> str:
    return point.module.partition(".")[0]


def half_imported(module: str) -> bool:
    """Whether a module is in `sys.modules`, while its own code is still running."""
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


def when_imported(module: str, callback: Callable[[], object]) -> None:
    """Call back as the module's import ends, or at once if it has been imported."""
    import wrapt

    wrapt.register_post_import_hook(lambda _: callback(), module)
