"""Streams in the CUDA driver: making them, ordering one after another, and copying on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from ...plugin import Stream, Undo
from . import driver

#: The largest handle of a default stream, which is the per-thread one. They are on any GPU.
_PER_THREAD = 2
_NON_BLOCKING, _DISABLE_TIMING, _RELAXED_CAPTURE = 1, 2, 2

#: The handles of the streams that devctx has made. None is ever destroyed: autograd, allocators
#: and graphs all go on using a stream long after its block.
lasting: set[int] = set()
_idle: defaultdict[int, list[Stream]] = defaultdict(list)
#: By GPU. An event can be recorded again as soon as a wait for it has been queued.
_events: defaultdict[int, list[Any]] = defaultdict(list)


def take(gpu: int) -> tuple[Stream, Undo]:
    """A stream that no block has, and what gives it back.

    The last one given back comes first, because allocators reuse memory only within a stream.
    """
    idle, unfit = _idle[gpu], []
    try:
        while is_capturing(stream := idle.pop()):  # It stays in a capture until that ends.
            unfit.append(stream)
    except IndexError:
        with driver.Pushed(driver.context(gpu)):
            stream = Stream(gpu, int(driver.call("cuStreamCreate", _NON_BLOCKING)))
        lasting.add(stream.handle)
    idle += unfit
    return stream, partial(idle.append, stream)


def _context(stream: Stream) -> Any:
    """The stream's own context, which need not be a primary one."""
    if stream.handle > _PER_THREAD:
        return driver.call("cuStreamGetCtx", stream.handle)
    return driver.context(stream.gpu)


def gpu_of(handle: int) -> int | None:
    """The GPU that a stream was made on, or None for a default stream."""
    if handle <= _PER_THREAD:
        return None
    with driver.Pushed(driver.call("cuStreamGetCtx", handle)):
        return int(driver.call("cuCtxGetDevice"))


def is_capturing(stream: Stream) -> bool:
    """Whether the stream's work is being recorded in a graph. The legacy stream's never is."""
    return stream.handle > _PER_THREAD and bool(driver.call("cuStreamIsCapturing", stream.handle))


def touches_capture(stream: Stream) -> bool:
    """Also true of the legacy stream, while a stream that would wait for it is being captured."""
    if stream.handle > _PER_THREAD:
        return is_capturing(stream)
    with driver.Pushed(driver.context(stream.gpu)):
        return bool(driver.api().cuStreamIsCapturing(0)[0])


def _anywhere(stream: Stream) -> int:
    """A handle that serves in any thread. The legacy stream is ordered with each per-thread one."""
    return 0 if stream.handle == _PER_THREAD else stream.handle


def order(first: Stream, then: Stream) -> None:
    """Make ``then`` wait for what is queued on ``first``. The host does not wait."""
    if driver.Fork.too_late or first[:2] == then[:2]:
        return
    context, waiter = _context(first), _anywhere(then)
    primary = context == driver.context(first.gpu)
    spare = _events[first.gpu] if primary else []  # Any other context may be destroyed.
    with driver.Pushed(context):
        try:
            event = spare.pop()
        except IndexError:
            event = driver.call("cuEventCreate", _DISABLE_TIMING)
        driver.call("cuEventRecord", event, _anywhere(first))
        if waiter > _PER_THREAD or (primary and then.gpu == first.gpu):
            driver.call("cuStreamWaitEvent", waiter, event, 0)
        else:  # A default stream is that of whichever context is current.
            with driver.Pushed(driver.context(then.gpu)):
                driver.call("cuStreamWaitEvent", waiter, event, 0)
        spare.append(event) if primary else driver.call("cuEventDestroy", event)


def wait(stream: Stream) -> None:
    """Have the host wait for a stream, without harm to the capture of some other."""
    with driver.Pushed(_context(stream)), _relaxed():
        driver.call("cuStreamSynchronize", _anywhere(stream))


@contextmanager
def _relaxed() -> Iterator[None]:
    relaxed = driver.api().CUstreamCaptureMode(_RELAXED_CAPTURE)
    earlier = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", earlier)


def copy(target: int, to: Stream, source: int, from_: Stream, size: int) -> None:
    """Copy bytes within a GPU or to another, in order with both streams, touching no third GPU."""
    if not size:
        return
    order(from_, to)
    with driver.Pushed(_context(to)):
        if to.gpu == from_.gpu:  # A peer copy could not be captured.
            driver.call("cuMemcpyDtoDAsync", target, source, size, to.handle)
        else:
            _connect(to.gpu, from_.gpu), _connect(from_.gpu, to.gpu)
            ends = (target, driver.context(to.gpu), source, driver.context(from_.gpu))
            driver.call("cuMemcpyPeerAsync", *ends, size, to.handle)
    order(to, from_)


def read(target: int, source: int, stream: Stream, size: int) -> None:
    """Copy bytes from a GPU to the host, after the work on a stream, and wait for them."""
    if size:
        with driver.Pushed(_context(stream)):
            driver.call("cuMemcpyDtoHAsync", target, source, size, stream.handle)
        wait(stream)


@cache
def _connect(gpu: int, peer: int) -> bool:
    """Let one GPU reach another directly, if it can. Without that, a copy goes through the host."""
    if not driver.call("cuDeviceCanAccessPeer", gpu, peer):
        return False
    with driver.Pushed(driver.context(gpu)):  # It may be enabled already, or have too many peers.
        return not driver.api().cuCtxEnablePeerAccess(driver.context(peer), 0)[0]
