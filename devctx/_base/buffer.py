"""A description of strided memory, which can be read from and written to a DLPack capsule.

Every hand-over that is not trivially safe passes through a `Buffer`, so that a layout is
checked before a framework sees it: several abort the process on one that they do not expect.
torch 2.12 does for a negative stride: https://github.com/pytorch/pytorch/issues/188023
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from .errors import CopyNeeded, ExchangeError
from .loading import load, part

#: DLPack's device type and index for the host.
HOST = (1, 0)
#: DLPack's types for pinned and managed memory, with the plain type that can address each.
_PINNED_OR_MANAGED = {3: 1, 11: 1, 13: 2}
#: DLPack's types for OpenCL, Vulkan, Metal and WebGPU, whose ``data`` is a handle, and no address.
_WITH_HANDLES = (4, 7, 8, 15)
#: The strictest alignment that a framework asks for on the host.
_ALIGNMENT = 64
#: The flags of a versioned capsule.
_READ_ONLY, _COPIED = 1, 2

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
#: DLPack's type code and width in bits, by the name that NumPy or ml_dtypes gives the type.
DTYPES: dict[str, tuple[int, int]] = {
    "bool": (6, 8),
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    "bfloat16": (4, 16),
    **{f"float8_{name}": (code, 8) for code, name in enumerate(_FLOAT8, 7)},
}
_NAMES = {code: name for name, code in DTYPES.items()}
#: The types that NumPy has by itself.
PLAIN_DTYPES = tuple(x for x in DTYPES if not x.startswith(("bfloat", "float8", "complex32")))


class Buffer:
    """Strided memory and whatever keeps it alive. It is a DLPack producer itself.

    Describing memory creates no context.

    Args:
        pointer: The address of the first element.
        shape: The length of each axis.
        strides: The step along each axis in bytes, or None for C order.
        dtype: NumPy's or ml_dtypes' name for the type, such as ``"bfloat16"``.
        owner: An object that keeps the memory alive.
        device: DLPack's pair of device type and index.
        readonly: Whether the memory must not be written to, or None if nobody can say.

    Example:
        >>> import numpy
        >>> buffer = devctx.Buffer.from_dlpack(numpy.ones((2, 3), "float32"))
        >>> buffer.dtype, buffer.strides
        ('float32', (12, 4))
    """

    dtype = ""
    readonly: bool | None = False
    #: The object that this was exported from, if it was.
    producer: Any = None
    #: Given a stream as DLPack numbers them, has it wait until the memory holds its values.
    make_ready: Callable[[int | None], object] | None = None
    #: Set on what a framework's ``wrap`` gets. Its capsules are then not marked read-only, since
    #: devctx has seen to it that nothing is written, or copies the result.
    for_adapter = False
    #: On a device whose memory is known by an opaque handle, how far ``pointer`` is past it.
    handle_offset = 0

    def __init__(
        self,
        pointer: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: str,
        *,
        owner: object,
        device: tuple[int, int] = HOST,
        readonly: bool | None = False,
    ) -> None:
        if dtype not in DTYPES:
            raise ExchangeError(
                f"dtype {dtype} cannot be handed to another framework. "
                "Cast the array to a boolean, integer, floating-point or complex dtype first."
            )
        self.pointer, self.shape, self.dtype, self.device = pointer, shape, dtype, device
        self.owner, self.readonly = owner, readonly
        self.itemsize, self.size = DTYPES[dtype][1] // 8, math.prod(shape)
        if strides is None or not self.size:
            strides = self._compact_strides()
        elif 1 in shape:
            # A stride that is never stepped along may hold anything, and producers differ:
            # https://github.com/pytorch/pytorch/issues/99803
            both = zip(shape, strides, self._compact_strides(), strict=True)
            strides = tuple([given if n > 1 else compact for n, given, compact in both])
        self.strides = strides

    @classmethod
    def from_dlpack(cls, producer: Any, **options: Any) -> Buffer:
        """Describe any DLPack producer. ``options`` go to its ``__dlpack__``."""
        try:
            try:
                capsule = producer.__dlpack__(max_version=(1, 1), **options)
            except TypeError:  # It speaks the protocol from before version 1.
                capsule = producer.__dlpack__(**options)
        except MemoryError:
            raise
        except Exception as error:
            raise ExchangeError(
                f"this {type(producer).__name__} cannot be exported through DLPack: {error}"
            ) from error
        tensor, readonly = part("_base.dlpack").read(capsule)
        dtype, ndim = _NAMES.get((tensor.code, tensor.bits)), tensor.ndim
        if tensor.lanes != 1 or not dtype:
            raise ExchangeError(
                f"DLPack dtype {tensor.code} with {tensor.lanes} x {tensor.bits} bits cannot be "
                "handed to another framework. Cast the array to a dtype of whole bytes first."
            )
        strides = None
        if steps := tensor.strides:
            # CuPy 14 divides a negative stride as unsigned. Wrapping at 64 bits restores the sign:
            # https://github.com/cupy/cupy/issues/10172
            size = tensor.bits // 8
            strides = tuple([(step * size + 2**63) % 2**64 - 2**63 for step in steps[:ndim]])
        buffer = cls(
            (tensor.data or 0) + tensor.byte_offset,
            tuple(tensor.shape[:ndim]),
            strides,
            dtype,
            owner=(capsule, producer),  # A capsule that nobody consumes calls the deleter itself.
            device=(plain_device_type(tensor.device_type), tensor.device_id),
            readonly=readonly,
        )
        if tensor.device_type in _WITH_HANDLES:
            buffer.handle_offset = tensor.byte_offset
        buffer.producer = producer
        if buffer.device != HOST:
            buffer.make_ready = lambda stream: producer.__dlpack__(stream=stream)
        return buffer

    def _compact_strides(self) -> tuple[int, ...]:
        """Return the strides that the shape has in C order, without gaps."""
        strides, step = [], self.itemsize
        for length in reversed(self.shape):
            strides.append(step)
            step *= length or 1
        return tuple(reversed(strides))

    @property
    def c_ordered(self) -> bool:
        return self.strides == self._compact_strides()

    @property
    def span(self) -> range:
        """The addresses from the lowest byte to the highest."""
        if not self.size:
            return range(0)
        low, high = self.pointer, self.pointer + self.itemsize
        for length, step in zip(self.shape, self.strides):  # noqa: B905
            if step < 0:
                low += (length - 1) * step
            else:
                high += (length - 1) * step
        return range(low, high)

    def require(self, *, forward: bool = True, dense: bool = False, alignment: int = 0) -> None:
        """Raise `CopyNeeded` unless the memory is aligned and is laid out as asked.

        ``forward`` rules out negative strides, and ``dense`` rules out gaps and overlaps.
        """
        if not self.size:
            return
        alignment = alignment or self.itemsize
        for step in self.strides:
            if forward and step < 0:
                raise CopyNeeded("it has a negative stride")
            if step % self.itemsize:
                raise CopyNeeded("its strides are not whole elements")
        if dense:
            expected = self.itemsize
            for step, length in sorted(zip(self.strides, self.shape, strict=True)):
                if length > 1 and step != expected:
                    raise CopyNeeded("it is stepped or broadcast")
                expected *= length
        if self.pointer % alignment:
            raise CopyNeeded(f"it is not aligned to {alignment} bytes")

    def capsule(self) -> Any:
        """A writable, unversioned capsule, for a consumer that devctx has already put in order."""
        self.for_adapter = True
        return self._capsule(None)

    def raw(self, *, writable: bool = False) -> Any:
        """A NumPy array over these addresses that keeps the owner alive, with a stand-in dtype.

        Its elements may be read only if the memory is on the host.
        """
        numpy = load("numpy")
        pointer = self.pointer if self.size else _ALIGNMENT  # NumPy allocates for a null pointer.
        interface = {
            "version": 3,
            "data": (pointer, self.readonly is not False and not writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": "=c16" if self.itemsize == 16 else f"=u{self.itemsize}",
        }
        # NumPy keeps this object, and so the owner, as the array's base.
        return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def copy_on_host(self) -> Buffer:
        """A compact, writable, well-aligned copy of host memory."""
        numpy = load("numpy")
        block = numpy.empty(self.size * self.itemsize + _ALIGNMENT, "u1")
        address, source = block.ctypes.data, self.raw()
        padding = -address % _ALIGNMENT
        numpy.ndarray(self.shape, source.dtype, block, padding)[...] = source
        return Buffer(address + padding, self.shape, None, self.dtype, owner=block)

    def compact_on_host(self) -> Buffer:
        """Itself if it is in C order and aligned for its dtype, and otherwise a copy."""
        if self.c_ordered and not self.pointer % self.itemsize:
            return self
        return self.copy_on_host()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule, as the array API standard describes."""
        if tuple(dl_device or self.device) != self.device or (copy and self.device != HOST):
            if self.producer is None or copy is False:
                raise ExchangeError("only a Buffer's producer can copy it there; use devctx.to.")
            return self.producer.__dlpack__(
                stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
            )
        if self.device == HOST and stream not in (None, -1) and not self.for_adapter:
            raise ExchangeError(f"host memory has no stream, and {stream!r} was given.")
        if self.make_ready and stream != -1:
            self.make_ready(stream)
        if copy:
            return self.copy_on_host()._capsule(max_version, _COPIED)
        if self.for_adapter or not self.readonly:
            return self._capsule(max_version)
        if max_version is None or max_version[0] < 1:
            raise ExchangeError("read-only memory needs DLPack 1, which can say so, or copy=True.")
        return self._capsule(max_version, _READ_ONLY)

    def _capsule(self, max_version: tuple[int, int] | None, flags: int = 0) -> Any:
        """Have NumPy make a capsule over these addresses, and put its dtype and device right."""
        try:
            # NumPy lends its deleter, which is C and so is safe in any thread and at exit.
            capsule = self.raw(writable=True).__dlpack__(max_version=max_version)
        except ImportError:
            if self.producer is None or flags:
                raise
            return self.producer.__dlpack__()
        tensor, _ = part("_base.dlpack").read(capsule, flags)
        tensor.code, tensor.bits = DTYPES[self.dtype]
        tensor.device_type, tensor.device_id = self.device
        if self.device != HOST:
            tensor.data = self.pointer - self.handle_offset if self.size else None
            tensor.byte_offset = self.handle_offset
        return capsule


class Lease:
    """Keeps borrowed memory alive, and calls ``release`` before it lets go."""

    def __init__(self, owner: object, release: Callable[[], object]) -> None:
        self.owner, self.release = owner, release

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.release()


@functools.lru_cache(256, typed=True)
def dtype_name(dtype: Any) -> str:
    """Any framework's dtype by NumPy's name for it, which NumPy is slow to give."""
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2].lower()


def host_buffer(array: Any) -> Buffer:
    """Describe a NumPy array that devctx has just made, as by a download."""
    return Buffer(
        array.ctypes.data, array.shape, array.strides, dtype_name(array.dtype), owner=array
    )


def plain_device_type(device_type: int) -> int:
    """Pinned memory counts as the host's, and managed memory as its GPU's."""
    return _PINNED_OR_MANAGED.get(device_type, device_type)


def gpu_buffer(
    owner: object,
    pointer: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: Any,
    gpu: int,
) -> Buffer:
    """Describe GPU memory that has one of NumPy's dtypes. Swapped bytes are refused."""
    name = dtype_name(dtype) if dtype.isnative else dtype.str
    return Buffer(pointer, shape, strides, name, owner=owner, device=(2, gpu))
