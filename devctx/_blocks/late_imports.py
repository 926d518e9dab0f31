"""Bringing a library that is first imported inside a block into that block.

The importing thread catches up as the import ends. Guards are per thread, so any other thread
with an open block has to do so itself. It does at its next look-up of a name in the library.
"""

from __future__ import annotations

from .._base.errors import warn
from .._base.framework import Framework
from .._base.library import Library
from .._base.loading import part
from .stack import local, stacks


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
        part("_blocks.traps").set_in(library, behind)
    catch_up_or_warn(library)


def catch_up_or_warn(library: Library) -> None:
    """Give this thread's open blocks the steps for a library that has just been imported."""
    try:
        local.stack.catch_up()
    except Exception as error:  # Raising would break the program's import statement.
        warn(f"{library.name} was imported inside a block, and cannot follow it: {error}")
