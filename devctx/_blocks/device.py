"""Devices and guards, as users hold them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from . import _availability, _late_import, _plan, _registry, _scope  # noqa: F401
from ._errors import DeviceUnavailableError
from ._interfaces import ANY, CPU, Location, Resume
from ._plan import Plan, Request
from ._spelling import parse, spell

F = TypeVar("F", bound=Callable[..., Any])

_plans, _thread = _plan.cache, _scope.thread
_guards: dict[Request, Guard] = {}
_by_text: dict[object, Device] = {}


class Guard:
    """A context manager and a decorator. It is immutable, so it can be reused and shared."""

    __slots__ = ("__weakref__", "_request")
    _request: Request

    @_scope.eager
    def __enter__(self) -> Device:
        plan = _plans.get(self) or self._plan()
        frames = _thread.frames
        task = _scope.running_loop() and _scope.current_task()
        if task and frames:
            _scope.check_tasks(plan, task)
        # _scope.apply and _scope.revert are written out here: two calls are a tenth of a block.
        undos = []
        try:
            for step in plan.steps:
                if undo := step():
                    undos.append(undo)
        except BaseException:
            _scope.revert(undos)
            raise
        frames.append((self, plan, task, undos))
        return plan.device  # type: ignore[no-any-return]

    @_scope.eager
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        frames = _thread.frames
        if not frames or frames[-1][0] is not self or frames[-1][2] is not None:
            return _scope.leave(self)
        undos = frames.pop()[3]
        try:
            while undos:
                if (result := undos.pop()()) is not None and type(result) is Resume:
                    result.again()
        except BaseException:
            _scope.revert(undos)
            raise

    def __call__(self, function: F) -> F:
        """Run a function, generator, coroutine or async generator on the device."""
        from ._decorator import decorate

        decorated: F = decorate(function, self._plan)
        return decorated

    @_scope.eager
    def _plan(self) -> Plan:
        request = self._request
        if request.where.index == ANY:
            return _intern(request._replace(where=_availability.resolve(request.where)))._plan()
        plan = _plans.get(self)
        if plan is None:
            plan = Plan(request, at(request.where), entering=True)
            if plan.lasting:
                _plans[self] = plan
                if plan.generation != _plan.generation:
                    _plans.pop(self, None)
        return plan

    def __init__(self, *_: object) -> None:
        raise TypeError("use devctx.device(spec) or devctx.device_guard(spec)")

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} is immutable")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        where, lazy, only = self._request
        options: Any = {"lazy": lazy, "frameworks": None if only is None else sorted(only)}
        return partial(device_guard, **options), (spell(where),)

    def __repr__(self) -> str:
        where, lazy, only = self._request
        names = None if only is None else sorted(only)
        return f"devctx.device_guard({spell(where)!r}, lazy={lazy}, frameworks={names})"


class Device(Guard):
    """One device. There is one such object for each in the process: get it from `device`."""

    __slots__ = ("_natives",)
    _natives: dict[object, Any]

    @property
    def kind(self) -> str:
        return self._request.where.kind

    @property
    def index(self) -> int | None:
        """None for ``cuda``, ``auto`` and ``local``, which are resolved on entry."""
        index = self._request.where.index
        return None if index == ANY else index

    def native(self, framework: str | ModuleType) -> Any:
        """The framework's own object for this device. JAX has to start its backend to make one."""
        if self.index is None:
            return at(locate(self)).native(framework)
        adapter = _registry.framework(framework)
        if adapter not in self._natives:
            if self.kind not in adapter.kinds:
                raise DeviceUnavailableError(f"{adapter.name} has no {self.kind} devices.")
            self._natives.setdefault(adapter, adapter.native(self._request.where))
        return self._natives[adapter]

    @property
    def xp(self) -> ModuleType:
        """The NumPy-like module for this device: ``cupy`` on CUDA, ``numpy`` on the CPU."""
        where = locate(self)
        name = _registry.runtimes[where.kind].array_framework
        if name is None:
            raise DeviceUnavailableError(f"{spell(where)} has no NumPy-like module.")
        return importlib.import_module(_registry.framework(name).module)

    @property
    def initialized(self) -> bool:
        """Whether the device has a live context. Asking creates none."""
        kind, index = locate(self)
        _registry.all_runtimes()
        runtime = _registry.runtimes[kind]
        return runtime.has(index) and runtime.is_initialized(index)

    def __str__(self) -> str:
        return spell(self._request.where)

    def __repr__(self) -> str:
        return f"devctx.device({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)


def _intern(request: Request) -> Guard:
    if request not in _guards:
        guard = object.__new__(Device if request == Request(request.where) else Guard)
        object.__setattr__(guard, "_request", request)
        if isinstance(guard, Device):
            object.__setattr__(guard, "_natives", {})
        _guards.setdefault(request, guard)  # atomic, so racing threads end up with the same one
    return _guards[request]


def at(where: Location) -> Device:
    return _intern(Request(where))  # type: ignore[return-value]


def locate(spec: object) -> Location:
    """What a device's name stands for now."""
    return _availability.resolve(device(spec)._request.where)


@_scope.eager
def device(spec: object) -> Device:
    """The device that ``spec`` names. Only the spelling is checked; nothing is initialised.

    ``spec`` is a string such as ``"cuda:1"``, a GPU's index, or a framework's device object.
    """
    if type(spec) is str:
        try:
            return _by_text[spec]
        except KeyError:
            pass
    elif isinstance(spec, Device):
        return spec
    found = at(parse(spec))
    if type(spec) is str and len(_by_text) < 1024:
        _by_text[spec] = found
    return found


@_scope.eager
def device_guard(
    spec: object, *, lazy: bool = True, frameworks: Iterable[str | ModuleType] | None = None
) -> Guard:
    """A block on a device, with options.

    ``lazy=False`` creates the device's context on entry. ``frameworks`` names the frameworks
    to guard, and leaves the others alone.
    """
    if isinstance(frameworks, (str, ModuleType)):
        frameworks = [frameworks]
    only = None if frameworks is None else frozenset(map(_registry.framework_name, frameworks))
    return _intern(Request(device(spec)._request.where, bool(lazy), only))


# What pickles name, so it must not follow this file around.
device.__module__ = device_guard.__module__ = "devctx"


@_scope.eager
def set_device(spec: object) -> Device:
    """Set this thread's device until it is set again or the block around the call ends.

    Returns the resolved device. Like entering a block, it initialises nothing.
    """
    plan = device(spec)._plan()
    _scope.set_unscoped(plan)
    return current_device()


@_scope.eager
def current_device() -> Device:
    """The device of this thread's innermost block or `set_device`, else ``cpu``."""
    frames = _thread.frames
    return frames[-1][1].device if frames else at(CPU)


def devices() -> list[Device]:
    """The devices that are available now, found without starting the CUDA driver."""
    _registry.read_entry_points()
    return [at(where) for where in _availability.locations()]
