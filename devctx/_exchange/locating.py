"""`device_of`."""

from __future__ import annotations

from typing import Any

from .._base import availability
from .._base.capabilities import Indices
from .._base.errors import ExchangeError, shorten
from .._base.framework import Framework
from .._base.locations import ANY, CPU, Location
from .._base.registry import registry
from .._blocks.device import Device, device_at
from .containers.batches import ArrayWalk
from .containers.kinds import branch_of
from .containers.leftovers import Leftovers
from .foreign import read
from .leaves import ATOMS, is_array, offers_host_data, sparse_owner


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
    if is_array(array) and (found := read(array)):
        return _device(found[1].locate(found[0]), found[1])
    if source := sparse_owner(array):
        return _device(_locate_sparse(array, source), source)
    root = _arrays_in(array) or array
    branch = branch_of(root)
    if branch is None and any(each._moves_itself(root) for each in registry.frameworks()):
        root = list(Leftovers().arrays([root]))
        branch = branch_of(root)
    if branch:
        survey = _Survey()
        survey.run(root, branch)
        if len(survey.found) == 1:
            return next(iter(survey.found))
        if survey.found:
            listed = ", ".join(f"{each} at {path}" for each, path in survey.found.items())
            raise ExchangeError(f"this {type(array).__name__} is on several devices: {listed}.")
    elif type(array) not in ATOMS and offers_host_data(array):
        return device_at(CPU)
    raise TypeError(f"device_of() takes an array or what holds some, not {shorten(array)}")


def _device(where: Location, source: Framework) -> Device:
    """Return the `Device` of an array's location, or raise if it has no single one."""
    if where.index == ANY:
        raise ExchangeError(f"this {source.name} array is spread over several devices.")
    availability.runtime_of(where.kind, counted=False)
    return device_at(where)


def _locate_sparse(matrix: Any, source: Framework) -> Location:
    formats = source.sparse()
    assert formats is not None
    return formats.locate(matrix)


def _arrays_in(node: Any) -> dict[str, Any] | None:
    """Return the arrays of an object that only its framework can look into, such as a module."""
    for framework in registry.frameworks():
        if (arrays := framework.module_arrays(node)) is not None:
            return arrays
    return None


class _Survey(ArrayWalk):
    """Notes the path of the first array on each device, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Device, str] = {}

    def leaf(self, node: Any) -> Any:
        """Look into a module too. `to` leaves one alone, but it does have a device."""
        is_known = type(node) in ATOMS or registry.owner(type(node))
        if not is_known and (arrays := _arrays_in(node)) is not None:
            self.visit(arrays)
            return node
        return super().leaf(node)

    def array(self, x: Any, source: Framework) -> Any:
        self._note(_device(source.locate(x), source))
        return x

    def sparse(self, x: Any, source: Framework) -> Any:
        self._note(_device(_locate_sparse(x, source), source))
        return x

    def index(self, child: Any, indices: Indices, position: int) -> Any:
        """Pass over an index that must stay on the host, as a packed sequence's batch sizes do."""
        if indices.places[position]:
            return child
        return self.visit(child)

    def _note(self, device: Device) -> None:
        if device not in self.found:
            self.found[device] = self.path()
