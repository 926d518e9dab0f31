"""Modes that see each of torch's operators, for running a function an extra time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.private import confirm
from ..interface import Undo


def _tensors(value: Any) -> Iterator[Any]:
    """Yield each tensor in an operator's arguments or result."""
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from _tensors(each)
    elif isinstance(value, torch.Tensor):
        yield value


def _address(tensor: Any) -> int:
    """Return a number that a tensor shares with its views. A sparse one has no storage to ask."""
    if tensor.layout == torch.strided:
        return int(tensor.untyped_storage().data_ptr())
    return id(tensor)


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = func._schema.arguments
    given = {x.name: x.default_value for x in parameters}
    return given | dict(zip(given, args, strict=False)) | (kwargs or {})


def _written(func: Any, given: dict[str, Any]) -> list[Any]:
    return [*_tensors([given[x.name] for x in func._schema.arguments if x.is_write])]


def _put_back(tensor: Any, values: Any) -> None:
    tensor.detach().copy_(values)


class Watching(TorchDispatchMode):  # type: ignore[misc]
    """Notes how to undo each write to a tensor that the run has not made itself."""

    def __init__(self, note: Callable[[Undo], None]) -> None:
        super().__init__()
        self.note = note
        #: The addresses of the memory that was allocated in this run.
        self.own: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _by_name(func, args, kwargs)
        written = _written(func, given)
        # The schema does not admit to these writes: https://github.com/pytorch/pytorch/issues/73050
        # Undoing them must not count as one either, or the backward pass would refuse them.
        if given.get("training"):
            written += [
                x.data for x in _tensors([*map(given.get, ("running_mean", "running_var"))])
            ]
        for tensor in written:
            if tensor.numel() and _address(tensor) not in self.own:
                self.note(partial(_put_back, tensor, tensor.clone()))
        if generator := given.get("generator"):
            self.note(partial(generator.set_state, generator.get_state()))
        result = func(*args, **kwargs or {})
        if not any(x.alias_info for x in func._schema.returns) or "lift_fresh" in str(func):
            self.own.update(map(_address, _tensors(result)))
        return result


class WithoutData(Watching):
    """What depends on the inputs or draws numbers runs on meta tensors.

    The rest really runs, so that a table which the function builds and keeps is a true one.
    """

    def __init__(self, note: Callable[[Undo], None]) -> None:
        super().__init__(note)
        #: The storage of every tensor that lacks its true values.
        self.hollow: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _by_name(func, args, kwargs)
        tensors = [*_tensors([*given.values()])]
        if torch.Tag.nondeterministic_seeded in func.tags or any(x.is_meta for x in tensors):
            own = [x for x in _written(func, given) if _address(x) in self.own]
            self.hollow |= {x.untyped_storage() for x in own}
            changes = {"device": torch.device("meta"), "generator": None, "pin_memory": None}
            kwargs = {key: changes.get(key, _meta(x)) for key, x in (kwargs or {}).items()}
            if not tensors:
                kwargs["device"] = changes["device"]
            result = func(*_meta(args), **kwargs)
        else:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        self.hollow |= {x.untyped_storage() for x in _tensors(result) if x.is_meta}
        return result


def _meta(x: Any) -> Any:
    """Replace each tensor in an operator's argument by one like it that has no data."""
    if isinstance(x, (list, tuple)):
        return [*map(_meta, x)]
    if not isinstance(x, torch.Tensor) or x.is_meta:
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def try_out() -> None:
    """Raise unless the modes see what is written, and what has data."""
    x, undos = torch.zeros(1), list[Undo]()
    with WithoutData(undos.append):
        y = (x.add_(1) + 1).add_(1) + torch.empty(2, device="meta")
    confirm(len(undos) == 1, "it does not see which tensors are written to")
    confirm(y.is_meta and y.shape == (2,), "it cannot mix real and meta tensors")
