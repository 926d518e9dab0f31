"""The runtime of ``cuda`` devices: all that the core knows of GPUs. Plug-ins use `devctx.cuda`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any

from .._base.buffer import Buffer
from .._base.cuda_library import Library, overrides
from .._base.errors import DeviceUnavailableError
from .._base.framework import Framework
from .._base.library import Library as AnyLibrary
from .._base.loading import part
from .._base.locations import ANY, GPU, GPU_ALIASES, Stream
from .._base.registry import registry
from .._base.runtime import Runtime
from .._base.settings import Entry, State, Values
from .._base.undo import Undo
from . import driver, nvml, switch
from .driver import live
from .libraries import cuda_libraries
from .shared_objects import shared_objects


class Cuda(Runtime):
    """NVIDIA's GPUs, which are counted through NVML and switched through the driver."""

    api_version = 1
    kind, aliases = GPU, GPU_ALIASES
    #: Further spellings of the kind, which a plug-in may take for a kind of its own.
    other_names = ("rocm", "hip")
    default_index = ANY
    dlpack_types = (2, 10)
    array_framework = "cupy"
    priority = 100
    live = live

    def __init__(self) -> None:
        self._noted: object = None
        #: The threads that are in `note_imports`, from which a plug-in may open a block.
        self._busy: set[int] = set()
        #: By the value of CUDA_VISIBLE_DEVICES.
        self._counts: dict[object, int] = registry.new_cache()
        #: The one GPU that this process has been given, as a rank or a worker.
        self._assigned: int | None = None

    # The libraries

    def note_imports(self) -> None:
        """Take note of the libraries that are imported. A plug-in's fault is raised only once."""
        while (imported := registry.libraries) is not self._noted and get_ident() not in self._busy:
            try:
                self._busy.add(get_ident())
                if hip := next(filter(None, (each.hip() for each in _adapters())), None):
                    part("_cuda.rocm").take_over(self, hip)
                self._prepare_starts()
            finally:
                self._busy.discard(get_ident())
                self._noted = imported
                shared_objects.look_again()
                cuda_libraries.note_imports()

    def assign(self, index: int) -> None:
        """Take note that this GPU is the process's own, so that no library starts on the others."""
        if self._assigned is None:
            self._assigned = index
            self._prepare_starts()

    def _prepare_starts(self) -> None:
        """Tell each library of the others and of the process's GPU, in case it is yet to start."""
        for library in (adapters := _adapters()):
            others = [each for each in adapters if each is not library]
            library.prepare_start(others, self._assigned)

    # The current GPU

    def state(self, index: int, lazy: bool | None) -> State:
        """Return the values of a block on this GPU."""
        block = switch.LAZY_BLOCK if lazy else switch.BLOCK
        return {switch.GPU: (index, block, None, None)}

    def entry(self, index: int, values: Values) -> Entry:
        """Return what a library has to add to the entry of a block with these values."""
        for library in cuda_libraries.with_method("_entry"):
            return library._entry(index, values)
        return Entry()

    #: Makes a GPU current for real, for the length of one of devctx's own calls.
    visit = staticmethod(switch.visit)
    #: Gives the GPU of the context that is really current in this thread, if it has one.
    bound = staticmethod(driver.current)
    called_back = staticmethod(driver.called_back)

    def current(self) -> int:
        return switch.local.switch.current()

    def catch_up(self) -> None:
        """Bring this thread's current GPU up to date with the libraries."""
        switch.local.switch.refresh()

    def activate(self, index: int) -> None:
        driver.context(index)

    # The GPUs

    is_initialized = staticmethod(driver.is_active)
    synchronize = staticmethod(driver.synchronize)

    def describe(self, index: int) -> Mapping[str, object]:
        return part("_cuda.gpu_facts").describe(index)  # type: ignore[no-any-return]

    def count(self) -> int | None:
        """Return how many GPUs are visible, or None if only a framework can count them."""
        if driver.Fork.too_late or driver.Start.failure:
            return 0
        if not driver.api():
            # On a machine with AMD's GPUs, a framework has to be imported to count them.
            builds = filter(None, map(registry.build, registry.listings))
            is_rocm = driver.has_amd_gpus() and any(GPU in each.enumerates for each in builds)
            return None if is_rocm else 0
        # Once the driver has started, it no longer reads CUDA_VISIBLE_DEVICES.
        if not driver.started() and (visible := nvml.visible()) is not None:
            return len(visible)
        return driver.count()  # With MIG, or without NVML, the driver has to be started.

    def has(self, index: int) -> bool:
        """Whether there is a GPU with this index.

        Each block asks, so the count is kept for as long as nothing can have changed it. A program
        may still set ``CUDA_VISIBLE_DEVICES`` until the driver has started.
        """
        if index < self._counts.get(_variables.get(_VISIBLE), 0) and not driver.Start.failure:
            return True
        self._counts[_variables.get(_VISIBLE)] = count = self.count() or 0
        return index < count

    def in_use(self) -> list[int]:
        """The GPUs that have a context."""
        if not driver.started():
            return []
        return list(filter(driver.has_context, range(driver.count())))

    # What is wrong

    def try_the_driver(self) -> None:
        part("_cuda.diagnosis").try_the_driver()

    def why_missing(self, index: int) -> str:
        return part("_cuda.diagnosis").why_missing(self.count())  # type: ignore[no-any-return]

    def cannot_run(self, library: str, toolkit: int | None) -> str | None:
        """Why a library that was built with this major version of the toolkit cannot run."""
        if not (toolkit and (newest := driver.version())) or toolkit <= newest:
            return None
        return f"{library} is built for CUDA {toolkit}, and the driver runs CUDA {newest} at most"

    def problems(self) -> list[str]:
        """Sentences for `devctx.info`."""
        return list(part("_cuda.diagnosis").problems(self.count()))

    # Streams and memory

    @property
    def shared(self) -> Any:
        return part("_cuda.shared_stream")

    @property
    def pool(self) -> Any:
        return part("_cuda.pool")

    is_pinned = staticmethod(driver.is_pinned)
    gpu_of_pointer = staticmethod(driver.gpu_of)

    def take_stream(self, gpu: int) -> tuple[Stream, Undo]:
        return part("_cuda.streams").take(gpu)  # type: ignore[no-any-return]

    def read_interface(self, x: object) -> Buffer:
        return part("_cuda.array_interface").read(x)  # type: ignore[no-any-return]

    def capturing(self, gpu: int) -> Mapping[str, Stream]:
        return self.shared.capturing(gpu)  # type: ignore[no-any-return]

    def lend(self, source: Framework, array: Any, consumer: Stream) -> Buffer:
        return part("_cuda.loans").lend(source, array, consumer)  # type: ignore[no-any-return]

    def keep_until_done(self, memory: object, stream: Stream) -> None:
        part("_cuda.loans").keep_until_done(memory, stream)

    def shares_streams(self, library: AnyLibrary) -> bool:
        return overrides(library._on_gpus(), "use_stream")

    def check_shareable(self, what: str) -> None:
        """Raise unless libraries can share a stream or a pool here."""
        if not cuda_libraries.with_method("use_stream"):
            raise DeviceUnavailableError(
                f"{what} is unavailable: no CUDA build of torch or CuPy has been imported."
            )

    def ready_check(self, index: int) -> Callable[[], bool]:
        """Return a check that is true when this GPU has a context and no graph is being captured.

        A library's own copy on that GPU then disturbs nothing.
        """

        def is_ready() -> bool:
            here = driver.bound()
            if here is None or index not in live or (here != index and self.capturing(here)):
                return False
            for handle_on in cuda_libraries.stream_handles:
                if (handle := handle_on(index)) and part("_cuda.streams").is_captured(handle):
                    return False
            return True

        return is_ready

    def return_loans(self) -> None:
        """Give back any lent memory that could not be given back when it was dropped."""
        part("_cuda.loans").return_dropped()
        part("_cuda.loans").release_uploaded()

    def download(self, buffer: Buffer) -> Buffer:
        """A copy on the host, of memory that is in order with the legacy stream."""
        return part("_cuda.streams").download(buffer, Stream(buffer.device[1], 0))  # type: ignore[no-any-return]


def _adapters() -> list[Library]:
    return [x for each in registry.whole().values() if isinstance(x := each._on_gpus(), Library)]


# `os.environ.get` takes half as long as a whole block, when the variable is not set.
_variables, _VISIBLE = vars(os.environ)["_data"], os.environ.encodekey("CUDA_VISIBLE_DEVICES")
CUDA = Cuda()
