"""Any module with ``from_dlpack``, as a target."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

from .._base.buffer import Buffer
from .._base.locations import Location
from .foreign import Foreign


class Consumer(Foreign):
    """It can only wrap memory, so a framework does any moving, casting and copying first."""

    _makes_copies = False

    def __init__(self, module: ModuleType) -> None:
        self.name, self.from_dlpack = module.__name__, module.from_dlpack

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        buffer.require()
        return self.from_dlpack(buffer)


consumer_of = cache(Consumer)
