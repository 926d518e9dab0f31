"""Bringing a framework that is first imported inside a block into that block.

The importing thread catches up as the import ends. Guards are per thread, so any other thread
with an open block has to do so itself: it does at its next look-up of a name in the module.
"""

from __future__ import annotations

import sys
from typing import Any

from . import _registry, _scope
from ._errors import warn
from ._interfaces import Framework
from ._plan import Request


def catch_up() -> None:
    """Take, for each of this thread's blocks, the steps that it did not have on entry."""
    frames = _scope.thread.frames
    for depth, (opener, old, task, undos) in enumerate(frames):
        new = _scope.refreshed(old)
        if frames[depth][1] is not old:  # refreshing found another framework, and got here first
            return catch_up()
        frames[depth] = (opener, new, task, undos)
        steps = zip(new.names, new.steps, strict=True)
        undos += _scope.apply(tuple(step for name, step in steps if name not in old.names))
    return None


def _imported(framework: Framework | None) -> None:
    if framework is None:
        return
    mine = _scope.thread.frames
    others = [
        frames
        for frames in list(_scope.stacks.values())
        if frames is not mine and any(_needs(framework, frame[1].request) for frame in list(frames))
    ]
    if others:
        _trap(sys.modules[framework.module], others)
    _catch_up_or_warn(framework.name)


def _needs(framework: Framework, request: Request) -> bool:
    """Whether a block may have a step to take for the framework."""
    if request.where.kind not in framework.kinds:
        return False
    if request.only is not None:
        return framework.name in request.only
    return type(framework).guard is not Framework.guard


def _catch_up_or_warn(name: str) -> None:
    try:
        catch_up()
    except Exception as error:  # raising would break the program's import statement
        warn(f"{name} was imported inside a block, and cannot follow it: {error}")


def _trap(module: Any, behind: list[list[_scope.Frame]]) -> None:
    plain: Any = type(module)
    name = module.__name__
    waiting = {id(frames): frames for frames in behind}

    def __getattribute__(self: Any, attribute: str) -> Any:
        if waiting.pop(id(_scope.thread.frames), None):
            _catch_up_or_warn(name)
        if not any(list(waiting.values())):
            self.__class__ = plain
        return plain.__getattribute__(self, attribute)

    module.__class__ = type(plain.__name__, (plain,), {"__getattribute__": __getattribute__})


_registry.listeners.append(_imported)
