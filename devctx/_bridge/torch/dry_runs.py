"""Running a bridge's torch function an extra time, in ways that leave nothing changed."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as modules

from ..._base.private import in_a_new_thread, private_api
from ..interface import Function, Spec, Undo


@private_api(
    "torch's dispatch modes",
    fallback="a bridge to torch needs out_like, and a second run undoes only modules' buffers",
)
@in_a_new_thread
def _modes() -> Any:
    """Return `dispatch_modes`. Its import of private names is part of the trial."""
    from . import dispatch_modes

    dispatch_modes.try_out()
    return dispatch_modes


def watching(note: Callable[[Undo], None]) -> AbstractContextManager[object]:
    """Return the block for `Autodiff.watching`."""
    if modes := _modes():
        return modes.Watching(note)  # type: ignore[no-any-return]
    return _watching_buffers(note)


@contextmanager
def _watching_buffers(note: Callable[[Undo], None]) -> Iterator[None]:
    thread, saved = threading.get_ident(), []

    def before(module: Any, _: object) -> None:
        if threading.get_ident() == thread:
            saved.extend([(x, x.clone()) for x in module.buffers(recurse=False)])

    with modules.register_module_forward_pre_hook(before):
        yield
    for buffer, values in saved:
        if not torch.equal(buffer, values):
            note(partial(buffer.data.copy_, values))


def outline(function: Function, specs: Sequence[Spec]) -> list[Spec]:
    """The outputs' shapes and dtypes, from a run on meta tensors."""
    if (modes := _modes()) is None:
        raise NotImplementedError(f"{_modes.name} cannot be used: {_modes.failure}")

    def empty(spec: Spec) -> Any:
        return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")

    undos: list[Undo] = []
    try:
        with _restoring_modules(), modes.WithoutData(undos.append) as mode, torch.no_grad():
            found = list(map(Spec.of, function(*map(empty, specs))))
    finally:
        for undo in reversed(undos):
            undo()
    if mode.hollow:
        gc.collect()
    if mode.hollow:
        raise RuntimeError(
            "called without data, it kept a tensor that has none; make its caches afresh too"
        )
    return found


@contextmanager
def _restoring_modules() -> Iterator[None]:
    """Give each module that is called in the block the attributes back that it had.

    A module may cache a tensor in its forward pass, and one from a dry run has no data.
    """
    thread, saved = threading.get_ident(), []

    def before(module: Any, *_: object) -> None:
        if threading.get_ident() == thread:
            tables = [vars(module), *(x for x in vars(module).values() if type(x) is dict)]
            saved.append([(each, dict(each)) for each in tables])

    def after(*_: object) -> None:
        if threading.get_ident() == thread and saved:
            for current, earlier in saved.pop():
                current.clear()
                current.update(earlier)

    with (
        modules.register_module_forward_pre_hook(before),
        modules.register_module_forward_hook(after, always_call=True),
    ):
        yield
