"""Any module with ``from_dlpack``, as a target."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from .._catalog import availability
from .._containers.leaves import FOREIGN, Foreign, export_on_device, source_of
from .._errors import CopyNeeded, ExchangeError
from ..plugin import ANY, CPU, Buffer, Framework, Location
from . import transfer as routes
from .transfer import Options


class Consumer(Foreign):
    """It can only wrap memory, so a framework does any moving, casting and copying first."""

    def __init__(self, module: ModuleType) -> None:
        self.name, self.from_dlpack = module.__name__, module.from_dlpack

    def take(
        self, x: Any, source: Framework, options: Options, move: Callable[[Any, Options], Any]
    ) -> Any:
        x = routes.leave_graph(x, source, options)
        origin = source.locate(x)
        where = options.where or (origin._replace(index=0) if origin.index == ANY else origin)
        if where != origin or options.casts or source is FOREIGN:
            able = availability.can_use(source, where.kind)
            carrier = source if able else routes.xp_of(where)
            x = move(x, options._replace(target=carrier, where=where, copy=options.copy and None))
            source = carrier
        with routes.working(source, where):
            try:
                if options.copy:
                    raise CopyNeeded("a copy was asked for")
                return self._share(self._export(x, source, where), options)
            except CopyNeeded as reason:
                routes.refuse_copy(options.copy, reason)
            if routes.on_host(where):
                buffer = routes.host_buffer(x, source).copy_on_host()
            else:
                x = source.normalize(x)
                buffer = self._export(x, source_of(x) or source, where)
            buffer.trusting = True
            return self._share(buffer, options._replace(readonly=True))

    def _export(self, x: Any, source: Framework, where: Location) -> Buffer:
        if not routes.on_host(where):
            return export_on_device(source, x, self, where)
        buffer = source.export(x, None)
        buffer.trusting = True
        return buffer

    def _share(self, buffer: Buffer, options: Options) -> Any:
        buffer.require()
        if buffer.readonly and buffer.size and not options.readonly:
            raise CopyNeeded(f"it is read-only and {self.name} could write to it")
        try:
            result = self.from_dlpack(buffer)
        except Exception as error:
            if not buffer.c_ordered:
                raise CopyNeeded(f"{self.name} refuses its layout") from error
            advice = "" if FOREIGN.locate(buffer) == CPU else " Try device='cpu'."
            raise ExchangeError(f"{self.name} refused the array: {error}.{advice}") from error
        try:
            found = Buffer.from_dlpack(result)
        except ExchangeError:  # Its arrays cannot be looked into.
            return result
        if (found.dtype, found.shape) != (buffer.dtype, buffer.shape):
            raise ExchangeError(
                f"{self.name} would turn {buffer.dtype} of shape {buffer.shape} into "
                f"{found.dtype} of shape {found.shape}. Pass a dtype that it has."
            )
        if buffer.size and found.pointer != buffer.pointer:
            routes.refuse_copy(options.copy, f"{self.name} copies it")
        elif buffer.size and found.strides != buffer.strides:
            raise CopyNeeded(f"{self.name} misreads its strides")
        return result


consumer_of = cache(Consumer)
