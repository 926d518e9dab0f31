"""`device_of`."""

from __future__ import annotations

from typing import Any

from .._blocks.device import Device, device_at
from .._catalog import availability
from .._catalog.registry import registry
from .._containers import leaves as foreign
from .._containers.kinds import ATOMS, branch_of
from .._containers.walk import Walk
from .._errors import ExchangeError, shorten
from ..plugin import ANY, CPU, Framework, Location, Shortcut
from .fast import decline


def device_of(array: Any) -> Device:
    """The device that an array lives on. Asking creates no context.

    Args:
        array: Whatever `to` takes, or a torch module. All its arrays must be on one device.

    Raises:
        ExchangeError: If they are on several.

    Example:
        >>> import torch
        >>> devctx.device_of({"x": torch.empty(2, device="meta"), "label": "cat"})
        devctx.device('meta')
    """
    if source := foreign.source_of(array):
        return _device(array, source)
    root = _module_arrays(array) or array
    if branch := branch_of(root):
        survey = _Survey()
        survey.run(root, branch)
        if len(survey.found) == 1:
            return next(iter(survey.found))
        if survey.found:
            listed = ", ".join(f"{each} at {path}" for each, path in survey.found.items())
            raise ExchangeError(f"this {type(array).__name__} is on several devices: {listed}.")
    elif type(array) not in ATOMS and foreign.offers_host_data(array):
        return device_at(CPU)
    raise TypeError(f"device_of() takes an array or what holds some, not {shorten(array)}")


def _device(array: Any, source: Framework) -> Device:
    where = source.locate(foreign.as_producer(array) if source is foreign.FOREIGN else array)
    if where.index == ANY:
        raise ExchangeError(f"this {source.name} array is spread over several devices.")
    availability.runtime_of(where.kind, counted=False)
    return device_at(where)


def _module_arrays(node: Any) -> dict[str, Any] | None:
    found = (each.module_arrays(node) for each in registry.frameworks())
    return next((arrays for arrays in found if arrays is not None), None)


class _Survey(Walk):
    """Notes the path of the first array on each device, and changes nothing."""

    def __init__(self) -> None:
        super().__init__({})
        self.found: dict[Device, str] = {}

    def learn(self, cls: type) -> Shortcut:
        return decline

    def array(self, x: Any, source: Framework) -> Any:
        if (device := _device(x, source)) not in self.found:
            self.found[device] = self.path()
        return x

    def index(self, x: Any, source: Framework, whose: str, place: Location | None) -> Any:
        return x if place else self.array(x, source)

    def other(self, node: Any) -> Any:
        arrays = None if type(node) in ATOMS else _module_arrays(node)
        super().other(node if arrays is None else arrays)
        return node
