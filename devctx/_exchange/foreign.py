"""Any other DLPack producer, as a source of arrays."""

from __future__ import annotations

from typing import Any, NoReturn

from .._catalog.registry import registry
from .._errors import ExchangeError
from ..plugin import HOST, Buffer, Framework, Location, Stream
from ..plugin.buffer import plain_device_type


def export_on_device(source: Framework, array: Any, target: Framework, where: Location) -> Buffer:
    """The array's memory, in order with the target's current stream."""
    stream = target.stream(where)
    if where.kind == registry.gpu.kind:
        buffer = registry.gpu.lend(source, array, stream or Stream(where.index, 0))
    else:
        buffer = source.export(array, stream)
    buffer.trusting = True
    return buffer


class Foreign(Framework):
    name = module = "a DLPack producer"
    kinds = {}

    def owns(self, cls: type) -> bool:
        return hasattr(cls, "__dlpack__")

    def locate(self, array: Any) -> Location:
        if hasattr(array, "__dlpack_device__"):
            try:
                device_type, index = array.__dlpack_device__()
            except Exception as error:
                raise ExchangeError(
                    f"this {type(array).__name__} has no device: {error}"
                ) from error
        else:
            device_type, index = Buffer.from_dlpack(array).device
        device_type = plain_device_type(int(device_type))
        for runtime in registry.runtimes.values():
            if device_type in runtime.dlpack_types:
                return Location(runtime.kind, 0 if device_type == HOST[0] else index or 0)
        raise ExchangeError(f"no runtime knows DLPack's device type {device_type}.")

    def native(self, where: Location) -> NoReturn:
        raise TypeError("a DLPack producer is only ever a source")

    def wrap(self, buffer: Buffer, where: Location) -> NoReturn:
        self.native(where)

    def carry(self, array: Any) -> tuple[Framework, Any]:
        """The array in its device's NumPy-like framework, which can copy any layout."""
        where = self.locate(array)
        name = registry.runtimes[where.kind].array_framework
        if name is None:
            raise ExchangeError(f"no framework can copy this {type(array).__name__} on its device.")
        carrier = registry.framework(name)
        return carrier, carrier.wrap(export_on_device(self, array, carrier, where), where)

    def copy(self, array: Any, where: Location) -> Any:
        carrier, carried = self.carry(array)
        return carrier.copy(carried, where)

    def download(self, array: Any) -> Buffer:
        try:
            buffer = Buffer.from_dlpack(array, dl_device=HOST, copy=True)
            if buffer.device == HOST:
                return buffer
        except ExchangeError:  # The protocol leaves this to the producer.
            pass
        carrier, carried = self.carry(array)
        return carrier.download(carried)


FOREIGN = Foreign()


def source_of(x: object) -> Framework | None:
    """The framework that can export ``x``, or None if it is not an array."""
    if owner := registry.owner(type(x)):
        return owner
    return FOREIGN if hasattr(x, "__dlpack__") and not isinstance(x, type) else None
