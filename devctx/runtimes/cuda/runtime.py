"""The runtime of ``cuda`` devices, over NVIDIA's back end or AMD's."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ... import plugin
from ...plugin import ANY, Buffer, DeviceUnavailableError, Framework, Step, Stream, Undo
from ...plugin.gpu_runtime import GpuRuntime
from . import array_interface, driver, loans, nvml, shared_stream, streams
from .interface import Library
from .nvidia import Nvidia
from .pool import pool
from .rocm import Rocm
from .roster import roster


class Cuda(GpuRuntime):
    api_version = 1
    kind = "cuda"
    aliases = ("gpu", "dcu")
    other_names = ("rocm", "hip")
    default_index = ANY
    dlpack_types = (2, 10)
    array_framework = "cupy"
    priority = 100

    def __init__(self) -> None:
        self.pool = pool
        self._use(Nvidia())

    def _use(self, backend: Nvidia | Rocm) -> None:
        self.backend = backend
        self.select = backend.select  # type: ignore[method-assign]  # It saves each block a call.

    def adopt(self, libraries: Iterable[plugin.Library]) -> None:
        libraries = list(libraries)
        for library in libraries if isinstance(self.backend, Nvidia) else ():
            if isinstance(library, Library) and (hip := library.hip()):
                self._use(Rocm(hip))
        roster.adopt(libraries if isinstance(self.backend, Nvidia) else ())

    # The current GPU

    def current(self) -> int:
        return self.backend.current()

    def catch_up(self) -> None:
        self.backend.catch_up()

    def activate(self, index: int) -> None:
        self.visit(index)()

    def visit(self, index: int) -> Undo:
        return self.backend.visit(index)

    # The GPUs

    def count(self) -> int | None:
        return self.backend.count()

    def is_initialized(self, index: int) -> bool:
        return self.backend.has_context(index)

    def in_use(self) -> list[int]:
        return self.backend.in_use()

    def synchronize(self, index: int) -> None:
        self.backend.synchronize(index)

    def describe(self, index: int) -> Mapping[str, object]:
        return nvml.describe(index)

    def index_of(self, serial: str) -> int | None:
        if "-" not in serial or not re.fullmatch(_UUID, serial):
            return None
        uuids = _uuids()
        wanted = "gpu-" + serial.removeprefix("gpu-").removeprefix("mig-")
        found = [index for index, uuid in enumerate(uuids) if uuid.lower().startswith(wanted)]
        if len(found) != 1:
            raise plugin.InvalidDeviceError(
                f"{plugin.shorten(serial)} is the UUID of {len(found) or 'none'} of the visible "
                f"GPUs, which are: {', '.join(uuids) or 'none'}. See CUDA_VISIBLE_DEVICES."
            )
        return found[0]

    def freest(self) -> int | None:
        if self.count() == 1:
            return 0
        free = list(map(nvml.free_memory, _uuids())) if nvml.visible() else []
        return free.index(max(free)) if any(free) else None

    bound = staticmethod(driver.current)

    def index_for_rank(self, rank: int, scheduled: bool) -> int:
        # A scheduler that binds GPUs to tasks shows each rank its own GPU only.
        bound = scheduled and "CUDA_VISIBLE_DEVICES" in os.environ and self.count() == 1
        return 0 if bound else rank

    # What is wrong

    def why_missing(self, index: int) -> str:
        visible = self.count() or 0
        return self.backend.why_missing(visible) or (
            f"this machine has {visible} GPU{'s' * (visible > 1)}"
        )

    def cannot_run(self, library: str, toolkit: int | None) -> str | None:
        newest = toolkit and driver.version()
        if toolkit and newest and toolkit > newest:
            return (
                f"{library} is built for CUDA {toolkit}, and the driver runs CUDA {newest} at most"
            )
        return None

    def problems(self) -> list[str]:
        if visible := self.count():
            return self.backend.problems(visible)
        return [f"No GPU is usable: {self.why_missing(0)}."]

    # Streams and memory

    def check_shareable(self, what: str) -> None:
        if isinstance(self.backend, Rocm):
            reason = "it needs NVIDIA's driver, and this is ROCm"
        elif not roster.with_method("use_stream"):
            reason = "no CUDA build of torch or CuPy has been imported"
        else:
            return
        raise DeviceUnavailableError(f"{what} is unavailable: {reason}.")

    def parse_stream(self, source: object) -> Stream:
        return shared_stream.parse(source)

    def take_stream(self, index: int) -> tuple[Stream, Undo]:
        return streams.take(index)

    def stream_steps(self, stream: Stream) -> Callable[[], dict[str, Step]]:
        return shared_stream.steps(stream)

    def capturing(self, index: int) -> Mapping[str, Stream]:
        return self.backend.capturing(index)

    def calm_test(self, index: int) -> Callable[[], bool]:
        return self.backend.calm_test(index)

    def lend(self, source: Framework, array: Any, consumer: Stream) -> Buffer:
        return self.backend.lend(source, array, consumer)

    def return_loans(self) -> None:
        loans.return_dropped()
        loans.release_uploaded()

    def download(self, buffer: Buffer) -> Buffer:
        return streams.download(buffer, Stream(buffer.device[1], 0))

    has_interface = staticmethod(array_interface.offered)
    read_interface = staticmethod(array_interface.read)
    is_pinned = staticmethod(driver.is_pinned)
    keep_until_done = staticmethod(loans.keep_until_done)


def _uuids() -> list[str]:
    """Of the visible GPUs, by index. If NVML cannot tell their order, this starts the driver."""
    found = None if driver.started() else nvml.uuids_in_cudas_order()
    return (driver.uuids() if driver.api() else []) if found is None else found


#: NVIDIA's form, of which the start will do, or the bare one that torch prints.
_UUID = r"(gpu|mig)-[0-9a-f]{4}[0-9a-f-]*|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
CUDA = Cuda()
