"""NumPy: host memory in any layout, and the one framework with a read-only flag."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy

from ..._base.buffer import Buffer, dtype_name
from ..._base.capabilities import CAPSULE, RandomState, Shortcut
from ..._base.errors import CopyNeeded, ExchangeError
from ..._base.framework import HostFramework
from ..._base.loading import part
from ..._base.locations import CPU, Location, Stream
from . import dtypes

if TYPE_CHECKING:
    from ..._base.sparse import SparseFormats


class Adapter(HostFramework):
    """NumPy as a framework. It also reads other host data, and makes the checked casts."""

    api_version = 1
    name = module = "numpy"
    kinds = {"cpu": "cpu"}
    keeps_readonly = _resizable = _checks_imports = True

    def owns(self, cls: type) -> bool:
        return issubclass(cls, numpy.ndarray)

    def _is_scalar(self, cls: type) -> bool:
        return issubclass(cls, numpy.generic)  # These have `__dlpack__` from NumPy 2.6.

    def _is_label(self, array: Any) -> bool:
        return _holds_labels(array.dtype)

    def is_sparse(self, x: object) -> bool:
        """SciPy need not be installed, and no matrix can exist until somebody has imported it."""
        if type(x) is numpy.ndarray or "scipy.sparse" not in sys.modules:
            return False
        return bool(sys.modules["scipy.sparse"].issparse(x))

    def sparse(self) -> SparseFormats:
        return part("_adapters.numpy.sparse").Scipy()  # type: ignore[no-any-return]

    def _view_key(self, array: Any) -> Hashable:
        return array.__array_interface__["data"], array.shape, array.strides, array.dtype

    def locate(self, array: Any) -> Location:
        return CPU

    def native(self, where: Location) -> Any:
        return "cpu"

    def current(self) -> Location:
        return CPU

    def export(self, array: Any, consumer: Stream | None) -> Buffer:
        """Use the array interface, since DLPack refuses ml_dtypes' types and odd strides."""
        if "numpy.ma" in sys.modules and isinstance(array, numpy.ma.MaskedArray):
            raise ExchangeError(
                "a masked array would lose its mask. Hand over array.filled(value), "
                "or array.data and numpy.ma.getmaskarray(array) separately."
            )
        # Describe a view of our own: the caller may still change its array's shape in place.
        view = numpy.ndarray.view(array, numpy.ndarray)
        pointer, readonly = view.__array_interface__["data"]
        buffer = Buffer(
            pointer, view.shape, view.strides, dtype_name(view.dtype), owner=view, readonly=readonly
        )
        if not view.dtype.isnative:
            raise CopyNeeded("its bytes are not in this machine's order")
        return buffer

    def wrap(self, buffer: Buffer, where: Location) -> Any:
        return buffer.raw().view(dtypes.named(buffer.dtype, self.name))

    def take(self, buffer: Buffer) -> Any:
        owner: Any = buffer.owner
        layout = buffer.shape, buffer.strides, dtypes.named(buffer.dtype, self.name)
        if type(owner) is numpy.ndarray and (owner.shape, owner.strides, owner.dtype) == layout:
            return owner
        return self.wrap(buffer, CPU).copy("K")

    def copy(self, array: Any, where: Location) -> Any:
        return array.copy(order="K")

    def _normalize(self, array: Any) -> Any:
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def can_cast(self, old: str, new: str, where: Location) -> bool:
        return dtypes.exists(old) and dtypes.exists(new)

    def cast_array(self, array: Any, dtype: str) -> Any:
        return part("_adapters.numpy.values").cast(array, dtype)

    def cast_checked(self, array: Any, dtype: str, *, exact: bool) -> Any:
        return part("_adapters.numpy.values").cast_checked(array, dtype, exact)

    def view_of(self, data: object, *, copy: bool | None) -> Any:
        return part("_adapters.numpy.values").view_of(data, copy)

    def random_state(self, where: Location) -> RandomState:
        state = numpy.random.get_state(legacy=False)
        return RandomState(pickle.dumps(state), lambda: numpy.random.set_state(state))

    def adopt(self, result: Any) -> Any:
        """A reduction gives one of NumPy's scalars, where other frameworks give a 0-d array."""
        if not isinstance(result, numpy.generic):
            return result
        return numpy.asarray(result)

    def _protect(self, array: Any) -> Any:
        """A read-only view is enough, so nothing is copied. A sparse matrix has no such view."""
        if self.is_sparse(array):
            return array.copy()
        view = array.view()
        view.setflags(False)
        return view

    def _copy_narrow(self, array: Any, source: Any, where: Location) -> Any:
        is_narrow = source.name == "jax" and dtypes.is_narrow(array.dtype)
        return numpy.array(array) if is_narrow else None

    def exporter(self, form: str) -> Shortcut | None:
        return _plain_capsule if form == CAPSULE else None


def _holds_labels(dtype: Any) -> bool:
    """Whether a dtype, or any field of it, is of text, objects, dates or durations."""
    if dtype.names:  # It is a table.
        return any(_holds_labels(dtype[name].base) for name in dtype.names)
    return dtype.kind in "USTOMm"


def _plain_capsule(array: Any) -> Any:
    """The shortcut to a capsule, for a dense, aligned and writable array of a plain dtype."""
    plain = type(array) is numpy.ndarray and array.dtype in dtypes.PLAIN and array.flags.behaved
    # An axis of length one may have any stride, a negative one too.
    if plain and array.flags.forc and min(array.strides, default=0) >= 0:
        # To NumPy, a complex number need only be aligned as its parts are.
        if array.dtype.kind != "c" or not array.ctypes.data % array.itemsize:
            return array.__dlpack__()
    return None
