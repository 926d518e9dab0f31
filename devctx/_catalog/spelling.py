"""From whatever names a device to its `Location`, and back to text. No device is looked at."""

from __future__ import annotations

from . import _registry
from ._errors import InvalidDeviceError, shorten, suggest
from ._interfaces import ANY, Location
from ._plugins import RESOLVED_ON_ENTRY

_MAX_DIGITS = 6


def parse(spec: object) -> Location:
    if isinstance(spec, str):
        return _parse_text(spec)
    import numbers

    if isinstance(spec, numbers.Integral) and not isinstance(spec, bool):
        if 0 <= int(spec) < 10**_MAX_DIGITS:
            return Location("cuda", int(spec))
        raise InvalidDeviceError(f"{shorten(int(spec))} is not the index of a GPU, such as 0.")
    if where := _parse_object(spec):
        return _parse_text(where.kind if where.index == ANY else f"{where.kind}:{where.index}")
    is_array = hasattr(spec, "__dlpack__")
    raise InvalidDeviceError(
        f"{shorten(spec)} does not name a device. "
        + (
            "For an array's device, use devctx.device_of(array)."
            if is_array
            else "Give a string such as 'cuda:0', a GPU's index, or a framework's device object."
        )
    )


def _parse_object(spec: object) -> Location | None:
    for _ in range(2):
        for framework in _registry.loaded():
            if where := framework.parse(spec):
                return where
        _registry.read_entry_points()
    return None


def _parse_text(spec: str) -> Location:
    text = spec.strip().lower()
    name, colon, index = text.partition(":")
    if name in RESOLVED_ON_ENTRY and not colon:
        return Location(name, ANY)
    if not colon or (index.isascii() and index.isdigit() and len(index) <= _MAX_DIGITS):
        runtime = _registry.runtime(name)
        if runtime:
            return Location(runtime.kind, int(index) if colon else runtime.default_index)
    raise InvalidDeviceError(
        f"{shorten(spec)} does not name a device.{_nearest(text[:40])} Write kind or kind:index; "
        f"the kinds are {', '.join([*_registry.runtimes, *RESOLVED_ON_ENTRY])}.{_registry.faults()}"
    )


def _nearest(text: str) -> str:
    import re

    word = re.sub("[^a-z_]", "", text).strip("_")
    number = re.search("[0-9]{1,6}", text)
    if number and word not in RESOLVED_ON_ENTRY:
        return suggest(word or "cuda", _registry.runtimes, f":{int(number[0])}")
    return suggest(word, [*_registry.runtimes, *RESOLVED_ON_ENTRY])


def spell(where: Location) -> str:
    if where.index == ANY or (where.index == 0 and _registry.runtimes[where.kind].bare):
        return where.kind
    return f"{where.kind}:{where.index}"
