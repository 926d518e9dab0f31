"""The one rule for a second run of a function: it gives the first run's result, or it raises.

A checkpoint makes a call once, forgets what it computed, and makes it again for the backward pass.
If the first run was seen, the second starts from the same random state, and is compared with it.
Otherwise the function has to show that it is pure.
"""

from __future__ import annotations

import enum
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from .._base.capabilities import RandomState
from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.locations import CPU, Location
from .._exchange.foreign import host_framework
from .._exchange.leaves import sparse_owner
from .._exchange.options import Options
from .._exchange.transfer import converting
from .autodiffs import autodiff_of
from .interface import Notice, Record, unrepeatable

T = TypeVar("T")
#: Runs the function. It gives the callee's outputs, and whatever else the run leaves.
Run = Callable[[], tuple[list[Any], T]]

#: How many first runs of one bridge may wait for their second, and how many that have had it stay.
_MOST_WAITING, _MOST_USED = 1024, 64
#: The functions from which a checkpoint of torch's, of Paddle's or like them runs its code again.
_RECOMPUTING = frozenset({"backward", "unpack_hook", "recompute_fn", "unpack", "inner_unpack"})


class Phase(enum.Enum):
    """Which of a function's two runs a call is."""

    #: A checkpoint is making the call, and will make it again.
    FIRST = enum.auto()
    SECOND = enum.auto()
    #: It is one of two runs, and nothing is known of the other.
    REPEATED = enum.auto()
    #: A checkpoint is making the call, and leaves the second run to the backward pass.
    FORGOTTEN = enum.auto()


def phase() -> Phase | None:
    """For an eager call. No framework announces a checkpoint, so it is found on the stack.

    A frame of a module that is named for checkpoints shows that one is running. If that frame is
    one of its backward functions, this is the second run.
    """
    found = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module not in _others and _is_checkpoints(module):
            if frame.f_code.co_name in _RECOMPUTING:
                return Phase.SECOND
            found = Phase.FIRST
        frame = frame.f_back
    return found


#: The modules that have been seen, and have nothing to do with checkpoints.
_others: set[object] = set()


def _is_checkpoints(module: object) -> bool:
    """JAX's is left out: it stages its function, which is then run through `forgetting`."""
    name = str(module)
    if ("checkpoint" in name or "recompute" in name) and not name.startswith("jax."):
        return True
    _others.add(module)
    return False


class _FirstRun(NamedTuple):
    """The checksums of a run's inputs and outputs."""

    inputs: int
    outputs: int
    #: The callee's random state before the run, if the run changed it.
    state: RandomState | None


class Log:
    """The first runs of one bridge in checkpoints, by the checksum of their inputs."""

    def __init__(self) -> None:
        self.waiting: deque[_FirstRun] = deque(maxlen=_MOST_WAITING)
        #: A graph that is retained, or a checkpoint within another, makes a third run.
        self.used: deque[_FirstRun] = deque(maxlen=_MOST_USED)
        self.lock = threading.Lock()

    def add(self, run: _FirstRun) -> None:
        """Note a first run, and drop the used ones with its inputs: they are an earlier step's."""
        with self.lock:
            for stale in [each for each in self.used if each.inputs == run.inputs]:
                self.used.remove(stale)
            self.waiting.append(run)

    def take(self, inputs: int) -> list[_FirstRun]:
        """All that a second run with these inputs could stand for."""
        with self.lock:
            found = [each for each in self.waiting if each.inputs == inputs]
            if found:
                self.waiting.remove(found[-1])
                self.used.append(found[-1])
            return found + [x for x in self.used if x.inputs == inputs and x not in found]


def run(
    when: Phase,
    log: Log,
    callee: Framework,
    site: Location,
    inputs: Sequence[Any],
    function: Run[T],
) -> tuple[list[Any], T]:
    """Run a function that may run twice. The log pairs a checkpoint's runs by their inputs."""
    if when is Phase.FIRST:
        key, before = checksum(inputs), callee.random_state(site)
        outputs, rest = function()
        log.add(_FirstRun(key, checksum(outputs), _if_changed(before, callee, site)))
        return outputs, rest
    if when is Phase.SECOND:
        firsts = log.take(checksum(inputs))
    else:
        firsts = []
    return again(firsts, callee, site, function)


def _if_changed(
    before: RandomState | None, callee: Framework, site: Location
) -> RandomState | None:
    """The earlier random state, if it is no longer the present one."""
    now = callee.random_state(site)
    return before if before and now and before.key != now.key else None


class Forgotten(Record):
    """Stands for a record that has been dropped to save memory, and can be made again."""

    def __init__(self, first: _FirstRun) -> None:
        self.first = first
        self.primals = ()


def forgetting(
    callee: Framework, site: Location, function: Run[Record | None]
) -> tuple[list[Any], Record | None]:
    """A first run that keeps its whole record only if a second run could not stand in for it."""
    seen: set[str] = set()
    before = callee.random_state(site)
    with _watching(callee, partial(seen.add, "draw"), partial(seen.add, "change")):
        outputs, record = function()
    state = _if_changed(before, callee, site)
    has_own_generator = "draw" in seen and state is None
    if "change" in seen or has_own_generator:
        return outputs, record
    return outputs, Forgotten(_FirstRun(0, checksum(outputs), state))


def again(
    firsts: Sequence[_FirstRun], callee: Framework, site: Location, function: Run[T]
) -> tuple[list[Any], T]:
    """A second run of one of these first runs. If none is known, the function has to be pure."""
    if not firsts:
        return _if_pure(callee, function)
    states = {each.state.key: each.state for each in firsts if each.state}
    if states and len({each.outputs for each in firsts}) > 1:
        raise unrepeatable("has drawn different random numbers for the same inputs")
    now = None
    if states:
        now = callee.random_state(site)
    try:
        if states:
            states.popitem()[1].restore()
        outputs, rest = function()
    finally:
        if now:
            now.restore()
    if checksum(outputs) not in [each.outputs for each in firsts]:
        raise unrepeatable("draws random numbers or has state")
    return outputs, rest


def _if_pure(callee: Framework, function: Run[T]) -> tuple[list[Any], T]:
    """The callee's framework sees its own draws and changes. Any others show in two runs."""
    draws = partial(_refuse, "draws random numbers")
    changes = partial(_refuse, "changes an array that outlives it")
    with _watching(callee, draws, changes):
        trial = checksum(function()[0])
        outputs, rest = function()
    if checksum(outputs) != trial:
        raise unrepeatable("draws random numbers or has state")
    return outputs, rest


def _watching(callee: Framework, draws: Notice, changes: Notice) -> AbstractContextManager[object]:
    """Return a block in which the callee's framework reports its draws and changes, if it can."""
    autodiff = autodiff_of(callee)
    if autodiff:
        return autodiff.watching(draws, changes)
    return nullcontext()


def _refuse(what: str) -> None:
    raise unrepeatable(what)


def checksum(arrays: Sequence[Any]) -> int:
    """Return a checksum of the arrays' shapes and bytes, which is never 0.

    On a GPU, the host waits for the arrays.
    """
    to_host = converting(Options(host_framework(), CPU, readonly=True, detach=True))
    total = 0
    for array in arrays:
        if owner := sparse_owner(array):
            formats = owner.sparse()
            assert formats is not None
            parts = formats.split(owner.detach(array), may_copy=True)
            total = zlib.crc32(b"%d" % checksum([parts.values, *parts.indices]), total)
            continue
        try:
            content = to_host(array).tobytes()
        except ExchangeError:  # It is one of JAX's keys, which prints its numbers.
            content = repr(array).encode()
        total = zlib.crc32(content, zlib.crc32(repr(tuple(array.shape)).encode(), total))
    return total or 1
