"""MLX. Its arrays are lazy values in unified memory, so to devctx they are all on the host."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy

from .._base.buffer import Buffer, dtype_name, host_buffer
from .._base.framework import Framework
from .._base.locations import CPU, Location, Stream
from .._base.undo import Step, entered


class Adapter(Framework):
    """MLX as a framework. It cannot borrow memory, so every array that goes to it is copied."""

    api_version = 1
    name, module = "mlx", "mlx.core"
    kinds = {"cpu": "cpu", "mps": "gpu"}
    # Assigning to an array gives it new memory, as long as another array has the old.
    immutable = keeps_readonly = incidental = True
    can_share = False
    lazy = True

    def lacks(self, kind: str) -> str | None:
        return "this mlx has no Metal" if kind == "mps" and not mx.metal.is_available() else None

    def owns(self, cls: type) -> bool:
        return issubclass(cls, mx.array)

    def locate(self, array: Any) -> Location:
        return CPU

    def native(self, where: Location) -> Any:
        return mx.Device(getattr(mx, self.kinds[where.kind]))

    def parse(self, device: object) -> Location | None:
        if not isinstance(device, mx.Device):
            return None
        if device == mx.cpu:
            return CPU
        return Location("mps", 0)

    def guard(self, where: Location) -> Step:
        """Set MLX's default device, which decides where new operations run."""
        return lambda: entered(mx.stream(self.native(where)))

    def evaluate(self, arrays: list[Any]) -> None:
        mx.eval(arrays)

    def synchronize(self, where: Location) -> None:
        mx.synchronize(mx.default_stream(self.native(where)))

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """The buffer protocol evaluates the array. It has no bfloat16."""
        alias = array.view(mx.uint16) if array.dtype == mx.bfloat16 else mx.array(array)
        buffer = host_buffer(numpy.asarray(alias))
        buffer.dtype, buffer.readonly = dtype_name(array.dtype), True
        return buffer

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        """Copy by way of NumPy. A bfloat16 array goes as its bits, since NumPy lacks that."""
        dtype = self._dtype_in(mx, buffer.dtype.replace("bool", "bool_"))
        host = buffer.compact_on_host().raw(writable=True)
        if buffer.dtype == "bfloat16":
            return mx.array(host).view(dtype)
        return mx.array(host.view(buffer.dtype), dtype)  # Without a dtype, float64 is narrowed.

    def copy(self, array: Any, where: Location) -> Any:
        return self.wrap(self.export(array, None), where)

    upload = wrap
