"""Kinds of device that Paddle drives: its custom devices, and those of its xpu and ipu builds."""

from __future__ import annotations

import functools
import os

import paddle

from ..._base.runtime import Runtime
from . import place


class _PaddleRuntime(Runtime):
    """A kind of device that devctx reaches only through Paddle."""

    api_version = 1
    priority = 30

    def __init__(self, name: str) -> None:
        self.name, self.kind, self.names = name, name.lower(), {"paddle": name}
        # What Paddle itself means by the name alone.
        self.default_index = int(os.environ.get(f"FLAGS_selected_{name}s", "0").split(",")[0])

    def count(self) -> int:
        if self.name == "xpu":
            return int(paddle.device.xpu.device_count())
        if self.name == "ipu":  # Paddle has one place for all of them.
            return 1
        found = paddle.device.get_available_custom_device()
        return sum(each.split(":")[0] == self.name for each in found)

    def is_initialized(self, index: int) -> bool:
        """Paddle does not say, so this is whether it has ever held memory there."""
        return self.name != "ipu" and paddle.device.max_memory_reserved(index) > 0

    def activate(self, index: int) -> None:
        paddle.to_tensor([0], place=place.make(self.name, index))

    def synchronize(self, index: int) -> None:
        paddle.device.synchronize(place.make(self.name, index))


@functools.cache
def runtimes() -> list[Runtime]:
    """Return a runtime for each kind that this build or its plug-ins add."""
    built = [name for name in ("xpu", "ipu") if getattr(paddle, f"is_compiled_with_{name}")()]
    return [
        _PaddleRuntime(name) for name in built + (paddle.device.get_all_custom_device_type() or [])
    ]
