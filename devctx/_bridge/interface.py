"""What `devctx.bridge` needs from a framework that has gradients.

A call's forward pass leaves a *record*, which is the callee's own graph. Every backward pass is
worked out from that record, so the function runs once. A backward pass is itself a function of
arrays, and its backward pass in turn gives the next order.

Complex gradients follow torch's convention; an adapter whose framework differs converts.
"""

from __future__ import annotations

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

from .._base.buffer import dtype_name
from .._base.errors import DevctxError
from .._base.locations import Location, Stream

Function = Callable[..., list[Any]]
Notice = Callable[[], object]


class Spec(NamedTuple):
    """The shape and the dtype of an array, which are all that a compiler knows of it."""

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: Any) -> Spec:
        return cls(tuple(array.shape), dtype_name(array.dtype))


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

    def __call__(self, grads: Sequence[Any]) -> Sequence[Any]:
        """From a gradient or None for each output, to the same for each primal."""

    def derive(self, grads: Sequence[Any], picked: Sequence[int]) -> Pullback:
        """The graph of a call of this one, with the gradients of the picked primals as outputs.

        Its primals are those of this one, and then the ``grads`` that are not None.
        """


class Record:
    """What a forward pass leaves: a pullback, and the positions of its primals among the arrays."""

    def __init__(self, pullback: Pullback, primals: Sequence[int]) -> None:
        self.pullback, self.primals = pullback, primals

    @cached_property
    def has_parameters(self) -> bool:
        return isinstance(self.pullback, Tape) and self.pullback.has_parameters()


class Pass(NamedTuple):
    """A backward pass through the forward one, or through the backward pass before it."""

    #: The positions of the arrays whose gradients it gives.
    wanted: Sequence[int]
    #: For each output of what it goes through, whether there is a gradient.
    given: Sequence[bool]


class Bridge(Protocol):
    """A bridge, as an `Autodiff` sees it."""

    __name__: str
    #: Stands for the bridge in a compiled graph, which can hold a string but not a function.
    key: str
    framework: str
    backward: Callable[..., Any] | None
    out_like: Callable[..., Any] | None

    def start(self, caller: str, inputs: Any, results: Any = None) -> Call:
        """A call from the named framework, with a `Slot` for each array.

        ``inputs`` is ``(args, kwargs)``, and ``results`` is what the function returns, if known.
        """


#: Every bridge that is alive, by its key.
bridges: weakref.WeakValueDictionary[str, Bridge] = weakref.WeakValueDictionary()


class Call(Protocol):
    """One call of a bridge. It works on flat lists of the caller's arrays."""

    #: The callee's `Framework`.
    framework: Any
    #: Whether its gradients come from the callee's autodiff, and not from ``backward=``.
    needs_record: bool
    #: Whether the function can close over parameters that its framework trains.
    may_have_parameters: bool
    #: Whether a whole batch is to go in one call.
    vectorizes: bool

    def mapped(self, batched: Sequence[bool]) -> Call:
        """The same call, for arrays of which these have a leading batch axis, as all outputs do."""

    def accumulate(self, arrays: Sequence[Any], passes: Sequence[Pass], record: Record) -> None:
        """As `backward`, but it adds to the gradients of the function's own parameters."""

    def through_host(self, where: Location) -> Call:
        """The same call, for arrays that were on that device and are relayed as NumPy's.

        A relay's arrays need to last only until the pass returns, and it has to copy the results.
        """

    def in_place(self, where: Location) -> Call:
        """The same call, for arrays that stay on that device and are relayed as the callee's."""

    def on_stream(self, stream: Stream) -> AbstractContextManager[object]:
        """A block in which that stream is current, in the callee too if it can share streams."""

    def checksum(self, arrays: Sequence[Any]) -> int:
        """Return a checksum of the arrays, which is never 0. On a GPU, the host waits for them."""

    def pack(self, outputs: Sequence[Any]) -> Any:
        """The function's result, once its structure is known."""

    def predict(self, arrays: Sequence[Any]) -> list[Spec]:
        """The outputs, from ``out_like`` or the callee. Only shapes and dtypes are looked at."""

    def forward(
        self,
        arrays: Sequence[Any],
        wanted: Sequence[int] = (),
        expected: list[Spec] | None = None,
        *,
        repeated: bool = False,
        checkpointed: bool = False,
        records: bool = False,
    ) -> tuple[list[Any], Record | None]:
        """The outputs, and a record for the wanted positions unless ``backward=`` needs none.

        With ``records``, there is one even if no position is wanted.
        A pass that is ``repeated`` raises if it would draw random numbers or change any state.
        One that is ``checkpointed`` leaves a small record, and runs again in the backward pass.
        """

    def backward(
        self, arrays: Sequence[Any], passes: Sequence[Pass], record: Record | None
    ) -> list[Any]:
        """A gradient or None for each array that the last pass wants.

        ``arrays`` are the forward pass's, and then the gradients that each pass is given. Without
        a record that has all that is wanted, the function runs again.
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
    def call(self, call: Call, arrays: Sequence[Any]) -> Sequence[Any]:
        """As the caller: the outputs of ``call``, joined to the graph of ``arrays``."""

    def vmap(self, function: Function, arrays: Sequence[Any], batched: Sequence[bool]) -> list[Any]:
        """As the callee: ``function`` over a leading axis. Arrays beyond ``batched`` have none."""
        return function(*arrays)

    def staging(self) -> bool:
        """As the caller: whether calls are being recorded in a program, and not made."""
        return False

    def outline(self, function: Function, specs: Sequence[Spec]) -> list[Spec]:
        """As the callee: what the outputs would be like, found without data or side effects."""
        raise NotImplementedError("its framework cannot work out shapes without data")

    def watching(self, draws: Notice, changes: Notice) -> AbstractContextManager[object]:
        """As the callee: a block that reports random draws, and changes to arrays that outlive it.

        Each is reported beforehand if that is possible, since the report may raise.
        """
        return nullcontext()

    def marking_writes(self, inputs: Sequence[Any]) -> AbstractContextManager[object] | None:
        """As the callee: a block in which every write to these leaves a mark, if some would not."""
        return None

    def compiling(self) -> bool:
        return False

    def trace(self, bridge: Bridge, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As the caller, while `compiling`. The compiler traces this very code.

        It gives a list that holds the result, or None if the call has to be made eagerly.
        """
        raise NotImplementedError


def unsupported(mode: str) -> DevctxError:
    """Return the error for a mode of differentiation that cannot be had."""
    return DevctxError(f"devctx.bridge does not support {mode}.")


def unrepeatable(what: str) -> DevctxError:
    """Return the error for a function whose second run would differ from its first."""
    return DevctxError(
        f"a bridge's function {what}, and its gradient needs it to run a second time, which would "
        "differ from the first. Keep it out of checkpoints and of loops of over a thousand steps, "
        "or pass its random numbers and its state in as arguments."
    )


def count_inputs(arrays: Sequence[Any], passes: Sequence[Pass]) -> int:
    """How many of the arrays are the forward pass's. The rest are the passes' gradients."""
    count = len(arrays)
    for each in passes:
        count -= sum(each.given)
    return count


def wanted_of(passes: Sequence[Pass], count: int) -> list[int]:
    """The positions among the first ``count`` whose gradient any of the passes wants."""
    return sorted({position for each in passes for position in each.wanted if position < count})


def pushing(count: int, wanted: Sequence[int], given: Sequence[bool]) -> tuple[Pass, Pass]:
    """The two passes that carry tangents forward through a function of ``count`` arrays.

    A backward pass is linear in its gradients, so its own backward pass is the function's
    derivative. The first is given zeros, and the second the tangents of the wanted arrays.
    """
    gradients = tuple(range(count, count + sum(given)))
    return Pass(tuple(wanted), tuple(given)), Pass(gradients, (True,) * len(wanted))


def mask_for_one_call(
    call: Call, passes: Sequence[Pass], wanted: Sequence[int], batched: Sequence[bool]
) -> tuple[bool, ...]:
    """Which of the forward pass's arrays are batched, or nothing if each example needs a call.

    ``batched`` has an entry for the ticket, and then one for each array. One call would sum the
    examples' gradients for a wanted array that they share. Every pass comes to the same verdict.
    """
    mask = tuple(batched[1 : count_inputs(batched, passes)])
    is_possible = call.vectorizes and any(mask) and all(mask[position] for position in wanted)
    return mask if is_possible else ()


def spread(found: Sequence[Any], wanted: Sequence[int], count: int) -> list[Any]:
    """Return one entry for each of ``count`` arrays, from one for each wanted position."""
    entries = [None] * count
    for position, each in zip(wanted, found, strict=True):
        entries[position] = each
    return entries


def with_gaps(values: Iterable[Any], present: Iterable[object]) -> list[Any]:
    """Undo `itertools.compress`: put the values where ``present`` is true, and None elsewhere."""
    rest = iter(values)
    return [next(rest) if is_present else None for is_present in present]


def or_zeros(
    grads: Sequence[Any], arrays: Sequence[Any], of: Pass, zeros_like: Callable[[Any], Any]
) -> list[Any]:
    """Return a pass's gradients with zeros in place of None, for a node that must give arrays."""
    filled = []
    for grad, position in zip(grads, of.wanted, strict=True):
        if grad is None:
            grad = zeros_like(arrays[position])
        filled.append(grad)
    return filled


def batch_axes(count: int, batched: Sequence[bool]) -> tuple[int | None, ...]:
    """Return ``in_axes`` for a ``vmap`` over so many arrays. Those beyond ``batched`` have none."""
    axes = with_gaps(itertools.repeat(0), batched)
    return *axes, *[None] * (count - len(batched))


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
    def grad(self, ys: list[Any], xs: Sequence[Any], grads: list[Any], record: bool) -> list[Any]:
        """Gradients or None, which keep the graph. With ``record`` they have one of their own."""

    def has_parameters(self) -> bool:
        """Whether the outputs depend on anything trainable besides the leaves."""
        return False

    def backward(self, ys: list[Any], grads: list[Any]) -> None:
        """Add to the gradients of those parameters, and keep the graph."""
        raise NotImplementedError

    def accumulate(self, grads: Sequence[Any]) -> None:
        """Add to the gradients of the function's own parameters, from those of the outputs."""
        ys, given = self._used(grads)
        if ys:
            self.backward(ys, given)

    def _used(self, grads: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the outputs that are in the graph and have a gradient, and those gradients.

        Leaving the others out is what keeps an unused output from adding a NaN.
        """
        both = zip(self.outputs, grads, strict=True)
        used = [(y, g) for y, g in both if y is not None and g is not None and self.tracked(y)]
        return [y for y, _ in used], [g for _, g in used]

    def _pull(self, grads: Sequence[Any], leaves: Sequence[Any], record: bool) -> list[Any]:
        """Return a gradient or None for each of these leaves."""
        ys, given = self._used(grads)
        if not (ys and leaves):
            return [None] * len(leaves)
        return self.grad(ys, leaves, given, record)

    def __call__(self, grads: Sequence[Any]) -> Sequence[Any]:
        return self._pull(grads, self.leaves, False)

    def derive(self, grads: Sequence[Any], picked: Sequence[int]) -> Pullback:
        """Record a backward pass. Its gradients become leaves, so that it is a function of them."""
        grads = [None if grad is None else self.leaf(grad) for grad in grads]
        outputs = self._pull(grads, [self.leaves[i] for i in picked], True)
        return type(self)(outputs, [*self.leaves, *(grad for grad in grads if grad is not None)])
