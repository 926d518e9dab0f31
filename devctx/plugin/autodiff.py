"""What `devctx.bridge` needs from a framework that has gradients.

Complex gradients follow torch's convention; an adapter whose framework differs converts.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .._errors import DevctxError
from .buffer import dtype_name

#: From a gradient or None for each output, to a gradient or None for each primal.
Pullback = Callable[[Sequence[Any]], Sequence[Any]]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: Any) -> Spec:
        return cls(tuple(array.shape), dtype_name(array.dtype))

    @property
    def differentiable(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


class Slot:
    """Stands for an array in a structure of arguments or results."""

    def __init__(self, position: int) -> None:
        self.position = position


def mismatch(found: Spec, what: str, right: Spec, whose: str) -> str | None:
    for field, mine, theirs in zip(Spec._fields, found, right, strict=True):
        if mine != theirs:
            return f"{what} has the wrong {field}: {mine}, where {whose} has {theirs}"
    return None


class Bridge(Protocol):
    """A bridge, as an `Autodiff` sees it."""

    __name__: str
    #: Stands for the bridge in a compiled graph, which can hold a string but not a function.
    key: str
    out_like: Callable[..., Any] | None

    def start(self, caller: str, inputs: Any, results: Any = None) -> Call:
        """A call from the named framework, with the structures that `Call` describes."""


#: Every bridge that is alive, by its key.
bridges: weakref.WeakValueDictionary[str, Bridge] = weakref.WeakValueDictionary()


class Call(Protocol):
    """One call of a bridge. It works on flat lists of the caller's arrays, and holds none.

    ``wanted`` always lists the positions of the arrays that need a gradient.
    """

    @property
    def bridge(self) -> Bridge: ...

    #: ``(args, kwargs)``, and what the function returns, each with a `Slot` for every array.
    inputs: Any
    results: Any

    def on_host(self) -> Call:
        """The same call, for a caller that passes its arrays through NumPy, in any thread."""

    def predict(self, arrays: Sequence[Any]) -> list[Spec]:
        """What ``out_like`` says of the outputs."""

    def forward(
        self, arrays: Sequence[Any], wanted: Sequence[int] = (), expected: list[Spec] | None = None
    ) -> tuple[list[Any], Pullback | None]:
        """The outputs, and the callee's own pullback if it has one and one is wanted."""

    def backward(
        self,
        arrays: Sequence[Any],
        wanted: Sequence[int],
        grads: Sequence[Any],
        pullback: Pullback | None = None,
    ) -> list[Any]:
        """A gradient or None for each wanted array. Without ``pullback``, ``fn`` runs again."""


class Autodiff(ABC):
    """A framework's part in a bridge, as its caller and as its callee."""

    #: Whether the framework has a compiler that traces Python, and so `compiling` and `trace`.
    compiles = False

    @abstractmethod
    def vjp(
        self, function: Callable[..., list[Any]], primals: Sequence[Any]
    ) -> tuple[list[Any], Pullback]:
        """As the callee: ``function(*primals)``, and its pullback, which may be called often."""

    @abstractmethod
    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        """As the caller: the outputs of ``call``, joined to the graph of ``arrays``."""

    def compiling(self) -> bool:
        return False

    def trace(self, bridge: Bridge, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As the caller, while `compiling`. The compiler traces this very code."""
        raise NotImplementedError


def unsupported(mode: str) -> DevctxError:
    return DevctxError(
        f"devctx.bridge does not support {mode}: it gives first-order gradients, in reverse mode."
    )


def spread(found: Sequence[Any], wanted: Sequence[int], count: int) -> list[Any]:
    """One entry for each of ``count`` arrays, from one for each wanted position."""
    by_position = dict(zip(wanted, found, strict=True))
    return [by_position.get(position) for position in range(count)]


def tape(
    outputs: list[Any], leaves: list[Any], tracked: Callable[[Any], bool], grad: Callable[..., Any]
) -> Pullback:
    """The pullback of a framework that records a graph, and has torch's ``autograd.grad``."""

    def pullback(grads: Sequence[Any]) -> Sequence[Any]:
        used = [i for i, g in enumerate(grads) if g is not None and tracked(outputs[i])]
        if not used:
            return [None] * len(leaves)
        ys, gs = [outputs[i] for i in used], [grads[i] for i in used]
        return list(grad(ys, leaves, gs, retain_graph=True, allow_unused=True))

    return pullback
