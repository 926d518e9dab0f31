"""`bridge`: a function of one framework, called and differentiated from another.

A call goes one of two ways. A compiler that traces Python, as torch's does, is handed the
arguments, and puts an operator in its graph that makes the call later. In every other case, the
caller's `Autodiff` gets an `Op` and joins it to its own graph.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any, overload

from .._base.errors import shorten
from .._base.framework import Framework
from .._base.library import Library
from .._base.registry import registry
from .._blocks.decorator import has_its_name
from .._exchange.foreign import source_of
from .._exchange.options import Options
from . import arguments, keys
from .autodiffs import autodiff_of
from .call import Call, callee_of
from .crossing import carrier, widths_between
from .interface import Autodiff
from .ops import Op

if TYPE_CHECKING:
    from .reruns import Checkpointed

Function = Callable[..., Any]
Name = str | ModuleType

_compilers: list[Autodiff] = []
_eager = registry.eager("make a bridge outside compiled code, and give it out_like")


@overload
def bridge(
    fn: Function,
    framework: Name,
    *,
    backward: Function | None = ...,
    adjoint: Function | None = ...,
    out_like: Function | None = ...,
    readonly: bool = ...,
    vectorize: bool = ...,
) -> Bridge: ...


@overload
def bridge(
    fn: Name,
    *,
    backward: Function | None = ...,
    adjoint: Function | None = ...,
    out_like: Function | None = ...,
    readonly: bool = ...,
    vectorize: bool = ...,
) -> Callable[[Function], Bridge]: ...


@_eager
def bridge(
    fn: Any,
    framework: Name | None = None,
    *,
    backward: Function | None = None,
    adjoint: Function | None = None,
    out_like: Function | None = None,
    readonly: bool = False,
    vectorize: bool = False,
) -> Any:
    """Make ``fn``, written in ``framework``, callable and differentiable from the others.

    Given only a framework, it returns a decorator. Making a bridge imports no framework and creates
    no context.

    The caller is told from the arguments' types. An argument from another framework is a constant,
    which is copied if there will be a backward pass, and an object that holds only the callee's own
    arrays is passed as it is. Integer arrays get no gradient, and an output that is not used adds
    nothing to one, not even a NaN. Without x64, JAX gets 64-bit integers as 32-bit ones if every
    value fits, its own reach torch and Paddle as int64, and it refuses float64.

    Outputs and gradients are the caller's alone, so ``fn`` may return a buffer that it fills again.
    NumPy gets read-only views of the inputs, JAX gets copies if there will be a backward pass, and
    the others get copies, which are compared afterwards. On a GPU the host waits for that in a
    bridge's first call, and in each eager one to CuPy. While a graph is being captured, a write can
    go unseen, and changes only the copy. Containers are rebuilt, so putting an array into one
    raises too.

    Inside ``jax.jit``, a call is part of the program even if no argument is traced, and an error is
    JAX's own, with devctx's message in it. In a compiled result, a plain value has to be the same
    in each run. An object that each run makes anew, such as a key-value cache, is replaced by one
    that raises when it is used.

    Args:
        fn: A function of arrays, which may be in any containers that `to` takes. Containers that
            occur more than once in the arguments may hold 10,000 items in all.
        framework: The name or module of the framework that ``fn`` is written in. ``"xp"`` is NumPy
            for arguments on the host, and CuPy for those on a GPU.
        backward: ``backward(grad_out, *inputs)`` returns a gradient or None for each positional
            input, Python values included. ``grad_out`` has the structure of the result, with zeros
            for an output that was not used and None for an integer one or a Python float. Complex
            gradients follow torch's convention, and a floating-point one is cast to its input's
            dtype. For a method, it may be written as ``backward(self, grad_out, *inputs)``.
        adjoint: The conjugate transpose of ``fn``, which has to be linear in its one array and to
            return one. It is called as ``fn`` is, with a cotangent in the array's place. Nothing is
            saved for the backward pass, and every order and mode works.
        out_like: ``out_like(*inputs)`` returns arrays of the caller's with the outputs' shapes
            and dtypes, for a compiler. For JAX and torch, devctx tries to work that out by a call
            without data. It raises if the function keeps a tensor from that call.
        readonly: A promise that no function writes to its inputs, so that they need no protective
            copy or comparison. Under ``jax.jit`` they are copied anyway, since XLA only lends them.
        vectorize: Whether ``vmap`` makes one call for the whole batch, and not one for each
            example whose arguments differ. That goes through the callee's own ``vmap`` for torch
            and JAX. The others get the batched arguments with a leading axis. Of nested ``vmap``
            calls only the innermost is vectorised, and gradients for each example of an argument
            that they share still take a call each.

    Example:
        >>> import jax, torch
        >>> x = torch.zeros(2, requires_grad=True)
        >>> devctx.bridge(jax.numpy.sin, "jax")(x).sum().backward()
        >>> x.grad
        tensor([1., 1.])
    """
    for name, function in {"backward": backward, "adjoint": adjoint, "out_like": out_like}.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be callable, not {shorten(function)}")
    if backward is not None and adjoint is not None:
        raise TypeError("give backward= or adjoint=, and not both: an adjoint is the backward pass")

    def make(fn: Function, name: str) -> Bridge:
        return Bridge(fn, name, backward, out_like, readonly, bool(vectorize), adjoint)

    if framework is None and isinstance(fn, (str, ModuleType)):
        return functools.partial(make, name=_name_of(fn))
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {shorten(fn)}")
    return make(fn, _name_of(framework))


def _name_of(framework: object) -> str:
    if isinstance(framework, str) and framework.strip().lower() == "xp":
        return "xp"
    return registry.name_of(framework)


def _note_compiler(library: Library) -> None:
    """A compiler cannot trace an import, so its support is loaded before the first call."""
    if isinstance(library, Framework) and (autodiff := autodiff_of(library)):
        if autodiff.compiles and autodiff not in _compilers:
            _compilers.append(autodiff)


class Bridge:
    """What `bridge` returns. It has that function's arguments as attributes, and can be pickled.

    In a class, it binds as its function would. A call can create a context where the callee runs,
    which is on its arguments' device if the callee's framework can be there.

    Example:
        >>> import numpy, torch
        >>> devctx.bridge(numpy.negative, "numpy")(torch.ones(1))
        tensor([-1.])
    """

    __module__ = "devctx"  # Pickles name it, so it must not follow this file around.
    has_run_on_gpu = False

    def __init__(
        self,
        fn: Function,
        framework: str,
        backward: Function | None,
        out_like: Function | None,
        readonly: bool,
        vectorize: bool = False,
        adjoint: Function | None = None,
    ) -> None:
        self.fn, self.framework, self.backward, self.adjoint = fn, framework, backward, adjoint
        self.out_like, self.readonly, self.vectorize = out_like, readonly, vectorize
        self.is_linear, self.is_by_hand = adjoint is not None, (backward, adjoint) != (None, None)
        self.__name__ = self.__qualname__ = type(fn).__name__
        functools.update_wrapper(self, fn, updated=())
        self.checkpointed: list[Checkpointed] = []
        self.key = keys.register(self)
        registry.subscribers.add(_note_compiler)
        for each in registry.watch():
            _note_compiler(each)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function with the caller's arrays, and return its result as the caller's."""
        return _call(self, (), args, kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        if instance is None or isinstance(self.fn, MethodType) or not hasattr(self.fn, "__get__"):
            return self
        return functools.partial(self._as_method, instance)

    def _as_method(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        """The instance reaches the function as it is, whatever arrays it holds."""
        return _call(self, (instance,), args, kwargs)

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        """As a decorator, it has taken the name under which its function would be looked for."""
        if has_its_name(self):
            return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)
        options = self.backward, self.out_like, self.readonly, self.vectorize, self.adjoint
        return Bridge, (self.fn, self.framework, *options)

    def __repr__(self) -> str:
        return f"<devctx bridge to {self.__name__} in {self.framework}>"


def _call(bridge: Bridge, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: Any) -> Any:
    for compiler in _compilers:
        if compiler.compiling() and (traced := compiler.trace(bridge, bound + args, kwargs)):
            return traced[0]
    return _call_eagerly(bridge, bound, args, kwargs)


@_eager
def _call_eagerly(bridge: Bridge, bound: tuple[Any, ...], args: Any, kwargs: Any) -> Any:
    """Work out who is calling, and have that framework's autodiff make the call."""
    if bridge.is_by_hand and args and not kwargs:
        autodiff = (owner := registry.owners.get(type(args[0]))) and autodiff_of(owner)
        if autodiff and (found := autodiff.call_directly(bridge, bound, args)):
            return found[0]
    callee = callee_of(bridge.framework)
    caller, arrays, constants, positional, keywords = arguments.take_apart(callee, args, kwargs)
    if caller is None:
        raise TypeError(f"{bridge.__name__} needs an array argument, to tell who is calling it")
    autodiff = autodiff_of(caller)
    if caller.name == bridge.framework and not (autodiff and bridge.is_by_hand):
        return bridge.fn(*bound, *args, **kwargs)
    if autodiff is None and (stager := _staging()):  # Its result would be a constant there.
        caller, autodiff = stager, autodiff_of(stager)
        widths, _ = widths_between(caller, caller)
        arrays = [*map(carrier(Options(caller, copy=True), widths, caller), arrays)]
    call = Call(bridge, caller, [*bound, *positional], keywords, constants)
    if bridge.is_linear and len(arrays) > 1:
        raise call.error(f"with adjoint=, it takes one {caller.name} array, not {len(arrays)}")
    for x in constants:
        if (source := source_of(x)) and source.requires_grad(x):
            raise call.error(f"both {caller.name} and {source.name} arguments need gradients")
    if autodiff is None:
        return call.results.pack(Op(call).forward(arrays)[0])
    return call.results.pack(autodiff.call(Op(call), arrays))


def _staging() -> Framework | None:
    """The framework that is recording this thread's operations in a program, if any."""
    for framework in registry.frameworks():
        if (autodiff := autodiff_of(framework)) and autodiff.staging():
            return framework
    return None
