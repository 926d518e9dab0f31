"""One call of a bridge: carrying arrays to the callee and back, forward and backward.

A bridge owns what it keeps and what it gives. So outputs and gradients are always copied, and so
are the inputs that a record may read.

A `Call` stands between two others. The caller's `Autodiff` decides when each pass runs, and keeps
its record. The `Callee` runs the user's functions. The call converts the arrays in between, and
runs the callee in a block on the device where they are.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

from .._base.framework import Framework
from .._base.locations import CPU, GPU, Location, Stream
from .._base.registry import registry
from .._blocks.device import device_at, device_guard
from .._blocks.sharing import stream
from .._blocks.stack import local
from .._exchange.foreign import host_framework, source_of
from .._exchange.places import landing_place, one_device
from . import reruns, template
from .autodiffs import autodiff_of
from .call import Callee
from .crossing import Carrier, carrier
from .interface import Pass, Record, Spec, count_inputs, wanted_of
from .reruns import Phase

T = TypeVar("T")


class _Crossing:
    """All that follows from the two frameworks and their devices, worked out once."""

    def __init__(self, call: Call, origin: Location, site: Location) -> None:
        caller, callee = call.caller, call.callee.framework
        self.origin, self.site = origin, site
        self.guard = device_guard(device_at(site), frameworks=[callee.name])
        #: The framework whose graph capture the callee has to join, if there could be one.
        self.capturer = None
        if origin.kind == GPU and origin == site:
            self.capturer = caller.name
        #: Outside all blocks, one on the CPU changes nothing for a callee with no default device.
        self.idle = site == CPU and type(callee).guard is Framework.guard
        there = site if call.is_relayed else None
        #: What these give is read-only by a promise, so only devctx may hold it unprotected.
        self.lend = carrier(callee, callee, call.casts_there, there, copy=None, readonly=True)
        self.lend_copy = carrier(callee, callee, call.casts_there, there, copy=True, readonly=True)
        if call.is_relayed:  # The function may keep an input, and a relay's memory is only lent.
            self.lend = self.lend_copy
        self.give_back = call.carrier_to(origin)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call in the callee's block. Its work joins any graph that the caller is capturing."""
        if self.idle and not local.stack.blocks:
            return function(*args)
        captured = self.capturer and registry.gpu.capturing(self.origin.index).get(self.capturer)
        with self.guard:
            if not captured:
                return function(*args)
            with stream(captured):
                return function(*args)


_crossings: dict[tuple[Any, ...], _Crossing] = registry.new_cache()


class Call:
    """The implementation of `devctx.plugin.autodiff.Call`, which describes its methods."""

    #: Where the callee runs, fixed by the forward pass.
    site: Location | None = None
    crossing: _Crossing | None = None
    constants_are_copies = False
    #: Whether compiled code hands its arrays over as those of another framework.
    is_relayed = False
    checksum = staticmethod(reruns.checksum)
    #: Whether a compiler has made the call. It reuses the memory of its arrays.
    is_compiled = False
    #: For an eager call, whether a checkpoint is making it.
    phase: Phase | None = None

    def __init__(self, callee: Callee, caller: Framework, constants: Sequence[Any] = ()) -> None:
        self.callee, self.framework, self.constants = callee, callee.framework, constants
        #: The framework whose arrays the call takes, and the one that really calls.
        self.caller = self.end = caller
        self.casts_here = caller.narrowed()
        self.casts_there = _casts_for(callee.framework, self.casts_here)
        autodiff = None
        if not callee.bridge.backward:
            autodiff = autodiff_of(callee.framework)
        self.needs_record = autodiff is not None
        self.may_have_parameters = autodiff is not None and autodiff.has_parameters
        self.vectorizes = callee.bridge.vectorize

    def through_host(self, where: Location) -> Call:
        return self._relayed(host_framework(), self.site or landing_place(self.framework, where))

    def in_place(self, where: Location) -> Call:
        """The host is not to wait in a compiled program, so it does only in the first run."""
        call = self._relayed(self.framework, where)
        call.callee = copy.copy(self.callee)
        call.callee.waits_only_once = True
        return call

    def _relayed(self, relay: Framework, site: Location) -> Call:
        """Return the same call, for arrays that compiled code hands over as another framework's."""
        call = copy.copy(self)
        call.caller, call.site, call.crossing = relay, site, None
        call.is_relayed = call.is_compiled = True
        return call

    def on_stream(self, shared: Stream) -> AbstractContextManager[object]:
        if registry.gpu.shares_streams(self.framework):
            return stream(shared)
        return nullcontext()

    def mapped(self, batched: Sequence[bool]) -> Call:
        call = copy.copy(self)
        call.callee = self.callee.mapped(batched)
        call.vectorizes = False  # The callee maps over one axis, so a further vmap has to loop.
        return call

    def pack(self, outputs: Sequence[Any]) -> Any:
        return template.fill(self.callee.results.template, outputs)

    def predict(self, arrays: Sequence[Any]) -> list[Spec]:
        """Take the shapes from ``out_like``, or else from a run of the callee without data."""
        callee, there = self.callee, self.casts_there
        if out_like := callee.bridge.out_like:
            args, kwargs = callee.arguments([*arrays, *self.constants])
            return list(map(Spec.of, callee.unpack(out_like(*args, **kwargs), "out_like")))
        lend = carrier(callee.framework, callee.framework, there, None, copy=None, readonly=True)
        specs = [Spec(shape, there.get(dtype, dtype)) for shape, dtype in map(Spec.of, arrays)]
        found = callee.outline(specs, list(map(lend, self.constants)))
        return [Spec(shape, self.casts_here.get(dtype, dtype)) for shape, dtype in found]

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
        """Run the function in the callee's block, and check its outputs if they were predicted."""
        crossing, phase = self._cross(arrays), self.phase
        if repeated:
            phase = Phase.REPEATED
        elif checkpointed and wanted and self.needs_record:
            phase = Phase.FORGOTTEN
        outputs, record = crossing.run(self._forward, crossing, arrays, wanted, phase, records)
        if expected is not None:
            source = "out_like's"
            if not self.callee.bridge.out_like:  # Autocast, for one, leaves abstract arrays alone.
                source = "it needs out_like, since without data its"
            for n, (spec, y) in enumerate(zip(expected, outputs, strict=True)):
                self.callee.compare(spec, f"{source} array {n}", Spec.of(y), "the output")
        return outputs, record

    def _forward(
        self,
        crossing: _Crossing,
        arrays: Sequence[Any],
        wanted: Sequence[int],
        phase: Phase | None,
        records: bool,
    ) -> tuple[list[Any], Record | None]:
        """`forward`, inside the callee's block."""
        callee = self.callee
        records = self.needs_record and (records or bool(wanted))
        lend = crossing.lend_copy if records and self._could_change() else crossing.lend
        inputs = [*map(lend, arrays)]
        if self.constants:
            inputs += self._lend_constants(crossing, keep=records or bool(wanted))

        def run() -> tuple[list[Any], Record | None]:
            if records:
                return callee.record(inputs, wanted)
            return callee.run(inputs), None

        if phase is None:
            outputs, record = run()
        elif phase is Phase.FORGOTTEN:
            outputs, record = reruns.forgetting(self.framework, crossing.site, run)
        else:
            log = callee.bridge.log
            outputs, record = reruns.run(phase, log, self.framework, crossing.site, inputs, run)
        return [*map(crossing.give_back, outputs)], record

    def _could_change(self) -> bool:
        """Whether a record would read the caller's own memory, and that could be written to."""
        callee = self.callee
        if not (callee.framework.immutable or callee.bridge.readonly):
            return False  # The function is given copies.
        return self.is_compiled or not (self.caller.immutable or callee.bridge.readonly)

    def backward(
        self, arrays: Sequence[Any], passes: Sequence[Pass], record: Record | None
    ) -> list[Any]:
        count = count_inputs(arrays, passes)
        crossing = self.crossing or self._cross(arrays[:count])
        return crossing.run(self._backward, crossing, arrays, count, passes, record)

    def _backward(
        self,
        crossing: _Crossing,
        arrays: Sequence[Any],
        count: int,
        passes: Sequence[Pass],
        record: Record | None,
    ) -> list[Any]:
        """`backward`, inside the callee's block.

        The gradients come from ``backward=`` if there is one, else from the record if that has all
        that is wanted, and else from a second run.
        """
        callee, lend = self.callee, crossing.lend
        if callee.bridge.backward:
            found = callee.pull_by_hand([*map(lend, (*arrays, *self.constants))], count, passes)
        elif not self.needs_record:
            name = callee.framework.name
            raise callee.error(f"{name} has no autodiff, so bridge() needs backward=")
        elif record and set(wanted_of(passes, count)) <= set(record.primals):
            inputs = [None] * count + [*map(lend, arrays[count:])]
            found = callee.pull(record, inputs, count, passes)
        else:
            inputs = [*map(lend, (*arrays, *self.constants))]
            again = partial(callee.record, inputs, wanted_of(passes, count))
            firsts = [record.first] if isinstance(record, reruns.Forgotten) else []
            _, record = reruns.again(firsts, self.framework, crossing.site, again)
            found = callee.pull(record, inputs, count, passes)
        if crossing.origin == CPU:  # Then every argument is there.
            return [*map(crossing.give_back, found)]
        both = zip(found, passes[-1].wanted, strict=True)
        return [self.carrier_to(self._locate(arrays[i]))(grad) for grad, i in both]

    def accumulate(self, arrays: Sequence[Any], passes: Sequence[Pass], record: Record) -> None:
        """The gradients are copied, since the callee may keep one as a parameter's ``.grad``."""
        count, crossing = count_inputs(arrays, passes), self.crossing
        assert crossing is not None

        def run() -> None:
            inputs = [None] * count + [*map(crossing.lend_copy, arrays[count:])]
            self.callee.accumulate(record, inputs, count, passes)

        crossing.run(run)

    def carrier_to(self, where: Location) -> Carrier:
        """An immutable callee's arrays are copied anyway, for whoever could write to them."""
        if self.is_relayed:  # The relay copies them.
            return carrier(self.caller, self.end, self.casts_here, where, copy=None, readonly=True)
        must_copy = None if self.callee.framework.immutable else True
        return carrier(
            self.caller, self.end, self.casts_here, where, copy=must_copy, readonly=False
        )

    def _lend_constants(self, crossing: _Crossing, keep: bool) -> list[Any]:
        """Nothing watches other frameworks' arrays until the backward pass, so they are copied."""
        if keep and not self.constants_are_copies:
            fixed = [getattr(source_of(x), "immutable", False) for x in self.constants]
            both = zip(self.constants, fixed, strict=True)
            self.constants = [x if safe else crossing.lend_copy(x) for x, safe in both]
            self.constants_are_copies = True
        return list(map(crossing.lend, self.constants))

    def _locate(self, array: Any) -> Location:
        return one_device(self.caller.locate(array))

    def _cross(self, arrays: Sequence[Any]) -> _Crossing:
        """The way across from the arguments' device."""
        origin, callee = CPU, self.callee.framework
        for x in arrays:
            if (origin := self._locate(x)) != CPU:
                break
        if self.site is None:
            self.site = landing_place(callee, origin)
        site = self.site
        # JAX's x64 can be turned on and off, which changes the casts in both directions.
        key = self.caller, self.end, callee, origin, site, not self.casts_here, *self.casts_there
        crossing = _crossings.get(key)
        if crossing is None:
            crossing = _crossings[key] = _Crossing(self, origin, site)
        self.crossing = crossing
        return crossing


def _casts_for(callee: Framework, narrowed_by_caller: Mapping[str, str]) -> Mapping[str, str]:
    """A caller without 64-bit integers means those, which torch and Paddle need as indices."""
    if casts := callee.narrowed():
        return casts
    if narrowed_by_caller and autodiff_of(callee):
        return {"int32": "int64"}
    return {}
