"""Conformance suites for plug-ins, and `assert_no_new_contexts` for any test.

They raise `AssertionError`, and need no particular test runner. The suites initialise the
devices that they check; run them in a fresh process to have deferral checked too.
"""

from __future__ import annotations

import gc
import pickle
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from . import _availability, _registry
from ._device import Device, at, device, device_guard, locate
from ._errors import DeviceUnavailableError, ExchangeError
from ._exchange import device_of, home, to
from ._interfaces import CPU, Framework, Location, Runtime

__all__ = ["assert_no_new_contexts", "check_framework", "check_runtime"]


def _expect(condition: object, otherwise: str) -> None:
    if not condition:  # not an assert statement, which -O would remove
        raise AssertionError(otherwise)


def _initialized() -> set[Device]:
    return {at(where) for where in _availability.locations() if at(where).initialized}


@contextmanager
def assert_no_new_contexts(*allowed: object) -> Iterator[None]:
    """Fail if the block gives a context to any device but the ``allowed`` ones."""
    _registry.read_entry_points()
    expected = _initialized() | {at(locate(spec)) for spec in allowed}
    yield
    new = sorted(map(str, _initialized() - expected))
    _expect(not new, f"new contexts on {', '.join(new)}")


def _run(name: str, suite: object) -> list[str]:
    """Every ``check_`` method, in the order written. Returns their names."""
    checks, failures = [name for name in vars(type(suite)) if name.startswith("check_")], []
    for check in checks:
        try:
            getattr(suite, check)()
        except Exception as error:
            failures.append(f"{check}: {type(error).__name__}: {error}")
    _expect(not failures, "\n  ".join([f"{name} does not conform:", *failures]))
    return checks


def check_runtime(kind: str) -> list[str]:
    """Check the registered runtime of a kind of device. Returns the checks that passed."""
    return _run(f"the runtime {kind!r}", _RuntimeSuite(_availability.runtime_of(device(kind).kind)))


def check_framework(
    framework: str | ModuleType, make: Callable[[], Any] | None = None
) -> list[str]:
    """Check a registered framework against NumPy. Returns the checks that passed.

    ``make()`` returns a new array on the framework's default device, to check its guard with.
    """
    adapter = _registry.framework(framework)
    return _run(f"the framework {adapter.name!r}", _FrameworkSuite(adapter, make))


class _RuntimeSuite:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.before = runtime, self.states(runtime)
        self.devices = [at(Location(runtime.kind, index)) for index in range(len(self.before))]
        self.selects = type(runtime).select is not Runtime.select

    @staticmethod
    def states(runtime: Runtime) -> list[bool]:
        return [runtime.is_initialized(index) for index in range(runtime.count() or 0)]

    def check_names(self) -> None:
        for each in self.devices:
            for name in (each.kind, *self.runtime.aliases):
                _expect(device(f" {name.upper()}:{each.index} ") is each, f"{name} is not {each}")
            _expect(pickle.loads(pickle.dumps(each)) is each, f"{each} does not survive a pickle")

    def check_asking_initializes_nothing(self) -> None:
        for index in range(len(self.devices)):
            _expect(self.runtime.has(index), f"has({index}) contradicts count()")
            self.runtime.describe(index)
        _expect(self.states(self.runtime) == self.before, "a question initialised a device")

    def check_a_missing_device_is_refused(self) -> None:
        index = len(self.devices)
        if self.runtime.kind != CPU.kind:
            try:
                with at(Location(self.runtime.kind, index)):
                    raise AssertionError(f"index {index} was entered, and count() is {index}")
            except DeviceUnavailableError:
                pass

    def check_blocks_nest_and_initialize_nothing(self) -> None:
        first = self.runtime.current()
        for outer in self.devices:
            with outer:
                for inner in self.devices:
                    with inner:
                        self.expect_current(inner.index)
                    self.expect_current(outer.index)
            self.expect_current(first)
        _expect(self.states(self.runtime) == self.before, "an empty block initialised a device")

    def check_blocks_belong_to_their_thread(self) -> None:
        def elsewhere() -> int:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.runtime.current).result()

        first = elsewhere()
        for each in self.devices:
            with each:
                _expect(elsewhere() == first, f"another thread saw {each}")

    def check_activation_initializes_one_device(self) -> None:
        for index, each in enumerate(self.devices):
            expected = self.states(self.runtime)
            expected[index] = True
            with device_guard(each, lazy=False):
                _expect(self.states(self.runtime) == expected, f"activating {each} did otherwise")
            self.runtime.synchronize(index)

    def expect_current(self, index: int | None) -> None:
        found = self.runtime.current()
        _expect(not self.selects or found == index, f"current() is {found}, and not {index}")


class _FrameworkSuite:
    def __init__(self, framework: Framework, make: Callable[[], Any] | None) -> None:
        import numpy

        self.numpy, self.framework, self.make = numpy, framework, make
        self.devices = [
            at(where)
            for where in _availability.locations()
            if where.kind in framework.kinds and not framework.lacks(where.kind)
        ]
        _expect(self.devices, f"{framework.name} has no available device to be checked on")
        self.on_host = _registry.runtimes[home(framework, CPU).kind].host_memory

    def sample(self) -> Any:
        """Twelve floats, aligned well enough for any framework to share."""
        block = self.numpy.zeros(48 + 64, "u1")
        start = -block.ctypes.data % 64
        values = block[start : start + 48].view("f4")
        values[:] = range(12)
        return values

    def expect_same(self, array: Any, expected: Any, what: str) -> None:
        found = to(array, "numpy")
        same = found.dtype == expected.dtype and self.numpy.array_equal(found, expected)
        _expect(same, f"{what}: {expected!r} came back as {found!r}")

    def check_guard_nests_and_initializes_nothing(self) -> None:
        current = self.framework.current
        first = current()
        with assert_no_new_contexts():
            for outer in self.devices:
                with outer:
                    for inner in self.devices:
                        with inner:
                            _expect(current() in (None, locate(inner)), f"{inner} was not entered")
                    _expect(current() in (None, locate(outer)), f"{outer} was not restored")
        _expect(current() == first, f"the device was {first}, and is left as {current()}")

    def check_new_arrays_follow_the_block(self) -> None:
        for each in self.devices if self.make else ():
            with assert_no_new_contexts(each), each:
                found = device_of(self.make and self.make())
            _expect(found is each, f"an array made in a block of {each} is on {found}")

    def check_arrays_and_devices_are_recognised(self) -> None:
        _expect(not self.framework.owns(object), "it owns objects that are not arrays")
        for each in self.devices:
            array = to(self.sample(), self.framework.name, device=each)
            _expect(self.framework.owns(type(array)), "it does not own its own array")
            _expect(device_of(array) is each, f"an array sent to {each} is on {device_of(array)}")
            parsed = self.framework.parse(each.native(self.framework.name))
            _expect(parsed is None or parsed.kind == each.kind, f"{each} is parsed as {parsed}")

    def check_layouts_keep_their_values(self) -> None:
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
        for name, layout in layouts.items():
            self.expect_same(to(layout, self.framework.name), layout, name)

    def check_dtypes_are_kept_or_refused(self) -> None:
        for dtype in ("bool", "int8", "uint8", "int32", "int64", "float16", "float64", "complex64"):
            values = self.sample().astype(dtype)
            try:
                array = to(values, self.framework.name)
            except ExchangeError:
                continue
            self.expect_same(array, values, dtype)

    def check_host_memory_is_shared(self) -> None:
        if self.on_host:
            x = self.sample()
            back = to(to(x, self.framework.name, copy=False), "numpy", copy=False)
            _expect(back.ctypes.data == x.ctypes.data, "copy=False made a copy")

    def check_copies_are_separate(self) -> None:
        x = self.sample()
        shared = to(x, self.framework.name)
        copies = to(x, self.framework.name, copy=True), to(shared, copy=True)
        x[:] = -1
        for each in copies:
            self.expect_same(each, self.sample(), "copy=True, and then a write to the source")

    def check_read_only_memory_stays_so(self) -> None:
        x = self.sample()
        x.flags.writeable = False
        back = to(to(x, self.framework.name), "numpy")
        exposed = back.flags.writeable and self.numpy.shares_memory(back, x)
        _expect(not exposed, "read-only memory can be written to")

    def check_the_source_lives_as_long_as_its_view(self) -> None:
        if self.on_host:
            x = self.sample()
            alive, view = weakref.ref(x.base), to(x, self.framework.name)
            del x
            gc.collect()
            _expect(alive() is not None, "the source was freed under its view")
            del view
            gc.collect()
            _expect(alive() is None, "the source outlived its view")
