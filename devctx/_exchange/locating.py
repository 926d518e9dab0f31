"""`device_of`."""

from __future__ import annotations

from typing import Any

from .._base import availability
from .._base.capabilities import Indices
from .._base.errors import ExchangeError, shorten
from .._base.framework import Framework
from .._base.locations import ANY, CPU
from .._base.registry import registry
from .._blocks.device import Device, device_at
from .containers.batches import ArrayWalk
from .foreign import read
from .leaves import ATOMS, is_array, offers_host_data


def device_of(array: Any) -> Device:
    """The device that an array lives on. Asking creates no context.

    Args:
        array: Whatever `to` takes, or a torch module. All its arrays must be on one device.

    Raises:
        ExchangeError: If they are on several. It lists them.

    Example:
        >>> import torch
        >>> devctx.device_of({"x": torch.empty(2, device="meta"), "label": "cat"})
        devctx.device('meta')
    """
    if is_array(array) and (found := read(array)):
        return _device(*found)
    survey = _Survey()
    survey.run(array)
    if len(survey.found) > 1:
        listed = ", ".join(f"{each} at {path}" for each, path in survey.found.items())
        raise ExchangeError(f"this {type(array).__name__} is on several devices: {listed}.")
    if survey.found:
        return survey.found.popitem()[0]
    raise TypeError(f"device_of() takes an array or what holds some, not {shorten(array)}")


def _device(x: Any, source: Framework) -> Device:
    """Return the `Device` of an array or a sparse matrix, or raise if it has no single one."""
    locator: Any = source.sparse() if source.is_sparse(x) else source
    where = locator.locate(x)
    if where.index == ANY:
        raise ExchangeError(f"this {source.name} array is spread over several devices.")
    availability.runtime_of(where.kind, counted=False)
    return device_at(where)


class _Survey(ArrayWalk):
    """Notes the path of the first array on each device, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Device, str] = {}

    def leaf(self, node: Any) -> Any:
        """Look into a module too, and into an object that moves itself if that is all there is."""
        if type(node) in ATOMS or registry.owner(type(node)):
            return super().leaf(node)
        for framework in registry.frameworks():
            arrays: Any = framework.module_arrays(node)
            if arrays is None and not self.open and framework._moves_itself(node):
                arrays = list(self.search.arrays([node]))
            if arrays:
                self.walk(arrays)
                return node
        if self.open or not offers_host_data(node):
            return super().leaf(node)
        self.found[device_at(CPU)] = ""
        return node

    def array(self, node: Any, x: Any, source: Framework) -> Any:
        if (device := _device(x, source)) not in self.found:
            self.found[device] = self.path()
        return node

    def index(self, child: Any, indices: Indices, position: int) -> Any:
        """Pass over an index that must stay on the host, as a packed sequence's batch sizes do."""
        return child if indices.places[position] else self.walk(child)
