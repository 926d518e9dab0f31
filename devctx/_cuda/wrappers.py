"""The ways to wrap a library's function, by what it does with the current GPU.

Each takes the original function and returns its stand-in, or makes something that does. While
the thread wants no GPU, a stand-in only calls the original.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base.hooks import Hook
from .._base.undo import undoing
from . import driver
from .libraries import cuda_libraries
from .switch import GPU, NO_BLOCK, GpuState, Switch, local, open_guards, visit

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


def settle() -> None:
    """Carry out this thread's pending switch, if it has one. That creates the GPU's context."""
    local.switch.settle()


def pending_gpu() -> int | None:
    """The GPU that this thread is yet to switch to, or None once the right one is current."""
    switch = local.switch
    switch.review()
    if switch.wanted is None or switch.is_held:
        return None
    return switch.current()


def uses_gpu(original: Function) -> Function:
    """For a function that works on the current GPU. The switch is carried out first."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        switch = local.switch
        if switch.wanted is None:
            return original(*args, **kwargs)
        switch.settle()
        held = switch.wanted
        try:
            switch.wanted = None  # The function is free to leave a held GPU for a while.
            return original(*args, **kwargs)
        finally:
            if held is not None:
                switch.wanted = held

    return hook


def asks_gpu(answer: Callable[[int], object]) -> Wrap:
    """For a function that only asks. ``answer(index)`` stands in while that GPU has no context."""

    def wrap(original: Function) -> Function:
        def hook(*args: Any, **kwargs: Any) -> Any:
            index = pending_gpu()
            return original(*args, **kwargs) if index is None else answer(index)

        return hook

    return wrap


def sets_gpu(gpu_of: Function) -> Wrap:
    """For a function that changes the current GPU, and so overrules a pending switch.

    ``gpu_of`` takes the same arguments. It gives the new GPU, or None for a use of the current one.
    """

    def wrap(original: Function) -> Function:
        def hook(*args: Any, **kwargs: Any) -> Any:
            switch = local.switch
            if switch.wanted is None and not switch.cleanups:
                return original(*args, **kwargs)
            index = _gpu(gpu_of, args, kwargs)
            if index is None:
                switch.settle()
            elif index >= 0:
                return _set(switch, index, lambda: original(*args, **kwargs))
            return original(*args, **kwargs)

        return hook

    return wrap


def may_set_gpu(original: Function) -> Function:
    """For a function of a library with an `OwnGpu`, which says afterwards where it has gone."""

    def hook(*args: Any, **kwargs: Any) -> Any:
        if local.switch.wanted is None:
            return original(*args, **kwargs)
        return _set(local.switch, None, lambda: original(*args, **kwargs))

    return hook


def _set(switch: Switch, index: int | None, setter: Callable[[], Any]) -> Any:
    """Call a library's own setter with no hook in its way, and follow it if it succeeds.

    ``index`` is the GPU that it sets, or None if its library is to be asked afterwards.
    """
    switch.review()
    target, block = switch.current(), switch.block
    is_pending = switch.wanted is not None and not switch.is_held
    if is_pending:
        driver.start(target)
    try:
        switch.clear()
        if is_pending:  # A setter may return the earlier GPU, so its library has to know it.
            cuda_libraries.update(start=True)
            cuda_libraries.defer(target)
        result = setter()
        if index is None:
            index = switch.current()
        target = index
        return result
    finally:
        switch.go(target, block)


def visits_gpu(gpu_of: Function) -> Wrap:
    """For a function that works on an array's or a stream's own GPU. The switch stays pending.

    ``gpu_of`` takes the same arguments. It gives that GPU, or None for the current one.
    """

    def wrap(original: Function) -> Function:
        using = uses_gpu(original)

        def hook(*args: Any, **kwargs: Any) -> Any:
            switch = local.switch
            if switch.wanted is None:
                return original(*args, **kwargs)
            index = _gpu(gpu_of, args, kwargs)
            if index is None or (index == switch.wanted and switch.is_held):
                return using(*args, **kwargs)
            if index < 0:
                return original(*args, **kwargs)
            with undoing(visit(index)):
                return original(*args, **kwargs)

        return hook

    return wrap


def _gpu(gpu_of: Function, args: Any, kwargs: Any) -> int | None:
    """A negative number if the arguments name no GPU. The library then has its own say."""
    try:
        index = gpu_of(*args, **kwargs)
        return index if index is None or index < driver.count() else -1
    except (TypeError, ValueError, AttributeError):
        return -1


def knows_gpu(*, starts: bool = False) -> Wrap:
    """For a function of a library with an `OwnGpu`, which needs only to know the pending GPU.

    With ``starts``, the function would start CUDA, and so must not run before the library knows.
    """

    def wrap(original: Function) -> Function:
        def hook(*args: Any, **kwargs: Any) -> Any:
            switch = local.switch
            if switch.wanted is None:
                return original(*args, **kwargs)
            # With no context current, a runtime's first call makes one on GPU 0.
            if starts and driver.current() is None:
                switch.settle()
            else:
                switch.review()
            try:
                return original(*args, **kwargs)
            finally:
                # The call may have visited a GPU of its own, which is no sign of unseen work.
                if switch.is_cold and driver.current() is not None:
                    switch.is_cold = False
                    switch.refresh()

        return hook

    return wrap


def only_if(applies: Function, wrap: Wrap, otherwise: Wrap = lambda original: original) -> Wrap:
    """For a function that needs its wrapper only in some calls. ``applies`` gets the arguments."""

    def wrap_both(original: Function) -> Function:
        wrapped, other = wrap(original), otherwise(original)

        def hook(*args: Any, **kwargs: Any) -> Any:
            chosen = wrapped if applies(*args, **kwargs) else other
            return chosen(*args, **kwargs)

        return hook

    return wrap_both


def is_in_a_block(*_: object, **__: object) -> bool:
    return local.switch.block is not NO_BLOCK


def guard_hooks(cls: type, attribute: str) -> list[Hook]:
    """The hooks for a library's own guard, which keeps its GPU in ``attribute``.

    Left to itself, it would go back to the GPU that is really current, and not the wanted one. So
    the hooks switch before it does, which leaves it nothing to do, and they switch back after it.

    CuPy's guard, for one, goes back by ``cudaSetDevice``, which creates that GPU's context. Its
    behaviour is discussed in https://github.com/cupy/cupy/issues/6965.
    """

    def wrap_enter(original: Function) -> Function:
        def hook(guard: Any) -> Any:
            switch = local.switch
            if switch.wanted is None and not (switch.cleanups or open_guards):
                return original(guard)
            switch.review()
            before, index = GPU.get(), _gpu(getattr, (guard, attribute), {})
            try:
                open_guards.append(before)
                if index is not None and index >= 0:
                    driver.context(index)
                    switch.go(index, switch.block)
                result = original(guard)
                switch.before_guard = before
                return result
            except BaseException:
                _leave(before)
                raise

        return hook

    def wrap_exit(original: Function) -> Function:
        def hook(guard: Any, *error: Any) -> Any:
            before = local.switch.before_guard
            result = original(guard, *error)
            if before:
                _leave(before)
            return result

        return hook

    return [Hook(cls, "__enter__", wrap_enter), Hook(cls, "__exit__", wrap_exit)]


def _leave(before: GpuState) -> None:
    if before in open_guards:  # A task may have inherited it.
        open_guards.remove(before)
    GPU.set(before)
