"""Keeping ``cupy.memoize(for_each_device=True)`` right while a GPU is wanted.

It reads the driver's GPU in compiled code, past every hook. So it would find a result of that GPU,
or else file one of the wanted GPU under it. Each function has a table, with the GPU first in a key.
"""

from __future__ import annotations

import gc
import sys
from functools import partial
from typing import Any

import cupy

from ... import cuda
from ..._base.private import confirm
from ..._base.undo import Undo

Memo = dict[tuple[Any, ...], Any]


def _find() -> tuple[list[Memo], int]:
    """Return CuPy's list of tables, and how many references one has while its function runs."""
    function = cupy.memoize()(lambda: cupy)
    function()
    parts = gc.get_referents(*gc.get_referents(function))
    memos = [x for x in parts if type(x) is dict and list(x) == [(-1, ())]]
    (found,) = [x for x in gc.get_referrers(*memos) if type(x) is list and x not in (parts, memos)]
    count = cupy.memoize()(lambda: list(map(sys.getrefcount, found))[-1])
    in_a_call = count()
    confirm(in_a_call > count.__wrapped__(), "a memoised call does not hold its table")
    del found[-2:]
    return found, in_a_call


def _count_cupys_own() -> int:
    """Return how many of the first tables are those of CuPy's own functions."""
    own: set[int] = set()
    for closure in map(gc.get_referents, gc.get_referrers(*_memos)):
        modules = [str(getattr(each, "__module__", "")) for each in closure if callable(each)]
        if any(module.startswith("cupy") for module in modules):
            own.update(map(id, closure))
    return next((n for n, memo in enumerate(_memos) if id(memo) not in own), len(_memos))


# The collector does not look at what a program has frozen. To freeze it again would also freeze
# all that has been made since, which could then never be collected.
gc.unfreeze()
_memos, _IN_A_CALL = _find()
#: A hooked call comes before each of these.
_CUPYS_OWN = _count_cupys_own()


class _Gpu(int):
    """A GPU in a key, which matches only while it is the thread's."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return int(self) == other == cuda.current_gpu()


class _Marked:
    """How many results there were at the last `mark`."""

    count = 0


def mark() -> None:
    """Keep the results that there are now from being found for a GPU that is only wanted."""
    others = _memos[_CUPYS_OWN:]
    if others and (count := sum(map(len, others))) != _Marked.count:
        _Marked.count = count
        for memo in others:
            for key in list(memo):
                if type(key[0]) is int and key[0] >= 0:
                    memo[(_Gpu(key[0]), *key[1:])] = memo.pop(key)


def note(gpu: int) -> Undo | None:
    """If memoised calls are under way, return what drops the results that they file."""
    counts = list(map(sys.getrefcount, _memos))
    busy = [(x, len(x)) for x, n in zip(_memos, counts, strict=False) if n >= _IN_A_CALL]
    return partial(_forget, busy, gpu) if busy else None


def _forget(memos: list[tuple[Memo, int]], gpu: int) -> None:
    for memo, size in memos:
        for key in list(memo)[size:]:
            if int(key[0]) == gpu:
                memo.pop(key, None)
