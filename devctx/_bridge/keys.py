"""The strings that stand for bridges in a compiled graph, which cannot hold a function.

An exported program takes them to other processes. A key has the function's name, a checksum of its
code, and the bridge's place in the order in which they were made.
"""

from __future__ import annotations

import io
import itertools
import pickle
import weakref
import zlib
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from .._base.errors import DevctxError
from .._exchange.leaves import ATOMS

if TYPE_CHECKING:
    from .bridge import Bridge

_numbers = itertools.count()
_bridges: weakref.WeakValueDictionary[str, Bridge] = weakref.WeakValueDictionary()
#: The keys that have been exported or loaded, with their bridges. A graph can outlive all else.
_used: dict[str, Bridge] = {}


def register(bridge: Bridge) -> str:
    code = _describe(getattr(bridge.fn, "__code__", None))
    key = f"{bridge.__name__}#{zlib.crc32(code.encode())}#{next(_numbers)}"
    _bridges[key] = bridge
    return key


def _describe(code: object) -> str:
    if not isinstance(code, CodeType):
        return ""
    return repr((code.co_code, code.co_names, [x for x in code.co_consts if type(x) in ATOMS]))


def for_export(key: str) -> str:
    """Add a checksum of what the function holds, if only the order tells it from another."""
    start = key.rpartition("#")[0]
    if sum(other.startswith(f"{start}#") for other in list(_bridges)) == 1:
        return key
    bridge = _bridges[key]
    key = f"{key}@{_contents(bridge) or 'unknown'}"
    _used[key] = bridge
    return key


def find(key: str) -> Bridge:
    if key not in _used:
        plain, _, contents = key.partition("@")
        bridge = _bridges.get(plain)
        if bridge is None or (contents and contents != _contents(bridge)):
            raise DevctxError(
                f"this program calls a bridge to {key.partition('#')[0]} that does not exist. "
                "Before you load an exported program, make the same bridges in the same order. "
                "Those whose functions have one name and code need the same values in them too."
            )
        _used[key] = bridge
    return _used[key]


class _Describing(pickle.Pickler):
    """It writes a closure's values, and its output is never read back."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, ModuleType):
            return str, (x.__name__,)
        if isinstance(x, FunctionType) and "<" in x.__qualname__:
            values = [cell.cell_contents for cell in x.__closure__ or ()]
            return str, (_describe(x.__code__),), (values, x.__defaults__, x.__kwdefaults__)
        return NotImplemented


def _contents(bridge: Bridge) -> str | None:
    stored = io.BytesIO()
    try:
        _Describing(stored).dump((bridge.fn, bridge.backward, bridge.adjoint))
    except Exception:
        return None
    return str(zlib.crc32(stored.getbuffer()))
