"""The CUDA libraries that are imported, and what each means for a switch that waits.

A library that follows the current GPU is in one of three groups. One with *hooks* lets a switch
wait. One that is *unhooked* could use the GPU unseen, so a block switches on entry. One whose hooks
are *broken* makes even the way back immediate.

Apart from that, a library may keep a current GPU of its own, as torch does, or may leave another
context current, as JAX does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from .._base.cuda_library import Library, OwnGpu, overrides
from .._base.hooks import Hooks
from .._base.library import Library as AnyLibrary
from .._base.loading import loading
from .._base.private import describe
from .._base.registry import registry
from . import driver


class CudaLibraries:
    """Nothing is asked of a library until a GPU is first named, so a CPU program pays nothing."""

    def __init__(self) -> None:
        self.hooks = Hooks()
        #: Of those whose hooks need to hear when a thread wants a GPU, and when no longer.
        self.gates: list[Callable[[bool | None], None]] = []
        #: Those that can use the GPUs.
        self.libraries: list[AnyLibrary] = []
        #: The names of those that have no hooks. Blocks switch on entry.
        self.unhooked: list[str] = []
        #: Those whose hooks did not fit, each with the reason. Blocks switch on exit too.
        self.broken: dict[str, str] = {}
        #: Those that can leave another GPU current.
        self.leaving_contexts: list[Library] = []
        #: Of those that keep a current GPU of their own and have started.
        self.own_gpus: tuple[OwnGpu, ...] = ()
        #: Of those that can capture a graph, what gives the handle of their stream on a GPU.
        self.stream_handles: Sequence[Callable[[int], int]] = []
        #: The one of `own_gpus`, while it and the hooks are all that a switch has to think of.
        self.sole: OwnGpu | None = None
        #: Whether `update` has anything to do.
        self.outdated = True
        #: Whether the GPUs are AMD's. No library is then examined.
        self.is_rocm = False
        #: The registry's libraries, as they were when they were last examined.
        self._examined: object = None
        self.started: dict[str, OwnGpu] = {}
        self._by_method: dict[str, list[Library]] = {}
        self._hooked: dict[str, Library] = {}
        #: The threads that are in `_examine`.
        self._examining: set[int] = set()

    def note_imports(self) -> None:
        """Take note that the registry has other libraries. They are examined when needed."""
        self.outdated, self.sole = True, None
        if self._examined is not None:  # A switch may be waiting in some thread.
            self.update(start=False)

    def update(self, *, start: bool) -> None:
        """Examine new libraries. With ``start``, start those that keep a GPU, if CUDA is running.

        Such a library can then be told of a waiting switch, and gets all its own calls right.
        """
        if not self.examine():
            return
        keepers = self.with_method("own_gpu")
        for each in keepers:
            if each.name not in self.started:
                if own := each.own_gpu(start=start and driver.started()):
                    self.started[each.name] = own
        self.own_gpus = tuple(self.started.values())
        # Another thread may have imported one meanwhile.
        self.outdated = len(self.started) < len(keepers) or self._examined is not registry.libraries
        is_plain = len(self.own_gpus) == 1 and not (self.outdated or self.unhooked or self.broken)
        self.sole = self.own_gpus[0] if is_plain else None

    def examine(self) -> bool:
        """Make the hooks of new libraries. Returns False if this thread is in the midst of that.

        It can be, since making them may import another library, or call this one.
        """
        if self._examined is registry.libraries:
            return True
        if (thread := threading.get_ident()) in self._examining:
            return False
        try:
            self._examining.add(thread)
            with loading:
                registry.watch()
                while self._examined is not registry.libraries:
                    self._examine(registry.whole())
        finally:
            self._examining.discard(thread)
        return True

    def _examine(self, imported: dict[str, AnyLibrary]) -> None:
        """Sort the libraries by what they can do, and make the hooks of those that are new."""
        libraries = []
        for each in (x._on_gpus() for x in imported.values() if not self.is_rocm):
            if ("cuda" in each.follows or isinstance(each, Library)) and not each.lacks("cuda"):
                libraries.append(each)
        adapters = [each for each in libraries if isinstance(each, Library)]
        for adapter in adapters:
            if adapter.name in self._hooked or adapter.name in self.broken:
                continue
            try:
                if (hooks := adapter.hooks()) is not None:
                    self.hooks.add(hooks)
                    self._hooked = self._hooked | {adapter.name: adapter}
            except Exception as error:
                self.broken[adapter.name] = describe(error)
        # One that the program had imported first stays its own, if it becomes a helper too.
        excused = {*self._hooked, *self.broken} | ({*self.helpers()} - {*self.unhooked})
        followers = [each.name for each in libraries if "cuda" in each.follows]
        handles = [each.stream_handle for each in adapters if overrides(each, "use_stream")]
        with registry.lock:
            if imported is registry.libraries:  # If not, another thread may know better by now.
                self.leaving_contexts = [each for each in adapters if each.leaves_context]
                self.gates = [x._gate for x in self._hooked.values() if overrides(x, "_gate")]
                self.unhooked = [name for name in followers if name not in excused]
                self.libraries, self.stream_handles, self._by_method = libraries, handles, {}
                self._examined = imported

    def helpers(self) -> list[str]:
        """Return the libraries and the folders that the hooked libraries have for their own use."""
        return [helper for each in self._hooked.values() for helper in each.helpers()]

    def defer(self, index: int) -> bool:
        """Pass a GPU without a context on to the libraries. Returns whether all could take it."""
        return all(own.defer(index) for own in self.own_gpus)

    def forget_started(self) -> None:
        """For a forked child, in which no library can use CUDA."""
        self.started, self.own_gpus, self.outdated, self.sole = {}, (), True, None

    def with_method(self, method: str) -> list[Library]:
        """The libraries that have taken up an optional method."""
        if self._examined is not registry.libraries:
            self.update(start=False)
        known = self._by_method  # Another thread may replace it meanwhile.
        if method not in known:
            adapters = [each for each in self.libraries if isinstance(each, Library)]
            known[method] = [each for each in adapters if overrides(each, method)]
        return known[method]

    def movers(self) -> list[str]:
        """Return those that change the current GPU as they work, such as JAX, and have started."""
        return [each.name for each in self.leaving_contexts if each.has_started()]


cuda_libraries = CudaLibraries()
