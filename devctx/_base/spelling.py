"""From whatever names a device to its `Location`, and back to text."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .errors import InvalidDeviceError, shorten, suggest
from .locations import ANY, GPU, Location
from .plugins import RESOLVED_ON_ENTRY
from .registry import registry

_MAX_DIGITS = 6
#: What TensorFlow writes before a device's kind.
_PATHS = ("/job:localhost/replica:0/task:0/device:", "/physical_device:", "/device:", "/")


def parse(spec: object) -> Location:
    """The location that a string, a GPU's index or a framework's device object names."""
    if isinstance(spec, str):
        return _parse_text(spec)
    import numbers

    if isinstance(spec, numbers.Integral) and not isinstance(spec, bool):
        if 0 <= int(spec) < 10**_MAX_DIGITS:
            return Location(GPU, int(spec))
        raise InvalidDeviceError(
            f"{shorten(int(spec))} is not the index of a GPU, such as 0. The CPU is 'cpu'."
        )
    if where := _parse_object(spec):
        # As text, the kind is checked, and gets its default index.
        if where.index == ANY:
            return _parse_text(where.kind)
        return _parse_text(f"{where.kind}:{where.index}")
    advice = "Give a string such as 'cuda:0', a GPU's index, or a framework's device object."
    if hasattr(spec, "__dlpack__"):
        advice = "For an array's device, use devctx.device_of(array)."
    raise InvalidDeviceError(f"{shorten(spec)} does not name a device. {advice}")


def _parse_object(spec: object) -> Location | None:
    """Ask each imported framework whether this is one of its device objects."""
    for _ in range(2):  # The second time is with all plug-ins loaded.
        for framework in registry.frameworks():
            if where := framework.parse(spec):
                return where
        registry.entry_points.load_all()
    return None


def _parse_text(spec: str) -> Location:
    """Case, outer spaces and TensorFlow's prefixes do not count."""
    text = spec.strip().lower()
    text = next((text.removeprefix(path) for path in _PATHS if text.startswith(path)), text)
    name, colon, index = text.partition(":")
    if name in RESOLVED_ON_ENTRY and not colon:
        return Location(name, ANY)
    if _is_index(spec.strip()):
        return Location(GPU, int(text))
    if "-" in text and (found := registry.gpu.index_of(text)) is not None:
        return Location(GPU, found)
    if (not colon or _is_index(index)) and (runtime := registry.runtime(name)):
        return Location(runtime.kind, int(index) if colon else runtime.default_index)
    raise InvalidDeviceError(f"{shorten(spec)} does not name a device.{_advice(text[:40])}")


def _is_index(text: str) -> bool:
    """Whether a text is a plain number. `str.isdigit` alone would also accept a superscript."""
    return text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS


def _advice(text: str) -> str:
    """Return sentences on what to write in place of a text that names no device."""
    if re.fullmatch(r"(\w+:)?-[0-9]+", text):
        return " No GPU has a negative index; the CPU is 'cpu'."
    if re.search(r"\w *, *\w", text):
        return " A block has one device; open a block for each."
    kinds = [*registry.kinds(), *RESOLVED_ON_ENTRY]
    return (
        f"{_nearest(text, kinds)} Write kind or kind:index; "
        f"the kinds are {', '.join(kinds)}.{registry.entry_points.faults()}"
    )


def _nearest(text: str, kinds: Iterable[str]) -> str:
    """Return a suggestion for a misspelt device, which keeps any index that the text had."""
    word = re.sub("[^a-z_]", "", text).strip("_")
    number = re.search("[0-9]{1,6}", text)
    if number and word not in RESOLVED_ON_ENTRY:
        return suggest(word or GPU, registry.kinds(), f":{int(number[0])}")
    return suggest(word, kinds)


def spell(where: Location) -> str:
    """The one way in which devctx writes a location."""
    if where.index == ANY or (where.index == 0 and registry.runtimes[where.kind].bare):
        return where.kind
    return f"{where.kind}:{where.index}"
