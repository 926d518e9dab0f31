"""`bridge`: a function of one framework, called and differentiated from another."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _registry, _tree
from ._autodiff import Autodiff, Slot
from ._call import Call, bridges
from ._errors import shorten
from ._interfaces import Framework

Function = Callable[..., Any]

_keys = itertools.count()
_compilers: list[Autodiff] = []
_eager = _registry.eager("make a bridge outside compiled code, and give it out_like")


@_eager
def bridge(
    fn: Function,
    framework: str | ModuleType,
    *,
    backward: Function | None = None,
    out_like: Function | None = None,
    readonly: bool = False,
) -> Bridge:
    """Make ``fn``, written in ``framework``, callable and differentiable from the others.

    ``backward(grad_out, *inputs)`` returns a gradient or None for each input; without it, the
    framework's own autodiff is used. ``out_like(*inputs)`` returns arrays of the caller's with
    the outputs' shapes and dtypes, for ``torch.compile`` and ``jax.jit``. ``readonly=True``
    promises that neither function writes to its inputs, so that they need no protective copy.

    Making a bridge imports and initialises nothing.
    """
    for name, function in {"fn": fn, "backward": backward, "out_like": out_like}.items():
        if not callable(function) and (function is not None or name == "fn"):
            raise TypeError(f"{name} must be callable, not {shorten(function)}")
    return Bridge(fn, _registry.framework_name(framework), backward, out_like, readonly)


def _note_compiler(framework: Framework | None) -> None:
    """A compiler cannot trace an import, so its support is loaded before the first call."""
    autodiff = framework and framework.autodiff()
    if autodiff and autodiff.compiles and autodiff not in _compilers:
        _compilers.append(autodiff)


class Bridge:
    """What `bridge` returns."""

    def __init__(
        self,
        fn: Function,
        framework: str,
        backward: Function | None,
        out_like: Function | None,
        readonly: bool,
    ) -> None:
        self.fn, self.framework, self.backward = fn, framework, backward
        self.out_like, self.readonly = out_like, readonly
        self.__name__, self.__doc__ = getattr(fn, "__name__", type(fn).__name__), fn.__doc__
        self.key = f"{self.__name__}#{next(_keys)}"
        bridges[self.key] = self
        if _note_compiler not in _registry.listeners:
            _registry.listeners.append(_note_compiler)
        for each in _registry.watch():
            _note_compiler(each)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for compiler in _compilers:
            if compiler.compiling() and self.out_like is not None:
                return compiler.trace(self, args, kwargs)
        return _call_eagerly(self, args, kwargs)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Bridge, (self.fn, self.framework, self.backward, self.out_like, self.readonly)

    def __repr__(self) -> str:
        return f"<devctx bridge to {self.__name__} in {self.framework}>"


@_eager
def _call_eagerly(bridge: Bridge, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    callee = _registry.framework(bridge.framework)
    owners = [
        owner for leaf in _tree.leaves((args, kwargs)) if (owner := _registry.owner(type(leaf)))
    ]
    if not owners:
        raise TypeError(f"{bridge.__name__} needs an array argument, to tell who is calling it")
    caller = max(owners, key=lambda each: (each.autodiff() is not None, each is not callee))
    if caller is callee and (bridge.backward is None or caller.autodiff() is None):
        return bridge.fn(*args, **kwargs)
    arrays: list[Any] = []

    def take(leaf: Any) -> Any:
        if _registry.owner(type(leaf)) is not caller:
            return leaf
        arrays.append(leaf)
        return Slot(len(arrays) - 1)

    call = Call(bridge, caller, _tree.map_leaves(take, (args, kwargs)))
    if autodiff := caller.autodiff():
        return call.pack(autodiff.call(call, arrays))
    return call.pack(call.forward(arrays)[0])
