"""Telling what an object is, from its type and its protocols, without reading its data."""

from __future__ import annotations

from .._base.framework import Framework
from .._base.registry import registry

#: Types that neither are arrays nor hold any.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})
_HOST_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


def has(x: object, name: str) -> bool:
    """As `hasattr`, also for an object whose ``__getattr__`` raises the likes of `KeyError`."""
    try:
        return hasattr(x, name)
    except LookupError:
        return False


def is_array(x: object) -> bool:
    """Whether it is a framework's array, or offers DLPack or the CUDA array interface."""
    if registry.owner(type(x)):
        return True
    if isinstance(x, type):
        return False
    if has(x, "__dlpack__"):
        return not is_scalar(type(x))
    try:
        return isinstance(x.__cuda_array_interface__, dict)  # type: ignore[attr-defined]
    except Exception:  # A column of text, for one, has a property that raises.
        return False


@registry.cached
def is_scalar(cls: type) -> bool:
    """Whether a class is one of Python's or a framework's scalars, which count as labels."""
    if issubclass(cls, tuple(ATOMS)) or hasattr(cls, "as_py"):  # Arrow's have that.
        return True
    return any(framework._is_scalar(cls) for framework in registry.frameworks())


def has_host_protocol(x: object) -> bool:
    """Whether an object or a class has one of NumPy's array protocols."""
    return any(has(x, name) for name in _HOST_PROTOCOLS)


def offers_host_data(x: object) -> bool:
    """Whether NumPy can be asked to read it, as it can a column, a table or a buffer."""
    try:
        memoryview(x).release()  # type: ignore[arg-type]
        return True
    except (TypeError, ValueError):
        return not isinstance(x, type) and has_host_protocol(x)


def sparse_owner(x: object) -> Framework | None:
    """The framework that knows ``x`` as a sparse matrix."""
    for framework in registry.frameworks():
        if framework.is_sparse(x):
            return framework
    return None
