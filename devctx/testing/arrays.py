"""The checks of a framework's arrays. Each hands NumPy's to the framework, and takes them back."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import numpy

from .._base.errors import ExchangeError
from .._base.framework import Framework
from .._base.locations import CPU
from .._base.registry import registry
from .._blocks.device import Device
from .._exchange import to
from .._exchange.locating import device_of
from .._exchange.places import landing_place
from .assertions import NotTried, expect

Devices = list[Device]


def _sample() -> Any:
    """Twelve floats, aligned well enough for any framework to share."""
    block = numpy.zeros(48 + 64, "u1")
    start = -block.ctypes.data % 64
    values = block[start : start + 48].view("f4")
    values[:] = range(12)
    return values


def _expect_same(array: Any, expected: Any, what: str) -> None:
    """Fail unless the array comes back to NumPy with these values and this dtype."""
    found = to(array, "numpy")
    same = found.dtype == expected.dtype and numpy.array_equal(found, expected)
    expect(same, f"{what}: {expected!r} came back as {found!r}")


def check_arrays_and_devices_are_recognised(framework: Framework, devices: Devices) -> None:
    """``owns``, ``locate`` and ``parse`` have to know its own objects, and no others."""
    expect(not framework.owns(object), "it owns objects that are not arrays")
    for each in devices:
        array = to(_sample(), framework.name, device=each)
        expect(framework.owns(type(array)), "it does not own its own array")
        expect(device_of(array) is each, f"an array that was sent to {each} is not there")
        parsed = framework.parse(each.native(framework.name))
        expect(parsed is None or parsed.kind == each.kind, f"{each} is parsed as {parsed}")


def check_layouts_keep_their_values(framework: Framework, _: Devices) -> None:
    """Every layout has to arrive. If the framework has no 0-d arrays, set has_0d = False."""
    x = _sample()
    layouts = {
        "contiguous": x,
        "transposed": x.reshape(3, 4).T,
        "stepped": x[::2],
        "reversed": x[::-1],
        "offset": x[1:],
        "broadcast": numpy.broadcast_to(x, (2, 12)),
        "empty": x[:0],
    }
    if framework.has_0d:
        layouts["0-d"] = x[3, ...]
    for name, layout in layouts.items():
        _expect_same(to(layout, framework.name), layout, name)


def check_dtypes_are_kept_or_refused(framework: Framework, _: Devices) -> None:
    """A dtype may be refused, but not narrowed or changed in silence."""
    for dtype in ("bool", "int8", "uint8", "int32", "int64", "float16", "float64", "complex64"):
        values = _sample().astype(dtype)
        try:
            array = to(values, framework.name)
        except ExchangeError:
            continue
        _expect_same(array, values, dtype)


def check_host_memory_is_shared(framework: Framework, _: Devices) -> None:
    """A view has to hold its source until it is dropped. To copy, set can_share = False."""
    if not registry.runtimes[landing_place(framework, CPU).kind].host_memory:
        raise NotTried("it has no arrays on the host")
    x = _sample()
    array = to(x, framework.name, copy=False if framework.can_share else None)
    x[0] = 1
    is_shared = to(array, "numpy")[0] == 1
    expect(is_shared == framework.can_share, "can_share does not say whether a write shows")
    source = weakref.ref(x.base)
    del x
    gc.collect()
    expect(source() is not None or not is_shared, "the source was freed under its view")
    del array
    gc.collect()
    expect(source() is None, "the source outlived its view")


def check_copies_are_separate(framework: Framework, _: Devices) -> None:
    """A copy may not show a later write to its source."""
    x = _sample()
    shared = to(x, framework.name)
    copies = to(x, framework.name, copy=True), to(shared, copy=True)
    x[:] = -1
    for each in copies:
        _expect_same(each, _sample(), "copy=True")


def check_read_only_memory_stays_so(framework: Framework, _: Devices) -> None:
    """A round trip may not give a writable view of memory that was read-only."""
    x = _sample()
    x.flags.writeable = False
    back = to(to(x, framework.name), "numpy")
    expect(not (back.flags.writeable and numpy.shares_memory(back, x)), "it can be written to")
