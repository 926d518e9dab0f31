"""A pass over a ``DataLoader``. Its start and each of its steps run on the host.

A block that the dataset holds across a ``yield`` is suspended between the steps, as in a decorated
generator.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from ..._base.hooks import Hook, lasting
from ..._base.locations import CPU
from ..._base.registry import registry
from ..._blocks.decorator import Body
from ..._blocks.opener import Opener
from ..._blocks.plan import Plan, Request
from .default_device import has_a_block

Function = Callable[..., Any]


class _Unnamed(Opener[None]):
    """A block on the host for some frameworks, which leaves `current_device` as it is."""

    def __init__(self, *names: str) -> None:
        self.request = Request(CPU, None, frozenset(names))

    @registry.cached
    def _plan(self) -> Plan:
        return Plan(self.request, None, None)


_ON_HOST, _IDLE = _Unnamed("torch"), _Unnamed()


def start(original: Function, loader: Any) -> Any:
    """Return a loader's iterator."""
    iterator = _run(body := Body(_IDLE._plan), original, loader)
    # The iterators' classes are private, so each is wrapped when it first turns up.
    if inspect.isfunction(type(iterator).__next__):
        iterator._devctx_body = body
        _hook_steps(iterator.__class__)
    return iterator


@cache
def _hook_steps(cls: type) -> None:
    lasting.add([Hook(cls, "__next__", _step)])


def _step(original: Function) -> Function:
    def hook(iterator: Any) -> Any:
        body = vars(iterator).setdefault("_devctx_body", Body(_IDLE._plan))
        return _run(body, original, iterator)

    return hook


def _run(body: Body, function: Function, argument: object) -> Any:
    with _ON_HOST if has_a_block() else nullcontext():
        return body.run(function, argument)
