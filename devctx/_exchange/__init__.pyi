"""What `to` returns, for type checkers. Where a framework is not installed, its type is Any."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, TypedDict, TypeVar, overload

import cupy
import jax
import numpy
import paddle
import torch
from typing_extensions import Unpack

from .._base.locations import DeviceLike

_T = TypeVar("_T")
_Container = Mapping[Any, Any] | Sequence[Any]

class _How(TypedDict, total=False):
    dtype: object
    copy: bool | None
    non_blocking: bool
    readonly: bool
    detach: bool
    skip: object

class _Where(_How, total=False):
    device: DeviceLike | None

@overload
def to(  # On a GPU, it is CuPy's.
    x: numpy.ndarray[Any, Any], *, device: DeviceLike, **options: Unpack[_How]
) -> Any: ...
@overload
def to(x: _T, framework: None = None, **options: Unpack[_Where]) -> _T: ...
@overload
def to(
    x: _Container,
    framework: str | ModuleType | None = None,
    *,
    like: Any = None,
    **options: Unpack[_Where],
) -> Any: ...
@overload
def to(x: object, *, like: _T, **options: Unpack[_How]) -> _T: ...
@overload
def to(
    x: object, framework: Literal["numpy"], **options: Unpack[_Where]
) -> numpy.ndarray[Any, Any]: ...
@overload
def to(x: object, framework: Literal["torch"], **options: Unpack[_Where]) -> torch.Tensor: ...
@overload
def to(x: object, framework: Literal["jax"], **options: Unpack[_Where]) -> jax.Array: ...
@overload
def to(x: object, framework: Literal["cupy"], **options: Unpack[_Where]) -> cupy.ndarray: ...
@overload
def to(x: object, framework: Literal["paddle"], **options: Unpack[_Where]) -> paddle.Tensor: ...
@overload
def to(
    x: object,
    framework: str | ModuleType | None = None,
    *,
    like: Any = None,
    **options: Unpack[_Where],
) -> Any: ...
