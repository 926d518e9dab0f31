"""What to tell a user who has given something that names no device."""

from __future__ import annotations

import re

from .errors import shorten, suggest
from .locations import GPU
from .registry import registry
from .spelling import RESOLVED_ON_ENTRY


def on(spec: object) -> str:
    """Return the whole message."""
    if type(spec) is int:
        return f"{shorten(spec)} is not the index of a GPU, such as 0. The CPU is 'cpu'."
    advice = " Give a string such as 'cuda:0', a GPU's index, or a framework's device object."
    if isinstance(spec, str):
        advice = _on_text(spec.strip().lower()[:40])
    elif hasattr(spec, "__dlpack__"):
        advice = " For an array's device, use devctx.device_of(array)."
    return f"{shorten(spec)} does not name a device.{advice}"


def _on_text(text: str) -> str:
    """A suggestion for a misspelt kind keeps any index that the text had."""
    if re.fullmatch(r"(\w+:)?-[0-9]+", text):
        return " No GPU has a negative index; the CPU is 'cpu'."
    if re.search(r"\w *, *\w", text):
        return " A block has one device; open a block for each."
    kinds = [*registry.kinds(), *RESOLVED_ON_ENTRY]
    word, number = re.sub("[^a-z_]", "", text), re.search("[0-9]{1,6}", text)
    if number and word not in RESOLVED_ON_ENTRY:
        nearest = suggest(word or GPU, registry.kinds(), f":{int(number[0])}")
    else:
        nearest = suggest(word, kinds)
    return (
        f"{nearest} Write kind or kind:index; "
        f"the kinds are {', '.join(kinds)}.{registry.entry_points.faults()}"
    )
