"""The one rule for a derivative whose graph nothing owns.

The function runs again from its first random state, its writes are undone, and it raises if the
outputs differ. The rule also serves an eager checkpoint, which makes the whole call again.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

from .._base.capabilities import RandomState
from .._base.errors import ExchangeError
from .._exchange.leaves import sparse_owner
from .call import Call
from .crossing import on_host
from .interface import Undo, unrepeatable
from .ops import Graph, Op

Result = tuple[list[Any], Graph | None]


class First(NamedTuple):
    """What a second run needs of the first."""

    #: The checksums of the outputs that it may have given.
    outputs: Sequence[int]
    #: Sets the callee's random state to what it was, if the run drew numbers.
    restore: Undo | None = None


class Effects:
    """What one run of the function changes."""

    #: The callee's random state before the run, if the run has changed it.
    state: RandomState | None = None

    def __init__(self, call: Call) -> None:
        self.call = call
        self.undos: list[Undo] = []

    @contextmanager
    def watching(self, writes: bool, start: Undo | None = None) -> Iterator[None]:
        """The block for `Op.forward`. Looking for ``writes`` slows the callee down."""
        callee, site, autodiff = self.call.callee, self.call.crossing.site, self.call.autodiff
        before = callee.random_state(site)
        try:
            if start:
                start()
            with autodiff.watching(self.undos.append) if writes and autodiff else nullcontext():
                yield
        finally:
            if before and (now := callee.random_state(site)) and now.key != before.key:
                self.state = before

    def undo(self) -> None:
        if self.state:
            self.state.restore()
        for undo in reversed(self.undos):
            undo()


def again(
    op: Op,
    arrays: Sequence[Any],
    first: First | None,
    wanted: Sequence[int],
    trainable: bool = False,
    then: Callable[[Graph | None], Any] | None = None,
) -> Any:
    """`Op.forward` for a second time. If nothing is known of the first, it has to be pure.

    With ``then``, the result is what that makes of the graph, before the writes are undone.
    """
    effects = Effects(op.call)
    try:
        if first is None:
            trial, _ = op.forward(arrays, watching=effects.watching(True))
            if effects.state or effects.undos:
                raise unrepeatable()
            first = First([checksum(trial)])
        watching = effects.watching(True, first.restore)
        outputs, graph = op.forward(arrays, wanted, trainable, watching)
        if checksum(outputs) not in first.outputs:
            raise unrepeatable()
        return then(graph) if then else (outputs, graph)
    finally:
        op.call.crossing.run(effects.undo)


def derivative(
    op: Op, arrays: Sequence[Any], graph: Graph | None, first: Callable[[], First | None]
) -> list[Any]:
    """Run a derivative from the graph if that has all that it wants, and else by the rule."""
    count = op.count(arrays)
    wanted = op.primals(count)
    if not op.call.has_graph or (graph and set(wanted) <= set(graph.primals)):
        return op.derivative(arrays, graph)
    function = Op(op.call, batched=op.batched)
    found: list[Any] = again(
        function, arrays[:count], first(), wanted, op.trains, lambda x: op.derivative(arrays, x)
    )
    return found


# Eager checkpoints

#: The functions from which a checkpoint of torch's, of Paddle's or like them runs its code again.
_RECOMPUTING = frozenset({"backward", "unpack_hook", "recompute_fn", "unpack", "inner_unpack"})
#: The modules that have been seen, and have nothing to do with checkpoints.
_others: set[object] = set()
#: How many of a bridge's calls in checkpoints are remembered. Beyond that, it has to be pure.
_MOST = 1024


class Checkpointed:
    """A call in a checkpoint. Nothing but the inputs links the checkpoint's second call to it."""

    is_used = False

    def __init__(self, inputs: int, outputs: int, state: RandomState | None) -> None:
        self.inputs, self.outputs, self.state = inputs, outputs, state


def forward(op: Op, arrays: Sequence[Any], wanted: Sequence[int], trainable: bool) -> Result:
    """`Op.forward` for a caller that has eager checkpoints."""
    bridge = op.call.bridge
    is_second = None if bridge.is_linear else is_second_in_checkpoint()
    if is_second is None:
        return op.forward(arrays, wanted, trainable)
    inputs = checksum(arrays)
    if is_second:
        first = _first_of([x for x in bridge.checkpointed if x.inputs == inputs])
        result: Result = again(op, arrays, first, wanted, trainable)
        return result
    effects = Effects(op.call)
    outputs, graph = op.forward(arrays, wanted, trainable, effects.watching(False))
    waiting = [x for x in bridge.checkpointed[1 - _MOST :] if not x.is_used]
    bridge.checkpointed = [*waiting, Checkpointed(inputs, checksum(outputs), effects.state)]
    return outputs, graph


def _first_of(calls: list[Checkpointed]) -> First | None:
    """Return the first run, given the calls that had the same inputs."""
    outputs, restore = set(), None
    for each in calls:
        each.is_used = True  # It stays until the next first call, for a graph that is retained.
        outputs.add(each.outputs)
        restore = each.state.restore if each.state else restore
    if restore and len(outputs) > 1:
        raise unrepeatable("has drawn different random numbers for the same inputs")
    return First([*outputs], restore) if calls else None


def is_second_in_checkpoint() -> bool | None:
    """Whether a checkpoint is making the call again, or None outside any.

    No framework announces one, so it is found on the stack, by a module that is named for it. JAX's
    is left out, since it stages its function.
    """
    found = None
    frame: FrameType | None = sys._getframe(2)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module in _others:
            pass
        elif ("checkpoint" in module or "recompute" in module) and not module.startswith("jax."):
            if frame.f_code.co_name in _RECOMPUTING:
                return True
            found = False
        else:
            _others.add(module)
        frame = frame.f_back
    return found


def checksum(arrays: Sequence[Any]) -> int:
    """Return a checksum of the arrays' shapes and bytes."""
    total = 0
    for array in arrays:
        if (owner := sparse_owner(array)) and (formats := owner.sparse()):
            parts = formats.split(owner.detach(array), may_copy=True)
            content = b"%d" % checksum([parts.values, *parts.indices])
        else:
            try:
                content = on_host(array).tobytes()
            except ExchangeError:  # It is one of JAX's keys, which prints its numbers.
                content = repr(array).encode()
        total = zlib.crc32(content, zlib.crc32(repr(tuple(array.shape)).encode(), total))
    return total
