"""`benchmark`: its arguments, and the rows that they make."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import nullcontext
from functools import cache, partial
from numbers import Integral
from typing import Any, TypeVar, overload

from .._base import availability
from .._base.availability import as_list
from .._base.errors import shorten
from .._base.locations import GPU, DeviceLike
from .._base.registry import registry
from .._blocks import device as blocks
from .._blocks.device import Device
from .._blocks.stack import local
from .._exchange import to
from .._exchange.leaves import is_array, offers_host_data
from .._exchange.locating import device_of
from . import machine
from .sampling import Function, contents, progress, steps, take_turns
from .timings import FIELDS, Comparison, Timing, key_of  # Version 0.2's pickles look here.

K = TypeVar("K")


@overload
def benchmark(
    fn: Mapping[K, Function],
    *,
    device: DeviceLike | None = None,
    inputs: Function | None = None,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Comparison[K]: ...
@overload
def benchmark(  # type: ignore[overload-overlap]  # A string is a sequence too.
    fn: Function,
    *,
    device: DeviceLike | None = None,
    inputs: Function | None = None,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Timing: ...
@overload
def benchmark(
    fn: Mapping[Any, Function] | Function,
    *,
    device: DeviceLike | Sequence[DeviceLike] | Set[DeviceLike] | None = None,
    over: Mapping[str, Any] | None = None,
    inputs: Function | None = None,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Comparison[Any]: ...
def benchmark(
    fn: Any,
    *,
    device: Any = None,
    over: Mapping[str, Any] | None = None,
    inputs: Function | None = None,
    warmup: int = 3,
    repeat: int | None = None,
    setup: Function | None = None,
) -> Any:
    """Time functions, waiting for every framework's work. It creates no context of its own.

    With ``over`` or ``inputs``, a function whose key starts with a framework's name, in any case,
    gets that framework's arrays, and is skipped on a device that the framework lacks. Off a
    GPU, Numba's arrays are NumPy's.

    Args:
        fn: A function, or a dict of them, which are timed in turn, in rounds.
        device: The device of the block to run in, or a list of devices to compare each function
            on. By default, the thread stays as it is.
        over: Maps names to their values. Each combination is a *case*. A row that fails then has
            its error in the result, and the others go on.
        inputs: It gets a case by keyword, and returns the functions' argument, or a tuple of them.
            Each row gets a copy on its own device, which is not timed. Without it, the functions
            get the case. A copy of a tensor that requires gradients is a leaf that does too.
            A copy is dense and not pinned, and serves all the row's calls. To time another layout,
            or work in place, have the function get its own input, which ``setup`` can renew.
        warmup: How many calls come after the first and are not timed.
        repeat: How many calls to time, each by itself. By default, each row takes about half a
            second, and without ``setup`` a quick function is called many times for each sample.
        setup: It is called without arguments in the block before each call, and is not timed.

    Returns:
        A `Timing` for one function on one device without ``over``, and otherwise a `Comparison`.

    Example:
        >>> import numpy
        >>> ones = lambda n: numpy.ones(n)
        >>> found = devctx.benchmark(numpy.sort, over={"n": [10, 1000]}, inputs=ones, repeat=3)
        >>> for row in found.records():
        ...     print("{function} {device} {n}".format(**row))
        sort cpu 10
        sort cpu 1000
    """
    has_keys = isinstance(fn, Mapping)
    functions = fn if has_keys else {getattr(fn, "__name__", type(fn).__name__): fn}
    is_list = isinstance(device, Iterable) and not isinstance(device, str)
    devices = _resolve(device) if is_list else [None]
    helpers = [each for each in (inputs, setup) if each is not None]
    _check([*functions.values(), *helpers], warmup, repeat)
    cases = _cases(over)
    found: Comparison[Any] = Comparison()
    found._blocks, found._cases = {}, {}

    outer: Any = nullcontext() if is_list or device is None else blocks.device(device)
    with outer, progress(len(cases)) as advance:
        rows = _rows(functions, devices, by_key=has_keys and bool(over or inputs))
        for case in cases:
            made, work = inputs and cache(partial(inputs, **case)), {}
            for name, block, framework, where in rows:
                parts = [name] if has_keys else []
                if is_list:
                    parts.append(block)
                key = key_of([*parts, *case.values()])
                bind = partial(_bind, functions[name], case, made, framework, where)
                work[key] = steps(bind, block or nullcontext(), setup, warmup, repeat or setup)
                found._blocks[key], found._cases[key] = (_name(name), str(where or "")), case
            found |= take_turns(work, repeat, Exception if over else (), advance)

    if not (has_keys or is_list or over):
        return found[()]
    found._notes = machine.describe(machine.facts(each.name for each in registry.frameworks()))
    return found


def _name(named: object) -> str:
    return str(getattr(named, "__name__", named))


def _check(functions: list[Any], warmup: Any, repeat: Any) -> None:
    """Raise for a bad argument before any function has run."""
    for each in functions:
        if not callable(each):
            raise TypeError(
                f"benchmark() takes functions as fn, inputs and setup, not {shorten(each)}"
            )
    for name, count, least in ("warmup", warmup, 0), ("repeat", 1 if repeat is None else repeat, 1):
        if not isinstance(count, Integral) or count < least:
            raise ValueError(f"{name} is a whole number of at least {least}, not {shorten(count)}")


def _resolve(specs: Any) -> list[Any]:
    """Return each device once. A missing one is refused before any function has run."""
    places = dict.fromkeys(map(availability.locate, specs))
    for where in places:
        availability.check(where)
    return list(map(blocks.device_at, places))


def _cases(over: Any) -> list[dict[str, Any]]:
    """Return each combination of the values. An array's items become Python's own numbers.

    A repeated value counts once. Two that differ and would have one key are refused.
    """
    if over is None:
        return [{}]
    if not (isinstance(over, Mapping) and over and all(isinstance(x, str) for x in over)):
        raise TypeError("over is a dict of names and their values, such as {'n': [10, 100]}")
    axes = []
    for name, given in over.items():
        if name in FIELDS.split():
            raise ValueError(f"over cannot have the name {name!r}. Records have these: {FIELDS}")
        values: dict[Any, Any] = {}
        for value in map(_plain, as_list(given)):
            earlier = values.setdefault(key := key_of([value]), value)
            if earlier is not value and (key is not value or repr(earlier) != repr(value)):
                raise ValueError(f"over has two values of {name!r} that pass for {shorten(key)}")
        if not values:
            raise ValueError(f"over has no value for {name!r}")
        axes.append(values.values())
    return [dict(zip(over, values, strict=True)) for values in itertools.product(*axes)]


def _plain(value: Any) -> Any:
    is_scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    return value.item() if is_scalar else value


def _rows(functions: Any, devices: list[Any], by_key: bool) -> list[Any]:
    """Return each row's key and block, and the framework and the device for its inputs.

    A block of None leaves the thread as it is. Outside every block, the inputs have no device.
    """
    rows, here = [], blocks.current_device() if local.stack.innermost() else None
    for key, block in itertools.product(functions, devices):
        framework, where = _framework_of(key) if by_key else None, block or here
        if framework == "numba" and getattr(where, "kind", None) != GPU:
            framework = "numpy"  # Those are the arrays of its CPU target.
        places = [where] if where else blocks.devices()
        if not framework or any(each.supports(framework) for each in places):
            rows.append((key, block, framework, where))
    if not rows:
        raise ValueError(f"no function of {list(functions)} can use any of the devices")
    return rows


def _framework_of(key: object) -> str | None:
    text = _name(key).lower().replace("pytorch", "torch")
    return max(filter(text.startswith, registry.framework_names()), key=len, default=None)


def _bind(
    function: Function, case: dict[str, Any], made: Any, framework: Any, where: Device | None
) -> Function:
    """Return a row's function with its own arguments."""
    if not made:
        return partial(function, **case) if case else function
    arguments = made() if type(made()) is tuple else (made(),)
    moved = to({"inputs": arguments}, framework, device=where, copy=True, detach=True)
    # Each copy is a leaf of its own, so that a backward pass does not go on to the original.
    for old, new in zip(contents(arguments), contents(moved["inputs"]), strict=False):
        if getattr(old, "requires_grad", None) is True and hasattr(new, "requires_grad"):
            new.requires_grad = True
    own = list(moved["inputs"])
    for n, x in enumerate(arguments):
        if offers_host_data(x) and not is_array(x):  # A table or an image stays one if it can.
            if own[n] is x or (framework is None and device_of(own[n]) == "cpu"):
                own[n] = copy.deepcopy(x)
    return partial(function, *own)
