"""From whatever names a device to its `Location`, and back to text."""

from __future__ import annotations

import numbers

from .errors import InvalidDeviceError
from .loading import part
from .locations import ANY, GPU, Location
from .registry import registry

RESOLVED_ON_ENTRY = "auto", "local", "free"
#: What TensorFlow writes before a device's kind.
_PATHS = "/job:localhost/replica:0/task:0/device:", "/physical_device:", "/device:", "/"
#: By type and value, the names whose spelling has been checked.
_parsed: dict[tuple[type, object], Location] = {}


def parse(spec: object) -> Location:
    """The location that a string, a GPU's index or a framework's device object names.

    A name is parsed once and then looked up, since `to` asks for every hand-over.
    """
    try:
        return _parsed[type(spec), spec]
    except (KeyError, TypeError):
        where = None
    if isinstance(spec, str):
        where = _parse_text(spec.strip().lower())
    elif not isinstance(spec, numbers.Integral):
        where = _parse_object(spec)
    elif not isinstance(spec, bool) and 0 <= int(spec) < 10**6:
        where = Location(GPU, int(spec))
    if where is None:
        raise InvalidDeviceError(part("_base.advice").on(spec))
    # An object that is hashed by its identity may be mutable, and only a UUID has a hyphen.
    by_value = type(spec).__hash__ not in (None, object.__hash__)
    if by_value and len(_parsed) < 1024 and "-" not in str(spec):
        _parsed[type(spec), spec] = where
    return where


def _parse_object(spec: object) -> Location | None:
    """Ask each imported framework whether this is one of its device objects."""
    for _ in range(2):  # The second time is with all plug-ins loaded.
        for framework in registry.frameworks():
            if where := framework.parse(spec):
                # As text, the kind is checked, and gets its default index.
                return parse(where.kind if where.index == ANY else f"{where.kind}:{where.index}")
        registry.entry_points.load_all()
    return None


def _parse_text(text: str) -> Location | None:
    if is_index(text):
        return Location(GPU, int(text))
    text = next((text.removeprefix(path) for path in _PATHS if text.startswith(path)), text)
    if text in RESOLVED_ON_ENTRY:
        return Location(text, ANY)
    name, colon, index = text.partition(":")
    if "-" in text and (found := part("_cuda.choosing").by_uuid(text)):
        return found  # type: ignore[no-any-return]
    if (not colon or is_index(index)) and (runtime := registry.runtime(name)):
        return Location(runtime.kind, int(index) if colon else runtime.default_index)
    return None


def is_index(text: str) -> bool:
    """Whether a text is a plain number. `str.isdigit` alone would also accept a superscript."""
    return text.isascii() and text.isdigit() and len(text) <= 6


def spell(where: Location) -> str:
    """The one way in which devctx writes a location."""
    if where.index == ANY or (where.index == 0 and registry.runtimes[where.kind].bare):
        return where.kind
    return f"{where.kind}:{where.index}"
