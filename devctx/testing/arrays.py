"""The conformance suite for a framework."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from .._base import availability
from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.locations import CPU
from .._base.registry import registry
from .._blocks.device import Device, device_at
from .._exchange import to
from .._exchange.locating import device_of
from .._exchange.places import landing_place
from .assertions import NotTried, assert_no_new_contexts, expect, expect_blocks_to_nest


class FrameworkSuite:
    """Each check hands NumPy's arrays to the framework and back, or opens blocks on its devices."""

    def __init__(self, framework: Framework, make: Callable[[], Any] | None) -> None:
        import numpy

        self.numpy, self.framework, self.make = numpy, framework, make
        self.devices = [
            device_at(where)
            for where in availability.locations()
            if availability.can_use(framework, where.kind)
        ]
        expect(self.devices, f"{framework.name} has no available device to be checked on")
        self.on_host = registry.runtimes[landing_place(framework, CPU).kind].host_memory

    def may_start(self, named: Device) -> list[Device]:
        """A library that leaves other GPUs current may also start them all."""
        return self.devices if getattr(self.framework, "leaves_context", False) else [named]

    def is_on(self, found: Device, named: Device) -> bool:
        """MLX's arrays are in unified memory, and count as the host's on any of its devices."""
        return found is named or (self.framework.name, found) == ("mlx", "cpu")

    def sample(self) -> Any:
        """Twelve floats, aligned well enough for any framework to share."""
        block = self.numpy.zeros(48 + 64, "u1")
        start = -block.ctypes.data % 64
        values = block[start : start + 48].view("f4")
        values[:] = range(12)
        return values

    def expect_same(self, array: Any, expected: Any, what: str) -> None:
        """Fail unless the array comes back to NumPy with these values and this dtype."""
        found = to(array, "numpy")
        same = found.dtype == expected.dtype and self.numpy.array_equal(found, expected)
        expect(same, f"{what}: {expected!r} came back as {found!r}")

    def check_guard_nests_and_initializes_nothing(self) -> None:
        expect_blocks_to_nest(self.devices, self.framework.current)

    def check_new_arrays_follow_the_block(self) -> None:
        if self.make is None:
            raise NotTried("make was not given")
        for each in self.devices:
            with assert_no_new_contexts(*self.may_start(each)), each:
                found = device_of(self.make())
            expect(self.is_on(found, each), f"an array made in a block of {each} is on {found}")

    def check_arrays_and_devices_are_recognised(self) -> None:
        expect(not self.framework.owns(object), "it owns objects that are not arrays")
        for each in self.devices:
            array = to(self.sample(), self.framework.name, device=each)
            expect(self.framework.owns(type(array)), "it does not own its own array")
            found = device_of(array)
            expect(self.is_on(found, each), f"an array sent to {each} is on {found}")
            parsed = self.framework.parse(each.native(self.framework.name))
            expect(parsed is None or parsed.kind == each.kind, f"{each} is parsed as {parsed}")

    def check_layouts_keep_their_values(self) -> None:
        """Every layout arrives with its values, whether it is shared or has to be copied."""
        x = self.sample()
        layouts = {
            "contiguous": x,
            "transposed": x.reshape(3, 4).T,
            "stepped": x[::2],
            "reversed": x[::-1],
            "offset": x[1:],
            "broadcast": self.numpy.broadcast_to(x, (2, 12)),
            "0-d": x[3:4].reshape(()),
            "empty": x[:0],
        }
        if not self.framework.has_0d:
            del layouts["0-d"]
        for name, layout in layouts.items():
            try:
                array = to(layout, self.framework.name)
            except ExchangeError as error:
                advice = " If it has no such arrays, set has_0d = False." if name == "0-d" else ""
                raise AssertionError(f"{name}: {error}{advice}") from error
            self.expect_same(array, layout, name)

    def check_dtypes_are_kept_or_refused(self) -> None:
        """A dtype may be refused, but must not be narrowed or changed in silence."""
        for dtype in ("bool", "int8", "uint8", "int32", "int64", "float16", "float64", "complex64"):
            values = self.sample().astype(dtype)
            try:
                array = to(values, self.framework.name)
            except ExchangeError:
                continue
            self.expect_same(array, values, dtype)

    def check_host_memory_is_shared(self) -> None:
        """The framework shares or copies, whichever its ``can_share`` says."""
        x, name = self.sample(), self.framework.name
        if not self.on_host:
            raise NotTried("it has no arrays on the host")
        if self.framework.can_share:
            try:
                back = to(to(x, name, copy=False), "numpy", copy=False)
            except ExchangeError as error:
                raise AssertionError(
                    f"{error} If it cannot share, set can_share = False."
                ) from error
            expect(back.ctypes.data == x.ctypes.data, "copy=False made a copy")
        else:
            copied = to(x, name)
            x[:] = -1
            self.expect_same(copied, self.sample(), "can_share is False, yet a write showed")

    def check_copies_are_separate(self) -> None:
        x = self.sample()
        shared = to(x, self.framework.name)
        copies = to(x, self.framework.name, copy=True), to(shared, copy=True)
        x[:] = -1
        for each in copies:
            self.expect_same(each, self.sample(), "copy=True, and then a write to the source")

    def check_read_only_memory_stays_so(self) -> None:
        """A round trip must not give a writable view of memory that was read-only."""
        x = self.sample()
        x.flags.writeable = False
        back = to(to(x, self.framework.name), "numpy")
        exposed = back.flags.writeable and self.numpy.shares_memory(back, x)
        expect(not exposed, "read-only memory can be written to")

    def check_the_source_lives_as_long_as_its_view(self) -> None:
        """A view keeps its source alive, and lets go of it when it is dropped."""
        if not (self.on_host and self.framework.can_share):
            raise NotTried("it does not share the host's memory")
        x = self.sample()
        alive, view = weakref.ref(x.base), to(x, self.framework.name, copy=False)
        del x
        gc.collect()
        expect(alive() is not None, "the source was freed under its view")
        del view
        gc.collect()
        expect(alive() is None, "the source outlived its view")
