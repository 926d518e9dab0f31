"""Devices and guards, as users hold them.

A `Guard` holds a `Request`, which says what was asked for, and the `Plan` that was last worked out
for it. Entering one opens a block with that plan. So a guard has no state of its own
entries, and one object can serve every thread and every level of nesting.

Guards are interned by their request. A `Device` is the guard for a request without options.
"""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterable
from functools import cache, partial
from types import ModuleType
from typing import Any, NoReturn

from .._base import availability
from .._base.availability import locate
from .._base.errors import (
    DeviceUnavailableError,
    InvalidDeviceError,
    shorten,
)
from .._base.framework import Framework
from .._base.loading import part
from .._base.locations import ANY, CPU, DeviceLike, Location
from .._base.registry import registry
from .._base.spelling import parse, spell
from .opener import Opener, eager
from .plan import Plan, Request
from .stack import INNER, Block, local

_guards: dict[Request, Guard] = {}
_by_text: dict[str, Device] = {}


class Guard(Opener["Device"]):
    """A context manager and a decorator for a device. Get one from `device_guard`.

    It is immutable, so it can be reused, nested and shared between threads. ``with`` gives the
    resolved `Device`. Entering creates no context until the program has used a GPU. From then on,
    it gives its own GPU one, as the frameworks' guards do.

    Entering raises `DeviceUnavailableError` if no imported framework can use the device. CPU-only
    builds of JAX and Paddle get only a warning, as long as another installed framework can. A GPU
    that is full or in exclusive mode raises the same error when it is due to get its context.

    Example:
        >>> guard = devctx.device_guard("meta", frameworks=["torch"])
        >>> with guard as entered:
        ...     entered
        devctx.device('meta')
    """

    _request: Request

    def _plan(self) -> Plan:
        """The plan is kept, unless the name is resolved on each entry."""
        plan = self._last
        if plan is not None and plan.generation == registry.generation:
            if plan.runtime.has(plan.index):
                return plan
        request = self._request
        if request.where.kind == "free":
            where, give_up = part("_cuda.choosing").claim_free()
            plan = copy.copy(_intern(request._replace(where=where))._plan())
            plan.release = give_up
            return plan
        if request.where.index == ANY:
            return _intern(request._replace(where=availability.resolve(request.where)))._plan()
        resolved = device_at(request.where)
        plan = Plan(request, resolved, resolved)
        object.__setattr__(self, "_last", plan)
        return plan

    def __init__(self, *_: object) -> None:
        raise TypeError("use devctx.device(spec) or devctx.device_guard(spec)")

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    __delattr__ = __setattr__

    def _arguments(self) -> tuple[str, bool | None, list[str] | None]:
        where, lazy, only, _ = self._request
        return spell(where), lazy, None if only is None else sorted(only)

    def __reduce__(self) -> tuple[Any, ...]:
        name, lazy, frameworks = self._arguments()
        return partial(device_guard, lazy=lazy, frameworks=frameworks), (name,)

    def __repr__(self) -> str:
        return "devctx.device_guard({!r}, lazy={}, frameworks={})".format(*self._arguments())


class Device(Guard, str):
    """One device. There is one such object for each in the process: get it from `device`.

    It is a `Guard`, and it is also its own name, so it goes wherever a device string does.
    None of its members creates a context, except that `native` has to start JAX for JAX.

    Example:
        >>> import torch
        >>> meta = devctx.device("META")
        >>> meta == "meta" and torch.ones(3, device=meta).is_meta
        True
    """

    __slots__ = ("_last",)  # A string's other attributes are slow to read.

    @property
    def kind(self) -> str:
        """The name before the colon, such as ``"cuda"``."""
        return self._request.where.kind

    @property
    def index(self) -> int | None:  # type: ignore[override]
        """The number after the colon. It is None for a name that is resolved on entry."""
        index = self._request.where.index
        return None if index == ANY else index

    def resolve(self) -> Device:
        """Return the device that ``auto``, ``free``, ``local`` or ``cuda`` stands for now.

        Any other device returns itself.
        """
        return device_at(locate(self))

    def native(self, framework: str | ModuleType) -> Any:
        """The framework's own object for this device.

        Args:
            framework: A framework's name or module, which is imported if need be.
        """
        return _native(locate(self), registry.framework(framework))

    def supports(self, framework: str | ModuleType) -> bool:
        """Whether the device is there, and the framework, as installed, can hold arrays on it.

        Args:
            framework: A framework's name or module. A built-in one is not imported to find out.
        """
        return part("_base.installed").supports(framework, locate(self))  # type: ignore[no-any-return]

    @property
    def xp(self) -> ModuleType:
        """The NumPy-like module: ``numpy``, on a GPU ``cupy`` if installed, or else ``torch``."""
        where = locate(self)
        framework = availability.xp_of(where.kind)
        if framework is None:
            raise DeviceUnavailableError(f"{spell(where)} has no NumPy-like module.")
        return sys.modules[framework.module]

    @property
    def initialized(self) -> bool:
        """Whether the device has a live context."""
        kind, index = locate(self)
        registry.all_runtimes()
        runtime = registry.runtimes[kind]
        return runtime.has(index) and runtime.is_initialized(index)

    def __repr__(self) -> str:
        return f"devctx.device({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


@cache
def _native(where: Location, adapter: Framework) -> Any:
    if where.kind not in adapter.kinds:
        raise DeviceUnavailableError(f"{adapter.name} has no {where.kind} devices.")
    return adapter.native(where)


def _intern(request: Request) -> Guard:
    """The one guard for a request. Without options, that is a `Device`."""
    if request not in _guards:
        guard: Guard
        if request == Request(request.where):
            guard = str.__new__(Device, spell(request.where))
        else:
            guard = object.__new__(Guard)
        object.__setattr__(guard, "_request", request)
        object.__setattr__(guard, "_last", None)
        _guards.setdefault(request, guard)  # This is atomic, so racing threads get the same one.
        _allow_in_checkpoints()
    return _guards[request]


def device_at(where: Location) -> Device:
    """The `Device` for a location."""
    return _intern(Request(where))  # type: ignore[return-value]


@eager
def device(spec: DeviceLike) -> Device:
    """The device that ``spec`` names. Only the spelling is checked, and no context is created.

    Letter case and surrounding spaces do not matter.

    - ``cpu`` and ``cpu:0`` are the host. ``cpu:N`` is JAX's virtual CPU N, and the plain CPU for
      the other frameworks.
    - ``cuda:N``, ``gpu:N``, ``rocm:N``, ``hip:N``, ``dcu:N``, the int N and ``"N"`` are GPU N, on
      NVIDIA's or AMD's GPUs. So are TensorFlow's ``/GPU:N`` and ``/device:GPU:N``, and its
      ``/CPU:0`` is the host. ``"-1"`` and ``"0,1"`` are refused.
    - ``GPU-8f6a...`` is the visible GPU whose UUID starts like that.
    - ``mps`` or ``metal``, ``xpu:N``, ``ipu`` and ``meta`` are those devices, in the frameworks
      that have them.
    - ``kind:N`` or ``kind`` is a plug-in's device. Once the framework is imported, it may also be
      a custom device of Paddle's, or torch's renamed PrivateUse1 backend.
    - A device object of torch, CuPy, JAX or Paddle is that device. Paddle's pinned places are
      ``cpu``.

    These are resolved on each entry, and their ``index`` is None:

    - ``cuda`` or ``gpu`` is the current GPU.
    - ``auto`` is ``DEVCTX_DEVICE`` if that is set, else the best accelerator that an installed
      framework can use, else ``cpu``. It passes over a GPU that the driver is known to refuse.
    - ``free`` is, of the visible GPUs with the fewest ``free`` blocks open on them, the one with
      the most free memory. Both count all processes, and with no GPU it is an error. A block's
      claim is a lock on a file in the temporary folder, so jobs that do not share that folder,
      as in separate containers, go by free memory alone.
    - ``local`` is the GPU that has this process's rank on its host. That is the first to be set
      of ``LOCAL_RANK`` (torchrun), ``OMPI_COMM_WORLD_LOCAL_RANK`` (Open MPI), ``MPI_LOCALRANKID``
      (MPICH, Intel MPI), ``MV2_COMM_WORLD_LOCAL_RANK`` (MVAPICH), ``PALS_LOCAL_RANKID``,
      ``FLUX_TASK_LOCAL_ID`` and ``SLURM_LOCALID``, which is the innermost launcher's. If a
      scheduler has bound GPUs to the task, the ranks go round those. Under torchrun, a rank
      beyond the visible GPUs is an error.

    Args:
        spec: A string such as ``"cuda:1"``, a GPU's index or UUID, or a framework's device object.

    Raises:
        InvalidDeviceError: If that names no device.

    Example:
        >>> devctx.device("gpu:1")
        devctx.device('cuda:1')
        >>> with devctx.device("cpu") as cpu:
        ...     cpu.xp.zeros(2)
        array([0., 0.])
    """
    try:
        return _by_text[spec]  # type: ignore[index]
    except (KeyError, TypeError):
        if isinstance(spec, Device):
            return spec
    found = device_at(parse(spec))
    # Only a UUID has a hyphen, and its index depends on which GPUs are visible.
    if type(spec) is str and len(_by_text) < 1024 and "-" not in spec:
        _by_text[spec] = found
    return found


_named = device  # The keyword of `device_guard` hides the function.


@eager
def device_guard(
    spec: DeviceLike | None = None,
    *,
    lazy: bool | None = None,
    frameworks: str | ModuleType | Iterable[str | ModuleType] | None = None,
    device: DeviceLike | None = None,
) -> Guard:
    """A block on a device, with options. Making the guard creates no context.

    Args:
        spec: Whatever `device` takes.
        lazy: When a GPU without a context gets one. By default that waits for the GPU's first use
            while the program has used no GPU. With True it also waits while others are in use, and
            the first use must then be a call of torch, CuPy or another hooked library. With
            False, the context is created on entry.
        frameworks: The names or modules of the libraries to guard. The others are left alone.
        device: Paddle's name for ``spec``.

    Example:
        >>> import torch
        >>> with devctx.device_guard("meta", frameworks=["numpy"]):
        ...     torch.ones(1).is_meta
        False
    """
    if spec is not None and device is not None:
        raise TypeError("device_guard() takes spec or device, which mean the same, and not both")
    if device is not None:
        spec = device
    if lazy is not None:
        lazy = bool(lazy)
    only = None
    if frameworks is not None:
        names = availability.as_list(frameworks)
        only = frozenset(registry.name_of(each, has_arrays=False) for each in names)
    return _intern(Request(_named(spec)._request.where, lazy, only))  # type: ignore[arg-type]


@eager
def set_device(spec: DeviceLike) -> Device:
    """Set this thread's device, until it is set again or the block around the call ends.

    Like entering a block, it creates no context until the program has used a GPU.

    Args:
        spec: Whatever `device` takes.

    Returns:
        The resolved device.

    Example:
        >>> devctx.set_device("cpu")
        devctx.device('cpu')
    """
    stack, new = local.stack, Block(INNER, device(spec)._plan())
    earlier = list(itertools.takewhile(lambda x: x.opener is INNER, reversed(stack.blocks)))
    try:
        stack.open(new)
    except BaseException:
        stack.end(new)
        raise
    for block in earlier:  # They would otherwise pile up in a loop.
        if block.plan.device and block.plan.device.kind == new.plan.device.kind:
            stack.end(block)
    return current_device()


@eager
def current_device() -> Device:
    """The device of this task's or thread's innermost block or `set_device`, else ``cpu``.

    In a GPU block, it is the GPU where new arrays really go, also after a framework's own guard
    or setter has changed that. It creates no context.

    Example:
        >>> with devctx.device("meta"):
        ...     devctx.current_device()
        devctx.device('meta')
    """
    plan = local.stack.innermost()
    if plan is None:
        return device_at(CPU)
    kind, named = plan.request.where
    if plan.can_move and (index := plan.runtime.current()) != named and plan.runtime.has(index):
        return device_at(Location(kind, index))
    return plan.device  # type: ignore[no-any-return]


def devices(kind: str | None = None) -> list[Device]:
    """The devices that are available now. It creates no context, nor starts the CUDA driver.

    It asks NVML and reads ``CUDA_VISIBLE_DEVICES`` afresh, until the driver has started and the
    variable no longer counts.

    Args:
        kind: A kind such as ``"cuda"``, to list only those. By default, all but ``meta``.

    Example:
        >>> devctx.devices("cpu")
        [devctx.device('cpu')]
    """
    if kind is None:
        registry.entry_points.load_all()
        return list(map(device_at, availability.locations()))
    if (runtime := registry.runtime(str(kind).strip().lower())) is None:
        kinds = ", ".join(registry.kinds())
        raise InvalidDeviceError(f"{shorten(kind)} is not a kind of device. There are: {kinds}.")
    return list(map(device_at, availability.locations([runtime.kind])))


def _allow_in_checkpoints(_: object = None) -> None:
    """If torch is imported, let ``torch.load`` call `device` where a pickle names it.

    From torch 2.6, it calls only the functions on its list, unless ``weights_only=False``.
    """
    serialization = sys.modules.get("torch.serialization")
    if allow := getattr(serialization, "add_safe_globals", None):
        allow([device])


registry.subscribers.add(_allow_in_checkpoints)
# Pickles name these, so they must not follow this file around.
device.__module__ = device_guard.__module__ = set_device.__module__ = "devctx"
