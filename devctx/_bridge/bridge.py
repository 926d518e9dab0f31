"""`bridge`: a function of one framework, called and differentiated from another.

A call goes one of two ways. A compiler that traces Python, as torch's does, is handed the
arguments, and puts an operator in its graph that calls `Bridge.start` later. In every other case,
the caller's `Autodiff` gets a `Call` and joins it to its own graph.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from .._base.errors import shorten
from .._base.framework import Framework
from .._base.library import Library
from .._base.registry import registry
from .._exchange.foreign import source_of
from .._exchange.leaves import ATOMS
from . import arguments, reruns
from .autodiffs import autodiff_of
from .call import Callee
from .crossing import carrier
from .interface import Autodiff, Slot, bridges
from .ops import Call
from .template import Flattening

Function = Callable[..., Any]

_keys = itertools.count()
_compilers: list[Autodiff] = []
_eager = registry.eager("make a bridge outside compiled code, and give it out_like")


@_eager
def bridge(
    fn: Function,
    framework: str | ModuleType,
    *,
    backward: Function | None = None,
    out_like: Function | None = None,
    readonly: bool = False,
    vectorize: bool = False,
) -> Bridge:
    """Make ``fn``, written in ``framework``, callable and differentiable from the others.

    Making a bridge imports no framework and creates no context.

    Args:
        fn: A function of arrays, which may be in any containers that `to` takes.
        framework: The name or module of the framework that ``fn`` is written in.
        backward: ``backward(grad_out, *inputs)`` returns a gradient or None for each input.
            Without it, the framework's own autodiff is used.
        out_like: ``out_like(*inputs)`` returns arrays of the caller's with the outputs' shapes
            and dtypes, for a compiler. For JAX and torch, devctx tries to work that out.
        readonly: A promise that neither function writes to its inputs, so that they need no
            protective copy.
        vectorize: Whether ``vmap`` makes one call for the whole batch. That goes through the
            callee's own ``vmap`` for torch and JAX. The others get a leading batch axis.

    Example:
        >>> import jax, torch
        >>> x = torch.zeros(2, requires_grad=True)
        >>> devctx.bridge(jax.numpy.sin, "jax")(x).sum().backward()
        >>> x.grad
        tensor([1., 1.])
    """
    for name, function in {"fn": fn, "backward": backward, "out_like": out_like}.items():
        if not callable(function) and (function is not None or name == "fn"):
            raise TypeError(f"{name} must be callable, not {shorten(function)}")
    return Bridge(fn, registry.name_of(framework), backward, out_like, readonly, bool(vectorize))


def _fingerprint(fn: Function) -> int:
    """Tell functions of one name apart: an exported program takes a key to other processes."""
    code = getattr(fn, "__code__", None)
    if not isinstance(code, CodeType):
        return 0
    constants = [each for each in code.co_consts if type(each) in ATOMS]
    return zlib.crc32(repr((code.co_code, code.co_names, constants)).encode())


def _note_compiler(library: Library) -> None:
    """A compiler cannot trace an import, so its support is loaded before the first call."""
    autodiff = None
    if isinstance(library, Framework):
        autodiff = autodiff_of(library)
    if autodiff and autodiff.compiles and autodiff not in _compilers:
        _compilers.append(autodiff)


class Bridge:
    """What `bridge` returns. It has that function's arguments as attributes, and can be pickled.

    A call can create a context where the callee runs, which is on its arguments' device if the
    callee's framework can be there.

    Example:
        >>> import numpy, torch
        >>> devctx.bridge(numpy.negative, "numpy")(torch.ones(1))
        tensor([-1.])
    """

    __module__ = "devctx"  # Pickles name it, so it must not follow this file around.

    def __init__(
        self,
        fn: Function,
        framework: str,
        backward: Function | None,
        out_like: Function | None,
        readonly: bool,
        vectorize: bool = False,
    ) -> None:
        self.fn, self.framework, self.backward = fn, framework, backward
        self.out_like, self.readonly, self.vectorize = out_like, readonly, vectorize
        self.log = reruns.Log()
        self.__name__, self.__doc__ = getattr(fn, "__name__", type(fn).__name__), fn.__doc__
        self.key = f"{self.__name__}#{_fingerprint(fn)}#{next(_keys)}"
        bridges[self.key] = self
        registry.subscribers.add(_note_compiler)
        for each in registry.watch():
            _note_compiler(each)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function with the caller's arrays, and return its result as the caller's."""
        for compiler in _compilers:
            if compiler.compiling() and (traced := compiler.trace(self, args, kwargs)):
                return traced[0]
        return _call_eagerly(self, args, kwargs)

    def start(self, caller: str, inputs: Any, results: Any = None) -> Call:
        """For a framework's adapter: begin a call from that framework."""

        def renew(leaf: Any, _: object) -> Any:
            """A container goes into a template only if some leaf in it has been replaced."""
            if type(leaf) is not Slot:
                return leaf
            return Slot(leaf.position)

        template = Flattening(renew).template
        args = [template(x) for x in inputs[0]]
        kwargs = {key: template(x) for key, x in inputs[1].items()}
        callee = Callee(self, registry.framework(self.framework), args, kwargs)
        callee.results.template = template(results)
        call = Call(callee, registry.framework(caller))
        call.is_compiled = True
        return call

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        options = self.backward, self.out_like, self.readonly, self.vectorize
        return Bridge, (self.fn, self.framework, *options)

    def __repr__(self) -> str:
        return f"<devctx bridge to {self.__name__} in {self.framework}>"


def _staging() -> Framework | None:
    """The framework that is recording this thread's operations in a program, if any."""
    for framework in registry.frameworks():
        if (autodiff := autodiff_of(framework)) and autodiff.staging():
            return framework
    return None


@_eager
def _call_eagerly(bridge: Bridge, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Work out who is calling, and have that framework's autodiff make the call."""
    callee = registry.framework(bridge.framework)
    caller, arrays, constants, positional, keywords = arguments.take_apart(callee, args, kwargs)
    if caller is None:
        raise TypeError(f"{bridge.__name__} needs an array argument, to tell who is calling it")
    autodiff = autodiff_of(caller)
    if caller is callee and (bridge.backward is None or autodiff is None):
        return bridge.fn(*args, **kwargs)
    if autodiff is None and (stager := _staging()):  # Its result would be a constant there.
        caller, autodiff = stager, autodiff_of(stager)
        carry = carrier(caller, caller, caller.narrowed(), None, copy=True, readonly=False)
        arrays = list(map(carry, arrays))
    call = Call(Callee(bridge, callee, positional, keywords), caller, constants)
    call.phase = reruns.phase()
    for x in constants:
        if (source := source_of(x)) and source.requires_grad(x):
            raise call.callee.error(
                f"both {caller.name} and {source.name} arguments need gradients"
            )
    if autodiff is None:
        outputs, _ = call.forward(arrays)
        return call.pack(outputs)
    return call.pack(autodiff.call(call, arrays))
