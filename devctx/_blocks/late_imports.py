"""Bringing a library that is first imported inside a block into that block.

The importing thread catches up as the import ends. Guards are per thread, so any other thread
with an open block has to do so itself. It does at its next look-up of a name in the library.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from .._base.errors import warn
from .._base.framework import Framework
from .._base.library import Library
from .._base.locations import GPU
from .._base.registry import registry
from .._base.settings import Values
from .stack import Block, Stack, local, stacks


def refresh(block: Block) -> Values:
    """Give a block the values for the libraries that have been imported since, and return those."""
    own, plan = block.own or block.plan.values, copy.copy(block.plan)
    plan.work_out(entering=False)
    new = [each for each in plan.values if each[0] not in dict(own)]
    block.plan, block.own = plan, own + new
    return new


def catch_up(stack: Stack) -> None:
    """Bring the libraries that have been imported since they began into the open blocks."""
    stack.behind = False
    for depth, block in enumerate(stack.blocks):
        if block.plan.generation != registry.generation:
            for setting, value in refresh(block):
                for inner in stack.blocks[depth + 1 :]:
                    if setting in (saved := dict(inner.saved)):
                        # That one overrules it, and is to go back to it.
                        block.saved.insert(0, (setting, saved[setting]))
                        inner.saved = list((saved | {setting: value}).items())
                        break
                else:
                    block.apply([(setting, value)])
    if GPU in registry.runtimes:
        registry.gpu.catch_up()


def on_import(library: Library) -> None:
    """Bring a library into this thread's blocks now, and into other threads' at their next use."""
    behind, kinds = [], library.follows
    if isinstance(library, Framework) and type(library).guard is not Framework.guard:
        kinds += tuple(library.kinds)
    for reference in stacks.valuerefs():
        stack = reference()
        if stack is not None and stack is not local.stack:
            if any(block.plan.request.where.kind in kinds for block in stack.blocks.copy()):
                stack.behind = True
                behind.append(reference)
    if behind:
        _trap(library, behind)
    _catch_up_or_warn(library)


def _catch_up_or_warn(library: Library) -> None:
    """Give this thread's open blocks the steps for a library that has just been imported."""
    try:
        catch_up(local.stack)
    except Exception as error:  # Raising would break the program's import statement.
        warn(f"{library.name} was imported inside a block, and cannot follow it: {error}")


def _trap(library: Library, behind: Sequence[weakref.ref[Stack]]) -> None:
    """Watch look-ups in the library's modules, until no thread that is alive is behind.

    No thread can run code in another, and a call of the library cannot be waited for, since nothing
    of it is hooked in that thread's blocks yet. But a call begins with a look-up such as
    ``torch.ones``. So each module gets a subclass whose ``__getattribute__`` has the looking thread
    catch up, and which puts the plain class back when its work is done.
    """

    def __getattribute__(module: Any, attribute: str) -> Any:
        if local.stack.behind:
            _catch_up_or_warn(library)
        plain = classes[id(module)]
        if not any((stack := each()) and stack.behind and stack.blocks for each in behind):
            for each in modules:
                each.__class__ = classes[id(each)]
        return plain.__getattribute__(module, attribute)

    modules = [
        module
        for name, module in sys.modules.copy().items()
        if name == library.module
        or (name.startswith(f"{library.module}.") and type(module) is ModuleType)
    ]
    classes: dict[int, Any] = {id(module): type(module) for module in modules}
    members = {"__getattribute__": __getattribute__}
    traps = {plain: type(plain.__name__, (plain,), members) for plain in set(classes.values())}
    for module in modules:
        module.__class__ = traps[classes[id(module)]]
