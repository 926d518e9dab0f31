"""`benchmark`: timing that waits for every framework's work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import nullcontext
from numbers import Integral
from typing import Any, TypeVar, overload

from .._base import availability
from .._base.errors import shorten
from .._base.locations import DeviceLike
from .._blocks import device as blocks
from .._blocks.device import Device
from .sampling import Sampler
from .timings import Comparison, Timing  # Version 0.2's pickles look for Timing here.

K = TypeVar("K")
Function = Callable[[], object]
Devices = Sequence[DeviceLike] | Set[DeviceLike]

#: Without ``repeat``, the seconds that each function is sampled for, and the bounds on its samples.
_BUDGET = 0.5
_FEWEST, _MOST = 5, 200


@overload
def benchmark(
    fn: Mapping[K, Function],
    *,
    device: DeviceLike | None = None,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Comparison[K]: ...
@overload
def benchmark(  # type: ignore[overload-overlap]  # A string is a sequence too.
    fn: Function,
    *,
    device: DeviceLike | None = None,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Timing: ...
@overload
def benchmark(
    fn: Mapping[Any, Function] | Function,
    *,
    device: Devices,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Comparison[Any]: ...
def benchmark(
    fn: Any,
    *,
    device: Any = None,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Any:
    """Time ``fn()``, waiting for every framework's work. It creates no context of its own.

    Args:
        fn: A function without arguments, or a dict of them, which are timed in turn, in rounds.
        device: The device of the block to run in, or a list of devices to compare each function
            on. By default, the thread stays as it is.
        warmup: How many calls come after the first and are not timed.
        repeat: How many calls to time, each by itself. By default, sampling takes about half a
            second, and a quick function is called many times for each sample.
        setup: It is called in the block before each call, and is not timed.

    Returns:
        A `Timing` for one function on one device, and otherwise a `Comparison`.

    Example:
        >>> import numpy
        >>> timing = devctx.benchmark(lambda: numpy.ones(1000), device="cpu", repeat=20)
        >>> len(timing.times), timing.device, timing.peak_memory
        (20, 'cpu', None)
    """
    has_keys = isinstance(fn, Mapping)
    if has_keys:
        functions = dict(fn)
    else:
        functions = {getattr(fn, "__name__", type(fn).__name__): fn}
    _check(functions, warmup, repeat, setup)

    if isinstance(device, (Sequence, Set)) and not isinstance(device, (str, bytes)):
        devices = _resolve(device)
        pairs = [(name, each) for name in functions for each in devices]
        samplers = [Sampler(functions[name], each, setup, warmup) for name, each in pairs]
        keys: list[Any] = list(pairs) if has_keys else list(devices)
        comparison = Comparison(zip(keys, _sample(samplers, repeat), strict=True))
        labels = [(str(name), str(each)) for name, each in pairs]
        comparison._blocks = dict(zip(keys, labels, strict=True))
        return comparison

    with nullcontext() if device is None else blocks.device(device):
        samplers = [Sampler(each, nullcontext(), setup, warmup) for each in functions.values()]
        timings = _sample(samplers, repeat)
    if has_keys:
        return Comparison(zip(functions, timings, strict=True))
    return timings[0]


def _check(functions: dict[Any, Any], warmup: Any, repeat: Any, setup: Any) -> None:
    """Raise for a bad argument before any function has run."""
    if not functions:
        raise ValueError("benchmark() was given no function")
    for each in functions.values():
        if not callable(each):
            raise TypeError(f"benchmark() takes a function or a dict of them, not {shorten(each)}")
    if not _is_whole(warmup) or warmup < 0:
        raise ValueError(f"warmup is a whole number of at least 0, not {shorten(warmup)}")
    if repeat is not None and (not _is_whole(repeat) or repeat < 1):
        raise ValueError(f"repeat is a whole number of at least 1, not {shorten(repeat)}")
    if setup is not None and not callable(setup):
        raise TypeError(f"setup is a function without arguments, not {shorten(setup)}")


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _resolve(specs: Devices) -> list[Device]:
    """Return each device once. A missing one is refused before any function has run."""
    if not specs:
        raise ValueError("benchmark() was given an empty list of devices")
    places = dict.fromkeys(map(availability.locate, specs))
    for where in places:
        availability.check(where)
    return list(map(blocks.device_at, places))


def _sample(samplers: list[Sampler], repeat: int | None) -> list[Timing]:
    """The functions take turns, so that a change in the machine's speed falls on all alike."""
    if repeat is None:
        each_round = sum(sampler.calibrate() for sampler in samplers)
        repeat = max(_FEWEST, min(_MOST, int(_BUDGET * len(samplers) / each_round)))
    order = list(samplers)
    for _ in range(repeat):
        for sampler in order:
            sampler.sample()
        order.reverse()  # None of them always has the same place.
    return [sampler.timing() for sampler in samplers]
