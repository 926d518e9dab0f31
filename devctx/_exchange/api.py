"""`to`, and the checking of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any

from .._base import availability
from .._base.errors import UnknownFrameworkError, shorten
from .._base.framework import Framework
from .._base.loading import part
from .._base.locations import ANY, DeviceLike, Location
from .._base.registry import registry
from .options import XP, Options
from .transfer import converting

registry.expect_a_compiler()


@registry.eager("devctx.to needs real memory: in compiled code, use devctx.bridge")
def to(
    x: Any,
    framework: str | ModuleType | None = None,
    *,
    device: DeviceLike | None = None,
    like: Any = None,
    dtype: Any = None,
    copy: bool | None = None,
    non_blocking: bool = False,
    readonly: bool = False,
    detach: bool = False,
    skip: Hashable | Iterable[Hashable] = (),
) -> Any:
    """``x`` as an array of another framework, or on another device, sharing memory where safe.

    It can create a context on the device that the data goes to, and on no other. If there is
    nothing to change in an array, the result is that array itself.

    Args:
        x: An array, a sparse matrix, an object with an array protocol, a container, or None.
        framework: A name, a module or its array-api-compat namespace, which is imported if need be.
            By default, that of ``x``. ``"xp"`` is NumPy on the host, and CuPy on a GPU.
        device: Where the result goes. By default it stays where ``x`` is.
        like: An array that gives both framework and device, but not the dtype.
        dtype: A name or any framework's dtype, or a mapping from old dtypes to new ones. The keys
            ``"floating"``, ``"integer"`` and ``"complex"`` stand for all of a kind.
        copy: None shares when that is safe, False shares or raises, and True copies.
        non_blocking: Whether the host may go on while pinned memory is copied to a GPU. That memory
            is kept until the copy has run, and let go at a later such copy or at `synchronize`.
            With Paddle as the target, the host waits all the same.
        readonly: A promise that nobody writes to the memory, so that it can always be shared.
        detach: Whether an array may leave its autograd graph. With gradient mode off, it may.
        skip: The keys or field names whose values are left alone, at any depth.

    Where framework and device do not fit:
        Given both, that is an error. Given only a device, the result is that device's ``xp`` array.
        Given only NumPy, or only CuPy or Numba, it is a copy on the host, or on the current GPU.
        A CPU-only build gets a copy on the host and one warning, which ``device="cpu"`` avoids.
        Between GPUs, peer access is enabled if they allow it. If not, a copy goes through the host.

    Sources:
        A subclass arrives in another framework as the plain array. A copy within one keeps it, but
        a ``Parameter`` gives a tensor. One that computes its own values, such as a fake or
        distributed tensor, is refused. So are integers or booleans with missing values, and a table
        whose common dtype would round its integers. A JAX array on several devices is gathered, and
        one in pinned memory counts as on the CPU. MLX's arrays are evaluated, are read-only to the
        others, and count as on the CPU. The vectors and matrices of Warp's arrive as further axes.

    Array protocols:
        These are DLPack, ``__cuda_array_interface__``, whose stream is waited for, NumPy's, and
        Python's buffers. An object with ``requires_grad`` set needs ``detach=True``. Memory from
        before DLPack 1 counts as read-only, but ``copy=False`` shares it with any target. An empty
        array with only the CUDA interface names no GPU, and is put on one that has a context.

    Views:
        CuPy does not say which stream an array was made on, so its current one is taken. For a
        bare module as the target, it is the legacy default stream. NumPy's ``resize`` refuses an
        array that has been handed over, unless ``refcheck=False`` promises that it has no views.

    Targets:
        Warp has no 0-d arrays, and MLX always gets a copy. So does JAX before 0.8.1, of a
        transposed array. CuPy holds float8, but cannot compute in it. Dtypes under 8 bits, such as
        int4, are copied between NumPy and JAX, and refused elsewhere. A new array of Numba's is on
        the legacy stream. A bare module gets the same checks of the layout, and an error if it
        would change the dtype.

    Sparse matrices:
        None goes through a dense array. The values are shared as any array's are, and only they
        are cast. The indices are copied after a cast, or if the target needs another dtype or
        order. One from torch is a sparse array in SciPy, whose ``*`` is by element, unless ``like``
        is a matrix. JAX's move and cast within JAX, and are refused elsewhere.

    In a container:
        A NumPy scalar and ``bytes`` are labels, though alone they are converted. So is a list of
        numbers, or a table with text or dates, which alone is refused. Without a framework, a
        column or an image that needs no change is left as it is. A dict or a list that holds an
        array is always a new one, and so is any with ``copy=True``. A mapping that cannot be
        rebuilt, such as an open ``.npz``, becomes a dict. A ``PackedSequence`` keeps its batch
        sizes on the host. An error gives its array's path. With ``copy=True``, containers that
        occur more than once may hold 100,000 items. For the warning of arrays in an object that
        cannot be entered, devctx searches through 10,000 objects, and no function.

    An object's own ``to``:
        It is used only if it needs nothing but a device, and never for a module. It decides what
        stays tied. In a mapping, the containers that it passes over are moved too. If it changes a
        part of the original, such as a module that the object holds, that is undone and raises.
        With ``skip``, or if it holds another framework's arrays, a container is entered instead.

    Casts:
        A float that is too large becomes infinite, or NaN in a float8 without infinity. An index is
        an integer array whose nearest name ends in index, indices or indptr, in any case. NumPy
        makes the casts whose values need a check, those to a float8, and those from a wide type
        other than float32 to a 16-bit float. On a GPU, those go through the host and wait.

    Raises:
        ExchangeError: If an array cannot be handed over as asked.

    Example:
        >>> import numpy
        >>> x = numpy.zeros(2)
        >>> devctx.to(x, "torch")[0] = 1
        >>> x
        array([1., 0.])
    """
    if type(framework) is str and device is like is dtype is copy is None:
        if not (readonly or detach or non_blocking):  # One string is the quickest key.
            return _conversion(framework)(x, skip)
    if not (copy is None or type(copy) is bool):
        raise TypeError(f"copy is True, False or None, not {shorten(copy)}")
    casts = () if dtype is None else part("_exchange.cast").parse(dtype)
    target: Any = framework
    where = is_matrix = None
    if like is not None:
        if framework is not None or device is not None:
            raise TypeError("like= gives both framework and device, so neither can go with it")
        target = registry.owners.get(type(like)) or registry.owner(type(like))
        if target is None or (where := target.locate(like)).index == ANY:
            target, where = _like(like)
            is_matrix = hasattr(like, "getH")  # Sparse arrays have given that up.
    elif framework.__hash__ is None:
        registry.name_of(framework)  # This raises, and says what a framework is.
    elif device is not None:
        availability.check(where := availability.locate(device))
    convert = _conversion(target, where, copy, readonly, detach, non_blocking, casts, is_matrix)
    return convert(x, skip)


@registry.cached
def _conversion(target: object, *others: Any) -> Callable[[Any, object], Any]:
    """Finding a framework takes longer than a hand-over. ``others`` are as in `Options`."""
    return converting(Options(None if target is None else _target(target), *others))


def _target(spec: object) -> Framework:
    """A framework by its name or module, or else any module that has ``from_dlpack``."""
    if isinstance(spec, Framework):
        return spec
    word = str(spec).strip().lower()
    if word == "xp":
        return XP
    try:
        return registry.framework(spec)
    except UnknownFrameworkError as error:
        if module := registry.dlpack_module(spec):
            return part("_exchange.foreign").Consumer(module)  # type: ignore[no-any-return]
        if runtime := registry.runtime(word.split(":")[0]):
            error.args = (
                f"{shorten(spec)} is not a framework, but a {runtime.kind} device. "
                f"Pass it as device={shorten(spec)}.",
            )
        raise


def _like(like: Any) -> tuple[Framework, Location]:
    """The framework and the device of a sparse matrix, or of another library's array."""
    target = registry.owner(type(like)) or part("_exchange.leaves").sparse_owner(like)
    if target is None:
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(f"like= takes an array of a known framework, not {shorten(like)}")
        target = _target(like.__array_namespace__())
    if isinstance(target, part("_exchange.foreign").Consumer):
        target.device = getattr(like, "device", None)
    return target, availability.locate(part("_exchange.locating").device_of(like))
