"""Sources that belong to no framework: DLPack producers, and objects with other array protocols."""

from __future__ import annotations

from typing import Any, NoReturn

from .._catalog.registry import registry
from .._errors import ExchangeError
from ..plugin import HOST, Buffer, Framework, Location, Stream
from ..plugin.buffer import plain_device_type
from ..plugin.framework import HostFramework

_HOST_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_MANAGED = 13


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
        return hasattr(cls, "__dlpack__") and not is_scalar(cls)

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
        if device_type == _MANAGED:  # DLPack gives all managed memory the index 0.
            buffer = Buffer.from_dlpack(array, stream=-1)
            index = registry.gpu.gpu_of_pointer(buffer.pointer) if buffer.size else index
        device_type = plain_device_type(int(device_type))
        for runtime in registry.runtimes.values():
            if device_type in runtime.dlpack_types:
                return Location(runtime.kind, 0 if device_type == HOST[0] else index or 0)
        raise ExchangeError(f"no runtime knows DLPack's device type {device_type}.")

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        buffer = super().export(array, consumer)
        if consumer is not None:
            buffer.device = buffer.device[0], consumer.gpu
        return buffer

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

    def normalize(self, array: Any) -> Any:
        carrier, carried = self.carry(array)
        return carrier.normalize(carried)

    def download(self, array: Any) -> Buffer:
        try:
            buffer = Buffer.from_dlpack(array, dl_device=HOST, copy=True)
            if buffer.device == HOST:
                return buffer
        except ExchangeError:  # The protocol leaves this to the producer.
            pass
        if isinstance(array, Buffer):  # It speaks for an array interface, and needs no framework.
            return registry.gpu.download(export_on_device(self, array, self, self.locate(array)))
        carrier, carried = self.carry(array)
        return carrier.download(carried)


FOREIGN = Foreign()


def source_of(x: object) -> Framework | None:
    """The framework that can export ``x``, or None if it is not an array."""
    if owner := registry.owner(type(x)):
        return owner
    if isinstance(x, type):
        return None
    if hasattr(x, "__dlpack__"):
        return None if is_scalar(type(x)) else FOREIGN
    return FOREIGN if registry.gpu.has_interface(x) else None


def is_scalar(cls: type) -> bool:
    return any(framework.is_scalar(cls) for framework in registry.frameworks())


def as_producer(x: Any) -> Any:
    """A source of `FOREIGN`'s as a DLPack producer."""
    return x if hasattr(x, "__dlpack__") else registry.gpu.read_interface(x)


def host_framework() -> HostFramework:
    return registry.framework(registry.runtimes["cpu"].array_framework)  # type: ignore[return-value]


def is_host_data(cls: type) -> bool:
    """Whether it is a column or a scalar. Inside a container, those are taken for labels."""
    return any(hasattr(cls, name) for name in _HOST_PROTOCOLS)


def offers_host_data(x: Any) -> bool:
    try:
        memoryview(x).release()
        return True
    except (TypeError, ValueError):
        return not isinstance(x, type) and any(hasattr(x, name) for name in _HOST_PROTOCOLS)


def is_sparse(x: object) -> bool:
    return hasattr(type(x), "nnz") and hasattr(type(x), "todense")
