"""Modes that see each of torch's operators, for running a function an extra time."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.private import confirm
from ..interface import Notice

_COUNTING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.add_.Tensor)


def _each(function: Any, value: Any) -> Any:
    """Apply a function to each tensor in an operator's argument or result."""
    if isinstance(value, (list, tuple)):
        return [_each(function, x) for x in value]
    if not isinstance(value, torch.Tensor):
        return value
    return function(value)


def _address(tensor: Any) -> int:
    """Return a number that a tensor shares with its views. A sparse one has no storage to ask."""
    strided = tensor.layout == torch.strided
    if strided:
        return int(tensor.untyped_storage().data_ptr())
    return id(tensor)


class _Examining(TorchDispatchMode):  # type: ignore[misc]
    """A mode that knows which memory the run has allocated itself."""

    def __init__(self) -> None:
        super().__init__()
        #: The addresses of the memory that was allocated in this run, and may be written to.
        self.own: set[int] = set()

    def examine(self, func: Any, args: Any, kwargs: Any) -> tuple[bool, list[Any]]:
        """Whether an operator draws random numbers, and the tensors that it writes to."""
        schema, written = func._schema, list[Any]()
        given = {x.name: x.default_value for x in schema.arguments} | kwargs
        given |= {x.name: value for x, value in zip(schema.arguments, args, strict=False)}
        names = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        # Its schema does not admit to the write: https://github.com/pytorch/pytorch/issues/73050
        if given.get("training") and "running_mean" in given:
            names.append("running_mean")
        _each(written.append, [given[name] for name in names])
        # Dropout and attention have the tag even when their arguments turn the drawing off.
        is_evaluating = given.get("train", given.get("training")) is False
        is_off = is_evaluating or not given.get("dropout_p", 1)
        return torch.Tag.nondeterministic_seeded in func.tags and not is_off, written

    def are_own(self, tensors: list[Any]) -> bool:
        return all(not x.numel() or _address(x) in self.own for x in tensors)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator, and note its results' memory unless they are views of its inputs."""
        result = func(*args, **kwargs)
        if not any(x.alias_info for x in func._schema.returns) or "lift_fresh" in str(func):
            _each(lambda x: self.own.add(_address(x)), result)
        return result


class Watching(_Examining):
    """It reports before a function draws a random number, or changes a tensor that outlives it."""

    def __init__(self, draws: Notice, changes: Notice) -> None:
        super().__init__()
        self.draws, self.changes = draws, changes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random, written = self.examine(func, args, kwargs or {})
        if is_random:
            self.draws()
        if not self.are_own(written):
            self.changes()
        return self.run(func, args, kwargs or {})


class WithoutData(_Examining):
    """What depends on the inputs, draws numbers or would change a tensor runs on meta tensors.

    The rest really runs, so that a table which the function builds and keeps is a true one.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Copies of real counters, by their address. Python may ask for the value of one.
        self.counters: dict[int, Any] = {}
        #: The storage of every tensor that lacks its true values.
        self.hollow: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operator for real if that changes nothing outside the run, and else on meta.

        A counter, such as batch normalisation's, is the exception. Python asks for its value, so it
        is counted on a copy.
        """
        kwargs, tensors = dict(kwargs or {}), list[Any]()
        _each(tensors.append, [*args, *kwargs.values()])
        draws, written = self.examine(func, args, kwargs)
        real = not (draws or any(x.is_meta for x in tensors))
        if real and func in _COUNTING and len(tensors) == 1 and not args[0].ndim:
            if not self.are_own(tensors):
                counter = self.counters.setdefault(args[0].data_ptr(), args[0].clone())
                return func(counter, *args[1:], **kwargs)
        if real and self.are_own(written):
            result = self.run(func, args, kwargs)
        else:
            self.hollow |= {x.untyped_storage() for x in written if self.are_own([x])}
            changes = {"device": torch.device("meta"), "generator": None, "pin_memory": None}
            kwargs = {key: changes.get(key, _each(_meta, x)) for key, x in kwargs.items()}
            if not tensors:
                kwargs["device"] = changes["device"]
            result = func(*_each(_meta, args), **kwargs)
        outputs: list[Any] = []
        _each(outputs.append, result)
        self.hollow |= {x.untyped_storage() for x in outputs if x.is_meta}
        return result


def _meta(x: Any) -> Any:
    """Return a tensor without data that has the same shape, strides and dtype."""
    if x.is_meta:
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def try_out() -> None:
    """Raise unless the modes see what is drawn, what is written and what has data."""
    x, generator = torch.zeros(1), torch.Generator()

    def reports(function: Any) -> set[str]:
        seen: set[str] = set()
        with Watching(lambda: seen.add("draw"), lambda: seen.add("change")):
            function()
        return seen

    confirm(reports(lambda: torch.rand(1, generator=generator)) == {"draw"}, "it misses a draw")
    confirm(reports(lambda: x.add_(1)) == {"change"}, "it misses a write")
    confirm(not reports(lambda: (x + 1).add_(1)), "it reports a pure function")
    with WithoutData():
        y = x + torch.empty(2, device="meta")
    confirm(y.is_meta and y.shape == (2,), "it cannot mix real and meta tensors")
