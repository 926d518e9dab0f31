"""Bringing a library that is first imported inside a block into that block.

The importing thread catches up as the import ends. Guards are per thread, so any other thread
with an open block has to do so itself. It does at its next use of the library.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, ModuleType
from typing import Any

from .._base.errors import warn
from .._base.framework import Framework
from .._base.hooks import NONE, Hook, Hooks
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
    """Watch for uses of the library, until no thread that is alive is behind.

    No thread can run code in another. But a call begins with a look-up such as ``torch.ones``, or
    soon makes one. So each module gets a subclass whose ``__getattribute__`` has the looking thread
    catch up. A compiled function makes none, so those that take a device are hooked as well.
    """

    def notice() -> None:
        if local.stack.behind:
            _catch_up_or_warn(library)
        if not any((stack := each()) and stack.behind and stack.blocks for each in behind):
            for each in modules:
                each.__class__ = classes[id(each)]
            factories.reduce(lambda: NONE)

    def __getattribute__(module: Any, attribute: str) -> Any:
        notice()
        return classes[id(module)].__getattribute__(module, attribute)

    def noticing(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any, **kwargs: Any) -> Any:
            notice()
            return original(*args, **kwargs)

        return hook

    top, factories = sys.modules[library.module], Hooks()
    compiled = {name: x for name, x in vars(top).items() if type(x) is BuiltinFunctionType}
    factories.add(Hook(top, x, noticing) for x in compiled if "device" in str(compiled[x].__doc__))
    modules = [top] + [
        module
        for name, module in sys.modules.copy().items()
        if name.startswith(f"{library.module}.") and type(module) is ModuleType
    ]
    classes: dict[int, Any] = {id(module): type(module) for module in modules}
    members = {"__getattribute__": __getattribute__}
    traps = {plain: type(plain.__name__, (plain,), members) for plain in set(classes.values())}
    factories.install()
    for module in modules:
        module.__class__ = traps[classes[id(module)]]
