"""What belongs to no framework: objects with an array protocol, and modules that take DLPack."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NoReturn

from .._base.buffer import HOST, Buffer, plain_device_type
from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.locations import CPU, Location, Stream
from .._base.registry import registry
from .leaves import is_array, offers_host_data, sparse_owner
from .options import XP, Options
from .places import host_framework, xp_of
from .transfer import convert, export

_MANAGED = 13


class Foreign(Framework):
    """Stands for the framework of any DLPack producer. It is a source, and never a target."""

    name = module = "a DLPack producer"
    kinds = {}

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("a DLPack producer is only ever a source")

    owns = native = wrap = copy = _refuse  # type: ignore[assignment]

    def requires_grad(self, array: Any) -> bool:
        return getattr(array, "requires_grad", False) is True

    def detach(self, array: Any) -> Any:
        return array.detach() if hasattr(array, "detach") else array

    def locate(self, array: Any) -> Location:
        """Ask the producer for its DLPack device, and find the runtime that has that type."""
        described = array if hasattr(array, "__dlpack_device__") else Buffer.from_dlpack(array)
        try:
            device_type, index = described.__dlpack_device__()
        except Exception as error:
            raise ExchangeError(f"this {type(array).__name__} has no device: {error}") from error
        # DLPack gives all managed memory the index 0.
        if device_type == _MANAGED and (buffer := Buffer.from_dlpack(array, stream=-1)).size:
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

    def _in_xp(self, array: Any) -> tuple[Framework, Any]:
        """The array in its device's NumPy-like framework, which can copy any layout."""
        xp = xp_of(where := self.locate(array))
        return xp, xp.wrap(export(array, self, where, xp), where)

    def _normalize(self, array: Any) -> Any:
        xp, view = self._in_xp(array)
        return xp._normalize(view)

    def download(self, array: Any) -> Buffer:
        """Have the producer copy to the host, or else do it by the driver or a framework."""
        with suppress(ExchangeError):  # The protocol leaves this to the producer.
            buffer = Buffer.from_dlpack(array, dl_device=HOST, copy=True)
            if buffer.device == HOST:
                return buffer
        if isinstance(array, Buffer):  # It speaks for an array interface, and needs no framework.
            return registry.gpu.download(export(array, self, self.locate(array), self))
        xp, view = self._in_xp(array)
        return xp.download(view)


FOREIGN = Foreign()


class Consumer(Foreign):
    """A module as a target. A framework has to do any moving, casting and copying for it first."""

    _makes_copies = False
    #: The module's own device object, from ``like=``.
    device: object = None

    def __init__(self, module: Any) -> None:
        self.name, self.from_dlpack = module.__name__, module.from_dlpack

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        buffer.require()
        array = self.from_dlpack(buffer)
        if self.device is None or array.device == self.device:
            return array
        return array.to_device(self.device)


def source_of(x: object) -> Framework | None:
    """The framework that can export ``x``, or None if it is not an array."""
    return registry.owner(type(x)) or (FOREIGN if is_array(x) else None)


def read(x: Any, copy: bool | None = None) -> tuple[Any, Framework] | None:
    """Whatever can be converted, as an array, a matrix or a DLPack producer, with its framework."""
    if owner := registry.owner(type(x)) or sparse_owner(x):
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
    try:
        if hasattr(x, "__array__") and not FOREIGN.requires_grad(x) and FOREIGN.locate(x) == CPU:
            Buffer.from_dlpack(x)
    except ExchangeError as error:
        return error.__cause__ is not None
    return False


def convert_read(node: Any, x: Any, source: Framework, options: Options) -> Any:
    """Convert an object that is no framework's array, given what `read` has made of it."""
    if options.target is None and options.is_idle():
        return node
    if x is not node and FOREIGN.requires_grad(node) and not options.detach:
        raise ExchangeError(
            f"this {type(node).__name__} requires gradients, which would be lost. Pass detach=True."
        )
    if source is FOREIGN:
        origin = source.locate(x)
        if options.casts:  # Only an export would tell its dtype, and some allow only one.
            source = xp_of(origin)
            x = convert(x, FOREIGN, Options(source, None, None, options.readonly, options.detach))
        elif options.target or options.copy or options.where not in (None, origin):
            options = options._replace(target=options.target or XP, non_blocking=False)
        else:
            return node
    return convert(x, source, options)
