"""The CUDA libraries that are imported, and what each means for deferral."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ... import plugin
from ...plugin import Hooks
from ...plugin.private import describe
from . import driver
from .interface import Library, OwnGpu, overrides


class Roster:
    """Nothing is asked of a library until a GPU is first named, so a CPU program pays nothing."""

    def __init__(self) -> None:
        self.hooks = Hooks()
        #: Those that can use the GPUs.
        self.libraries: list[plugin.Library] = []
        #: The names of those that have no hooks. Blocks switch on entry.
        self.unhooked: list[str] = []
        #: Those whose hooks did not fit, each with the reason. Blocks switch on exit too.
        self.broken: dict[str, str] = {}
        #: The names of those that can leave another GPU current.
        self.leaving_contexts: list[str] = []
        #: Of those that keep a current GPU of their own and have started.
        self.own_gpus: tuple[OwnGpu, ...] = ()
        #: The one of those, if setting it is all that a switch between contexts takes.
        self.sole_gpu: OwnGpu | None = None
        #: Of those that can capture a graph, what gives the handle of their stream on a GPU.
        self.stream_handles: list[Callable[[int], int]] = []
        #: Whether `update` has anything to do.
        self.outdated = False
        self._imported: list[plugin.Library] = []
        self._examined: list[plugin.Library] | None = None
        self.started: dict[str, OwnGpu] = {}
        self._by_method: dict[str, list[Library]] = {}
        self._hooked: set[str] = set()

    def adopt(self, libraries: Iterable[plugin.Library]) -> None:
        self._imported, self.outdated, self.sole_gpu = list(libraries), True, None
        if self._examined is not None:  # A switch may be pending in some thread.
            self.update(start=False)

    def update(self, *, start: bool) -> None:
        """Examine new libraries. With ``start``, start those that keep a GPU, if CUDA is running.

        Such a library can then be told of a pending switch, and gets all its own calls right.
        """
        while self._examined is not self._imported:
            self._examine(self._imported)
        keepers = self.with_method("own_gpu")
        for each in keepers:
            if each.name not in self.started:
                if own := each.own_gpu(start=start and driver.started()):
                    self.started[each.name] = own
        self.own_gpus = tuple(self.started.values())
        self.outdated = len(self.started) < len(keepers)
        plain = not (self.outdated or self.unhooked or self.leaving_contexts)
        self.sole_gpu = self.own_gpus[0] if plain and len(self.own_gpus) == 1 else None
        if self._examined is not self._imported:  # Another thread has imported one meanwhile.
            self.outdated, self.sole_gpu = True, None

    def _examine(self, imported: list[plugin.Library]) -> None:
        concerned = [x for x in imported if "cuda" in x.follows or isinstance(x, Library)]
        libraries = [each for each in concerned if not each.lacks("cuda")]
        self.leaving_contexts = [x.name for x in libraries if getattr(x, "leaves_context", False)]
        for each in libraries:
            if isinstance(each, Library) and each.name not in (*self._hooked, *self.broken):
                try:
                    if (hooks := each.hooks()) is not None:
                        self.hooks.add(hooks)
                        self._hooked.add(each.name)
                except Exception as error:
                    self.broken[each.name] = describe(error)
        following = [each.name for each in libraries if "cuda" in each.follows]
        self.unhooked = [name for name in following if name not in (*self._hooked, *self.broken)]
        self.hooks.reinstall()
        capable = [x for x in libraries if isinstance(x, Library) and overrides(x, "use_stream")]
        self.stream_handles = [each.stream_handle for each in capable]
        self.libraries, self._by_method, self._examined = libraries, {}, imported

    def forget_started(self) -> None:
        self.started, self.own_gpus, self.sole_gpu, self.outdated = {}, (), None, True

    def with_method(self, method: str) -> list[Library]:
        """The libraries that have taken up an optional method."""
        if self._examined is not self._imported:
            self.update(start=False)
        if (found := (known := self._by_method).get(method)) is None:
            libraries = [x for x in self.libraries if isinstance(x, Library)]
            found = known[method] = [each for each in libraries if overrides(each, method)]
        return found


roster = Roster()
