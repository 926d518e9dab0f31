"""What `devctx.bridge` needs from a framework that has gradients.

As the callee, a framework runs a function and keeps its graph. As the caller, it is handed an
`Op`, and makes that a node of its own graph. The op's derivatives and batches are ops too, so one
kind of node serves every order and mode.

Complex cotangents follow torch's convention; an adapter whose framework differs converts.
"""

from __future__ import annotations

import itertools
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._base.buffer import dtype_name
from .._base.errors import DevctxError
from .._base.locations import Location

if TYPE_CHECKING:
    from .bridge import Bridge
    from .ops import Op

Function = Callable[..., list[Any]]
#: Puts back what a function has changed.
Undo = Callable[[], object]


class Spec(NamedTuple):
    """The shape and the dtype of an array, which are all that a compiler knows of it."""

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: Any) -> Spec:
        return cls(tuple(array.shape), dtype_name(array.dtype))

    def times(self, size: int) -> Spec:
        """That of a batch of such arrays."""
        return Spec((size, *self.shape), self.dtype)


@lru_cache(256, typed=True)
def differentiable(dtype: Any) -> bool:
    """Whether arrays of any framework's dtype can have gradients."""
    name = dtype_name(dtype)
    return "float" in name or "complex" in name


class Slot:
    """Stands for an array in a structure of arguments or results."""

    __slots__ = ("position",)

    def __init__(self, position: int) -> None:
        self.position = position


class Pullback(Protocol):
    """The callee's graph of one run of a function."""

    def __call__(self, cotangents: Sequence[Any]) -> Sequence[Any]:
        """From a cotangent or None for each output, to the same for each primal."""

    def derive(self, cotangents: Sequence[Any], picked: Sequence[int]) -> Pullback:
        """The graph of a call of this one, with the cotangents of the picked primals as outputs.

        Its primals are those of this one, and then the ``cotangents`` that are not None.
        """


class Autodiff(ABC):
    """A framework's part in a bridge, as its caller and as its callee."""

    #: Whether the framework has a compiler that traces Python, and so `compiling` and `trace`.
    compiles = False
    #: Whether a function can close over trainable parameters. Its pullbacks are then `Tape`s.
    has_parameters = False

    @abstractmethod
    def vjp(self, function: Function, primals: Sequence[Any]) -> tuple[list[Any], Pullback]:
        """As the callee: ``function(*primals)``, in which None may occur, and its graph."""

    @abstractmethod
    def call(self, op: Op, arrays: Sequence[Any]) -> Sequence[Any]:
        """As the caller: the outputs of the op, joined to the graph of ``arrays``."""

    def call_directly(self, bridge: Bridge, bound: Any, args: Any) -> list[Any] | None:
        """As the caller: by a quicker way than `call`, the result in a list, or else None."""
        return None

    def zeros(self, spec: Spec) -> Any:
        """As the callee: an array on the current device, which forward mode needs."""
        raise unsupported("forward mode through this framework")

    def vmap(self, function: Function, arrays: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        """As the callee: ``function`` over a leading axis. Arrays beyond ``batched`` have none."""
        return function(*arrays)

    def outline(self, function: Function, specs: Sequence[Spec]) -> list[Spec]:
        """As the callee: what the outputs would be like, found without data or side effects."""
        raise NotImplementedError("its framework cannot work out shapes without data")

    def watching(self, note: Callable[[Undo], None]) -> AbstractContextManager[object]:
        """As the callee: a block that notes each change to an array or a generator outside it.

        Draws from the default generators are left to `Framework.random_state`.
        """
        return nullcontext()

    def set_random_state(self, where: Location, key: bytes) -> None:
        """As the callee: go back to the `RandomState` that had this key."""
        raise unrepeatable()

    def is_marked_as_written(self, array: Any) -> bool | None:
        """As the callee: whether a new array has been written to, or None if it cannot tell."""
        return None

    def is_distributed(self) -> bool:
        """As the callee: whether a wrapper could be averaging gradients over processes."""
        return False

    def staging(self) -> bool:
        """As the caller: whether calls are being recorded in a program, and not made."""
        return False

    def compiling(self) -> bool:
        return False

    def trace(self, bridge: Bridge, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As the caller, while `compiling`. The compiler traces this very code.

        It gives a list that holds the result, or None if the call has to be made eagerly.
        """
        raise NotImplementedError


class Tape(ABC):
    """The `Pullback` of a framework that records a graph as it runs."""

    def __init__(self, outputs: Sequence[Any], leaves: Sequence[Any]) -> None:
        self.outputs, self.leaves = outputs, leaves

    @staticmethod
    @abstractmethod
    def leaf(array: Any) -> Any:
        """The same values, as a new start of a graph."""

    @staticmethod
    @abstractmethod
    def tracked(array: Any) -> bool: ...

    @abstractmethod
    def grad(self, ys: list[Any], xs: Sequence[Any], given: list[Any], record: bool) -> list[Any]:
        """Cotangents or None, which keep the graph. With ``record`` they have one of their own."""

    def parameters(self) -> set[int]:
        """A number for each trainable array that the outputs depend on, besides the leaves."""
        return set()

    def backward(self, ys: list[Any], given: list[Any]) -> list[Any]:
        """As `grad` for all the leaves, but it also adds to the gradients of those parameters."""
        raise NotImplementedError

    def __call__(self, cotangents: Sequence[Any], trains: bool = False) -> Sequence[Any]:
        ys, given = self._used(cotangents)
        if ys and trains:
            return self.backward(ys, given)
        return self._pull(ys, self.leaves, given, False)

    def derive(self, cotangents: Sequence[Any], picked: Sequence[int]) -> Pullback:
        """Record a backward pass, with the cotangents as further leaves."""
        cotangents = [None if x is None else self.leaf(x) for x in cotangents]
        ys, given = self._used(cotangents)
        outputs = self._pull(ys, [self.leaves[i] for i in picked], given, True)
        return type(self)(outputs, [*self.leaves, *without_gaps(cotangents)])

    def _used(self, cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the outputs that are in the graph and have a cotangent, and those cotangents.

        Leaving the others out is what keeps an unused output from adding a NaN.
        """
        ys, given = [], []
        for y, cotangent in zip(self.outputs, cotangents, strict=True):
            if y is not None and cotangent is not None and self.tracked(y):
                ys.append(y)
                given.append(cotangent)
        return ys, given

    def _pull(self, ys: list[Any], xs: Sequence[Any], given: list[Any], record: bool) -> list[Any]:
        if ys and xs:
            return self.grad(ys, xs, given, record)
        return [None] * len(xs)


def unsupported(mode: str) -> DevctxError:
    """Return the error for a mode of differentiation that cannot be had."""
    return DevctxError(f"devctx.bridge does not support {mode}.")


def unrepeatable(what: str = "draws random numbers or has state") -> DevctxError:
    """Return the error for a function whose second run would differ from its first."""
    return DevctxError(
        f"a bridge's function {what}, and its gradient needs it to run a second time, which would "
        "differ from the first. Pass its random numbers and its state in as arguments, or keep it "
        "out of checkpoints, and finish one jitted call's backward pass before the next call."
    )


def spread(found: Iterable[Any], wanted: Iterable[int], count: int) -> list[Any]:
    """Return one entry for each of ``count`` arrays, from one for each wanted position."""
    entries = [None] * count
    for position, each in zip(wanted, found, strict=True):
        entries[position] = each
    return entries


def with_gaps(values: Iterable[Any], present: Iterable[object]) -> list[Any]:
    """Undo `itertools.compress`: put the values where ``present`` is true, and None elsewhere."""
    rest = iter(values)
    return [next(rest) if is_present else None for is_present in present]


def without_gaps(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if x is not None]


def presence(values: Iterable[Any]) -> list[bool]:
    return [x is not None for x in values]


def batch_axes(count: int, batched: Sequence[bool]) -> tuple[int | None, ...]:
    """Return ``in_axes`` for a ``vmap`` over so many arrays. Those beyond ``batched`` have none."""
    axes = with_gaps(itertools.repeat(0), batched)
    return *axes, *[None] * (count - len(batched))


def is_called_from(function: str, module: str) -> bool:
    """Whether a function of this name, in this module or package, is on the call stack."""
    frames = [each for each, _ in traceback.walk_stack(None) if each.f_code.co_name == function]
    return any(each.f_globals.get("__name__", "").startswith(module) for each in frames)
