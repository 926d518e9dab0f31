"""Objects that are moved by their own ``to(device)``, such as a graph's batch.

Such a method knows best what is to move, but it may work in place, may return before a copy has
finished, and cannot skip anything. So it is called on a *twin* of the object, and its result is
then compared with the original. Nothing is assumed of what it did to an array, so none is tied.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from ..._base.errors import ExchangeError, warn_once
from ..._base.framework import Framework
from ..._base.locations import GPU, Location
from ..._base.registry import registry
from ..options import Options
from ..places import on_host, visiting
from .kinds import branch_of, registered_opener, with_state
from .leftovers import Leftovers
from .twins import SettingBack, Twinning


def move(node: Any, options: Options, skip: Collection[object], search: Leftovers) -> Any:
    """The moved object, or None if no framework's users would move it by its own method."""
    where: Any = options.where
    if options.casts or options.detach or options.copy is not None or registered_opener(type(node)):
        return None
    for framework in registry.frameworks():
        is_fit = options.target in (None, framework) and where.kind in framework.kinds
        if is_fit and framework._moves_itself(node) and _takes_a_device(node.to):
            break
    else:
        return None
    found = list(search.arrays([node]))
    arrays = [each for each in found if framework.owns(type(each))]
    has_others = len(arrays) < len(found)
    if not arrays or ((skip or has_others) and branch_of(node)):  # The walk can do better.
        return None
    if has_others and (options.target or not on_host(where)):
        warn_once(
            f"this {type(node).__name__} moves itself, and that leaves behind any of its "
            f"arrays that are not {framework.name}'s. Convert those first."
        )
    moved = _move_a_twin(node, framework, arrays, where, search)
    if skip:
        SettingBack(node, moved, skip).visit(moved)
    for name in map(str, skip):  # A property may keep its array under another name.
        old = getattr(node, name, None)
        if framework.owns(type(old)) and old is not getattr(moved, name):
            try:
                setattr(moved, name, old)
            except AttributeError:
                raise ExchangeError(
                    f"this {type(node).__name__} moves itself, and its {name} cannot be set "
                    "back for skip=. Move the object in a call of its own."
                ) from None
    return with_state(moved, node)


def _move_a_twin(
    node: Any, framework: Framework, arrays: list[Any], where: Location, search: Leftovers
) -> Any:
    twinning = Twinning(search)
    twin = twinning.visit(node)
    undo_moves = framework._watch_memory(arrays)
    # A TensorDict waits for the current GPU after a download, and would give that a context.
    with visiting(where, framework.locate(arrays[0])):
        try:
            moved = twin.to(framework.native(where))
        finally:
            has_changed = any([undo_moves(), twinning.restore_shared()])
    if has_changed:
        raise ExchangeError(
            f"this {type(node).__name__}'s own to() changes a part of the original, such as a "
            "module, and that has been undone. Call the method yourself if you mean that."
        )
    if on_host(where):  # The method may not have waited for its copies.
        for kind, index in set(map(framework.locate, arrays)):
            if kind == GPU:
                registry.gpu.synchronize(index)
    return twin if moved is None else moved


def _takes_a_device(method: Any) -> bool:
    """Whether an object's ``to`` can be called with one argument."""
    try:
        inspect.signature(method).bind("device")
    except TypeError:
        return False
    except ValueError:  # It is compiled, and has no signature.
        pass
    return True
