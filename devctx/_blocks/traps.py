"""Having a thread catch up with a library that another thread has imported."""

from __future__ import annotations

import sys
import weakref
from types import ModuleType
from typing import Any

from .._base.library import Library
from .late_imports import catch_up_or_warn
from .stack import Stack, local


def set_in(library: Library, behind: list[weakref.ref[Stack]]) -> None:
    """Watch look-ups in the library's modules, until no thread that is alive is behind.

    No thread can run code in another, and a call of the library cannot be waited for, since nothing
    of it is hooked in that thread's blocks yet. But a call begins with a look-up such as
    ``torch.ones``. So each module gets a subclass whose ``__getattribute__`` has the looking thread
    catch up, and which puts the plain class back when its work is done.
    """

    def __getattribute__(module: Any, attribute: str) -> Any:
        if local.stack.behind:
            catch_up_or_warn(library)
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
