"""Finding a write to a function's copy of an argument, which the caller would not see.

On a GPU, a comparison is queued behind the function's work. The host waits for it in a bridge's
first call there, which finds most writes. A later one is read once it is done, at the next call or
at `synchronize`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import DevctxError, ExchangeError
from .._base.loading import part
from .._base.locations import GPU
from .._base.registry import registry
from .._blocks import sharing
from .._exchange.places import host_framework
from .crossing import on_host

if TYPE_CHECKING:
    from .call import Call

#: Up to this many bytes, two arrays take less time to download than to compare with kernels.
SMALL = 1 << 16
_QUEUEING = {"cupy": "_bridge.cupy", "torch": "_bridge.torch.comparing"}


class Comparison(NamedTuple):
    """Two arrays in pinned memory, which will differ if there was a write."""

    is_done: Callable[[], bool]
    wait: Callable[[], object]
    first: Any
    second: Any

    def differs(self) -> bool:
        return bool(self.first.tobytes() != self.second.tobytes())


_queued: deque[tuple[str, Comparison]] = deque()


def check(call: Call, copies: Sequence[Any], originals: Sequence[Any]) -> None:
    """Raise if the function has written to one of the copies."""
    callee, bridge, is_compared_on_gpu = call.callee, call.bridge, False
    for copy, original in zip(copies, originals, strict=True):
        if callee.keeps_readonly and not callee.is_sparse(original):
            continue  # It is a read-only view.
        is_marked = call.autodiff and call.autodiff.is_marked_as_written(copy)
        where = callee.locate(original)
        if is_marked:
            raise _error(bridge.__name__)
        if where.kind == GPU and registry.gpu.capturing(where.index):
            continue  # Nothing has run yet, and a wait would spoil the capture.
        if where.kind != GPU or callee.name not in _QUEUEING or callee.is_sparse(original):
            is_written = all(_state(copy, x) != _state(original, x) for x in (False, True))
        else:
            raise_for_earlier()
            comparison = part(_QUEUEING[callee.name]).compare(copy, original)
            is_compared_on_gpu = True
            # In eager code, a callee that marks no write at all is always waited for.
            if bridge.has_run_on_gpu and (is_marked is False or call.crossing.relay):
                _queued.append((bridge.__name__, comparison))
                continue
            comparison.wait()
            is_written = comparison.differs()
        if is_written:
            raise _error(bridge.__name__)
    if is_compared_on_gpu:
        bridge.has_run_on_gpu = True


def _state(array: Any, is_tidied: bool) -> object:
    """Return an array's bytes. SciPy may tidy a sparse matrix, just to read it."""
    try:
        array, host = on_host(array), host_framework()
        if not (host.is_sparse(array) and (formats := host.sparse())):
            return array.tobytes()
        if is_tidied:
            array = array.copy()
            array.sum_duplicates()
        parts = formats.split(array, may_copy=True)
    except ExchangeError:  # It has no memory to look at.
        return None
    return parts.shape, [x.tobytes() for x in (parts.values, *parts.indices)]


def raise_for_earlier() -> None:
    """Read the comparisons that are done."""
    for _ in range(len(_queued)):
        try:
            name, comparison = _queued.popleft()
        except IndexError:  # Another thread is reading them too.
            return
        if not comparison.is_done():
            _queued.appendleft((name, comparison))
            return
        if comparison.differs():
            raise _error(name, " in an earlier call")


def _error(name: str, when: str = "") -> DevctxError:
    return DevctxError(
        f"the bridge to {name}: it wrote to one of its arguments{when}, and the caller would not "
        "see that. Return the new values, or write to a copy."
    )


sharing.after_waits.append(raise_for_earlier)
