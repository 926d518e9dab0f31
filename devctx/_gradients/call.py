"""One call of a bridge: carrying arrays to the callee and back, forward and backward."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from .._blocks.device import device_at, device_guard
from .._blocks.stack import local
from .._catalog.registry import registry
from .._containers import template as structure
from .._exchange.foreign_sources import host_framework, source_of
from .._exchange.plan import landing_place
from .._sharing import stream
from ..plugin import ANY, CPU, Framework, Location
from ..plugin.autodiff import Pass, Record, Spec, wanted_of
from .callee import Callee
from .carry import Carrier, carrier, entangled

T = TypeVar("T")


class _Crossing:
    """All that follows from the two frameworks and their devices, worked out once."""

    def __init__(self, call: Call, origin: Location, site: Location) -> None:
        caller, callee = call.caller, call.callee.framework
        self.origin, self.guard = origin, device_guard(device_at(site), frameworks=[callee.name])
        self.capturer = caller.name if origin.kind == registry.gpu.kind and origin == site else None
        #: Outside all blocks, one on the CPU changes nothing for a callee with no default device.
        self.idle = site == CPU and type(callee).guard is Framework.guard
        # An immutable callee's arrays are read-only, so they are copied for whoever could write.
        self.aliasing = not (callee.immutable or caller.immutable)
        #: Whether a view of an input is read-only, and so is copied on its way back.
        self.copies_views = callee.keeps_readonly and not caller.keeps_readonly
        #: What the callee gets is read-only by a promise, so only devctx may hold it unprotected.
        there = site if call.via_host else None
        self.lend, self.lend_copy = (
            carrier(callee, callee, call.narrowed_there, there, copy, True) for copy in (None, True)
        )
        self.give_back = call.carrier_to(origin)

    def in_block(self, function: Callable[..., T], *args: Any) -> T:
        """Call in the callee's block. Its work joins any graph that the caller is capturing."""
        captured = self.capturer and registry.gpu.capturing(self.origin.index).get(self.capturer)
        with self.guard, stream(captured) if captured else nullcontext():
            return function(*args)


_crossings: dict[tuple[Any, ...], _Crossing] = registry.new_cache()


class Call:
    """The implementation of `devctx.plugin.autodiff.Call`, which describes its methods."""

    #: Where the callee runs, fixed by the forward pass.
    site: Location | None = None
    crossing: _Crossing | None = None
    via_host = constants_are_copies = False

    def __init__(self, callee: Callee, caller: Framework, constants: Sequence[Any] = ()) -> None:
        self.callee, self.constants = callee, constants
        #: The framework whose arrays the call takes, and the one that really calls.
        self.caller = self.end = caller
        self.narrowed_here, self.narrowed_there = caller.narrowed(), callee.framework.narrowed()
        self.needs_record = not callee.bridge.backward and bool(callee.framework.autodiff())

    def on_host(self, where: Location) -> Call:
        call = copy.copy(self)
        call.site = self.site or landing_place(self.callee.framework, where)
        call.caller, call.via_host, call.crossing = host_framework(), True, None
        return call

    def pack(self, outputs: Sequence[Any]) -> Any:
        return structure.fill(self.callee.results, outputs)

    def predict(self, arrays: Sequence[Any]) -> list[Spec]:
        callee, there = self.callee, self.narrowed_there
        if out_like := callee.bridge.out_like:
            args, kwargs = callee.arguments([*arrays, *self.constants])
            return list(map(Spec.of, callee.unpack(out_like(*args, **kwargs), "out_like")))
        lend = carrier(callee.framework, callee.framework, there, None, None, True)
        specs = [Spec(shape, there.get(dtype, dtype)) for shape, dtype in map(Spec.of, arrays)]
        found = callee.outline(specs, list(map(lend, self.constants)))
        return [Spec(shape, self.narrowed_here.get(dtype, dtype)) for shape, dtype in found]

    def forward(
        self,
        arrays: Sequence[Any],
        wanted: Sequence[int] = (),
        expected: list[Spec] | None = None,
        repeated: bool = False,
    ) -> tuple[list[Any], Record | None]:
        crossing = self._cross(arrays)
        if crossing.idle and not local.stack.frames:
            outputs, record = self._forward(crossing, arrays, wanted, repeated)
        else:
            outputs, record = crossing.in_block(self._forward, crossing, arrays, wanted, repeated)
        if expected is not None:
            for n, (spec, y) in enumerate(zip(expected, outputs, strict=True)):
                self.callee.compare(spec, f"out_like's array {n}", Spec.of(y), "the output")
        return outputs, record

    def _forward(
        self, crossing: _Crossing, arrays: Sequence[Any], wanted: Sequence[int], repeated: bool
    ) -> tuple[list[Any], Record | None]:
        if repeated:
            with self._repeating():
                return self._forward(crossing, arrays, wanted, False)
        records = wanted and self.needs_record
        # A compiler reuses the memory of its arrays, which a record would go on reading.
        inputs = [*map(crossing.lend_copy if records and self.via_host else crossing.lend, arrays)]
        if self.constants:
            inputs += self._lend_constants(crossing, keep=bool(wanted))
        if not records:
            outputs = [*map(crossing.give_back, self.callee.run(inputs))]
            return self._apart(outputs, arrays, crossing), None
        outputs, record = self.callee.record(inputs, wanted)
        # The record may read the outputs, and the caller may write to what it is given.
        return [*map(self.carrier_to(crossing.origin, crossing.aliasing or None), outputs)], record

    def backward(
        self, arrays: Sequence[Any], passes: Sequence[Pass], record: Record | None
    ) -> list[Any]:
        count = len(arrays)
        for each in passes:
            count -= sum(each.given)
        crossing = self.crossing or self._cross(arrays[:count])
        if crossing.idle and not local.stack.frames:
            return self._backward(crossing, arrays, count, passes, record)
        return crossing.in_block(self._backward, crossing, arrays, count, passes, record)

    def _backward(
        self,
        crossing: _Crossing,
        arrays: Sequence[Any],
        count: int,
        passes: Sequence[Pass],
        record: Record | None,
    ) -> list[Any]:
        callee, lend = self.callee, crossing.lend
        if callee.bridge.backward:
            found = callee.pull_by_hand([*map(lend, (*arrays, *self.constants))], count, passes)
        elif not self.needs_record:
            name = callee.framework.name
            raise callee.error(f"{name} has no autodiff, so bridge() needs backward=")
        elif record and set(wanted_of(passes, count)) <= set(record.primals):
            found = callee.pull(
                record, [None] * count + [*map(lend, arrays[count:])], count, passes
            )
        else:
            inputs = [*map(lend, (*arrays, *self.constants))]
            with self._repeating():
                _, record = callee.record(inputs, wanted_of(passes, count))
            found = callee.pull(record, inputs, count, passes)
        if crossing.origin == CPU:  # Then every argument is there.
            return self._apart([*map(crossing.give_back, found)], arrays, crossing)
        both = zip(found, passes[-1].wanted, strict=True)
        found = [self.carrier_to(self._locate(arrays[i]))(grad) for grad, i in both]
        return self._apart(found, arrays, crossing)

    def carrier_to(self, where: Location | None, copy: bool | None = None) -> Carrier:
        return carrier(self.caller, self.end, self.narrowed_here, where, copy, False)

    def _repeating(self) -> AbstractContextManager[object]:
        own = self.callee.framework.autodiff()
        return own.repeating() if own else nullcontext()

    def _lend_constants(self, crossing: _Crossing, keep: bool) -> list[Any]:
        """Nothing watches other frameworks' arrays until the backward pass, so they are copied."""
        if keep and not self.constants_are_copies:
            fixed = [getattr(source_of(x), "immutable", False) for x in self.constants]
            both = zip(self.constants, fixed, strict=True)
            self.constants = [x if safe else crossing.lend_copy(x) for x, safe in both]
            self.constants_are_copies = True
        return list(map(crossing.lend, self.constants))

    def _locate(self, array: Any) -> Location:
        where = self.caller.locate(array)
        return where._replace(index=0) if where.index == ANY else where

    def _cross(self, arrays: Sequence[Any]) -> _Crossing:
        """The way across from the arguments' device."""
        origin, callee = CPU, self.callee.framework
        for x in arrays:
            if self.caller.locate(x) != CPU and (origin := self._locate(x)) != CPU:
                break
        site = self.site = self.site or landing_place(callee, origin)
        narrows = not self.narrowed_here, not self.narrowed_there
        if (
            crossing := _crossings.get(
                key := (self.caller, self.end, callee, origin, site, narrows)
            )
        ) is None:
            crossing = _crossings[key] = _Crossing(self, origin, site)
        self.crossing = crossing
        return crossing

    def _apart(self, results: list[Any], given: Sequence[Any], crossing: _Crossing) -> list[Any]:
        """The results, sharing only memory that nothing else in this call has."""
        if not crossing.aliasing:
            return results
        given = () if crossing.copies_views else given
        if len(results) == 1 and not given:
            if results[0] is None or self.caller.footprint(results[0])[2]:
                return results
        for position in entangled(self.caller, results, given):
            results[position] = self.carrier_to(None, copy=True)(results[position])
        return results
