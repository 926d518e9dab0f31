"""What belongs to no framework: objects with an array protocol, and modules that take DLPack."""

from __future__ import annotations

from typing import Any, NoReturn

from .._base import availability
from .._base.buffer import HOST, Buffer, plain_device_type
from .._base.errors import ExchangeError
from .._base.framework import Framework, HostFramework
from .._base.locations import CPU, GPU, Location, Stream
from .._base.registry import registry
from .._base.spelling import spell
from .leaves import is_array, offers_host_data

_MANAGED = 13


def host_framework() -> HostFramework:
    """NumPy's adapter. NumPy is imported if need be."""
    return xp_of(CPU)  # type: ignore[return-value]


def xp_of(where: Location) -> Framework:
    """The NumPy-like framework of a device."""
    if framework := availability.xp_of(where.kind):
        return framework
    raise TypeError(f"name the framework that this array is to have on {spell(where)}")


def export_on_device(source: Framework, array: Any, target: Framework, where: Location) -> Buffer:
    """The array's memory, in order with the target's current stream."""
    stream = target.stream(where)
    if where.kind == GPU:
        buffer = registry.gpu.lend(source, array, stream or Stream(where.index, 0))
    else:
        buffer = source.export(array, stream)
    buffer.for_adapter = True
    return buffer


class Foreign(Framework):
    """Stands for the framework of any DLPack producer. It is a source, and never a target."""

    name = module = "a DLPack producer"
    kinds = {}

    def owns(self, cls: type) -> bool:
        return False

    def requires_grad(self, array: Any) -> bool:
        return getattr(array, "requires_grad", False) is True

    def detach(self, array: Any) -> Any:
        if not hasattr(array, "detach"):
            return array
        return array.detach()

    def locate(self, array: Any) -> Location:
        """Ask the producer for its DLPack device, and find the runtime that has that type."""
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
            if buffer.size:
                index = registry.gpu.gpu_of_pointer(buffer.pointer)
        device_type = plain_device_type(int(device_type))
        if device_type == HOST[0]:
            return CPU
        for runtime in registry.all_runtimes():
            if device_type in runtime.dlpack_types:
                return Location(runtime.kind, index or 0)
        raise ExchangeError(f"no runtime knows DLPack's device type {device_type}.")

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Keep the GPU that `locate` found, since managed memory claims to be on GPU 0."""
        buffer = super().export(array, consumer)
        if consumer is not None:
            buffer.device = buffer.device[0], consumer.gpu
        return buffer

    def native(self, where: Location) -> NoReturn:
        raise TypeError("a DLPack producer is only ever a source")

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        self.native(where)

    def carry(self, array: Any) -> tuple[Framework, Any]:
        """The array in its device's NumPy-like framework, which can copy any layout."""
        where = self.locate(array)
        carrier = availability.xp_of(where.kind)
        if carrier is None:
            raise ExchangeError(f"no framework can copy this {type(array).__name__} on its device.")
        return carrier, carrier.wrap(export_on_device(self, array, carrier, where), where)

    def copy(self, array: Any, where: Location) -> Any:
        carrier, carried = self.carry(array)
        return carrier.copy(carried, where)

    def _normalize(self, array: Any) -> Any:
        carrier, carried = self.carry(array)
        return carrier._normalize(carried)

    def download(self, array: Any) -> Buffer:
        """Have the producer copy to the host, or else do it by the driver or a framework."""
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
#: As a target, the NumPy-like framework of the device that the result is on.
XP = Foreign()


class Consumer(Foreign):
    """A module as a target. A framework has to do any moving, casting and copying for it first."""

    _makes_copies = False

    def __init__(self, module: Any, device: object = None) -> None:
        """``device`` is the module's own object, from ``like=``."""
        self.name, self.from_dlpack, self.device = module.__name__, module.from_dlpack, device

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        buffer.require()
        array = self.from_dlpack(buffer)
        if self.device is None or array.device == self.device:
            return array
        return array.to_device(self.device)


def source_of(x: object) -> Framework | None:
    """The framework that can export ``x``, or None if it is not an array."""
    if owner := registry.owner(type(x)):
        return owner
    return FOREIGN if is_array(x) else None


def read(x: Any, copy: bool | None = None) -> tuple[Any, Framework] | None:
    """Whatever has an array protocol, as an array or a DLPack producer, with its framework."""
    if owner := registry.owner(type(x)):
        return x, owner
    if is_array(x):
        if not hasattr(x, "__dlpack__"):
            return registry.gpu.read_interface(x), FOREIGN
        if not _needs_numpy(x):
            return x, FOREIGN
    if not offers_host_data(x):
        return None
    host = host_framework()
    return host.view_of(x, copy=None if copy else copy), host  # Any copy is made later.


def _needs_numpy(x: Any) -> bool:
    """DLPack has no form for some columns, such as Arrow's booleans and text.

    Such a column has ``__dlpack__`` and raises in it. That is told from devctx's own refusals by
    the error's cause.
    """
    if not hasattr(x, "__array__") or FOREIGN.requires_grad(x):
        return False
    try:
        if FOREIGN.locate(x) == CPU:
            Buffer.from_dlpack(x)
    except ExchangeError as error:
        return error.__cause__ is not None
    return False
