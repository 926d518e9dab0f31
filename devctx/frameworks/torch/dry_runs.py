"""Running a bridge's torch function an extra time, in ways that leave nothing changed."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as modules

from ...plugin import private, warn
from ...plugin.autodiff import unrepeatable

_Mode: Any = private("torch.utils._python_dispatch:TorchDispatchMode")

_COUNTING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.add_.Tensor)


def _each(function: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_each(function, x) for x in value]
    return function(value) if isinstance(value, torch.Tensor) else value


class _OnMeta(_Mode or object):  # type: ignore[misc]
    """Every operator gets meta tensors, so it neither writes to real ones nor draws a number."""

    def __init__(self) -> None:
        super().__init__()
        #: Copies of real counters, by their address. Python may ask for the value of one.
        self.counters: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _COUNTING and not (
            args[0].is_meta or args[0].ndim or any(map(torch.is_tensor, args[1:]))
        ):
            if (address := args[0].data_ptr()) not in self.counters:
                self.counters[address] = args[0].clone()
            return func(self.counters[address], *args[1:], **(kwargs or {}))
        kwargs = {key: _each(_meta, x) for key, x in (kwargs or {}).items() if key != "pin_memory"}
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        if "generator" in kwargs:
            kwargs["generator"] = None
        return func(*_each(_meta, args), **kwargs)


def _meta(x: Any) -> Any:
    return (
        x if x.is_meta else torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    )


@contextmanager
def without_data() -> Iterator[None]:
    """Each module that is called also gets back the attributes that it had."""
    if _Mode is None:
        raise NotImplementedError("torch's private API is missing or turned off")
    thread, saved = threading.get_ident(), []

    def before(module: Any, *_: object) -> None:
        if threading.get_ident() == thread:
            saved.append([(each, dict(each)) for each in (vars(module), module._buffers)])

    def after(*_: object) -> None:
        for current, earlier in saved.pop() if threading.get_ident() == thread and saved else ():
            current.clear()
            current.update(earlier)

    with (
        modules.register_module_forward_pre_hook(before),
        modules.register_module_forward_hook(after, always_call=True),
        _OnMeta(),
    ):
        yield


class _Repeating(_Mode or object):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        #: The addresses of the memory that was allocated in this run, and may be written to.
        self.own: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = func._schema
        given = {x.name: x.default_value for x in schema.arguments} | (kwargs or {})
        given |= {x.name: value for x, value in zip(schema.arguments, args, strict=False)}
        is_on = given.get("dropout_p", 1) and given.get("train", given.get("training")) is not False
        if torch.Tag.nondeterministic_seeded in func.tags and is_on:
            raise unrepeatable(f"draws random numbers ({func})")
        written = [
            given[x.name] for x in schema.arguments if x.alias_info and x.alias_info.is_write
        ]
        if given.get("training") and "running_mean" in given:  # Its schema does not admit to it.
            written.append(given["running_mean"])
        _each(self.check, written)
        result = func(*args, **(kwargs or {}))
        if not any(x.alias_info for x in schema.returns) or "lift_fresh" in schema.name:
            _each(lambda x: self.own.add(_address(x)), result)
        return result

    def check(self, tensor: Any) -> None:
        if tensor.numel() and _address(tensor) not in self.own:
            raise unrepeatable("changes a tensor that outlives it")


def _address(tensor: Any) -> int:
    return (
        int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else id(tensor)
    )


@contextmanager
def repeating() -> Iterator[None]:
    if _Mode is None:
        warn("a bridge's function runs again for its gradient, which is right only if it is pure.")
        yield
    else:
        with _Repeating():
            yield
