"""AMD's GPUs, reached through a library's ROCm build. Nothing waits, and nothing is shared."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._base.buffer import Buffer
from .._base.cuda_library import Hip
from .._base.errors import DeviceUnavailableError
from .._base.framework import Framework
from .._base.locations import Stream
from .._base.settings import Setting, State
from .._base.undo import Undo
from .libraries import cuda_libraries
from .runtime import Cuda


def take_over(runtime: Any, hip: Hip) -> None:
    """The runtime has been handed out by the time a library's import shows that it is ROCm."""
    if type(runtime) is not Rocm:
        runtime.hip, runtime.selected, runtime.setting = hip, set(), Setting(hip.get, hip.set)
        runtime.current, runtime.count, runtime.synchronize = hip.get, hip.count, hip.synchronize
        runtime.__class__, cuda_libraries.is_rocm = Rocm, True


class Rocm(Cuda):
    hip: Hip
    selected: set[int]
    setting: Setting

    def state(self, index: int, lazy: bool | None) -> State:
        """Blocks switch at once, through the library's own setter."""
        self.selected.add(index)
        return {self.setting: index}

    def activate(self, index: int) -> None:
        self.visit(index)()

    def visit(self, index: int) -> Undo:
        undo = partial(self.hip.set, self.current())
        self.hip.set(index)
        self.selected.add(index)
        return undo

    def is_initialized(self, index: int) -> bool:
        """HIP does not say, so this is whether the GPU has been current."""
        return index in self.selected or (self.hip.started() and index == self.current())

    def in_use(self) -> list[int]:
        return list(filter(self.is_initialized, range(self.hip.count())))

    def why_missing(self, index: int) -> str:
        return f"ROCm found {self.count() or 'no'} GPUs"

    def problems(self) -> list[str]:
        return [] if self.count() else [f"No GPU is usable: {self.why_missing(0)}."]

    def check_shareable(self, what: str) -> None:
        raise DeviceUnavailableError(
            f"{what} is unavailable: it needs NVIDIA's driver, and this is ROCm."
        )

    def lend(self, source: Framework, array: Any, consumer: Stream) -> Buffer:
        return source.export(array, consumer)

    def capturing(self, gpu: int) -> Mapping[str, Stream]:
        return {}

    def ready_check(self, index: int) -> Callable[[], bool]:
        return lambda: False
