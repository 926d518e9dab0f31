"""Streams in the CUDA driver: making them, ordering one after another, and copying on them.

One stream waits for another through an event, so the host never has to. An event has to be recorded
in its stream's own context, and a default stream's handle means that of the current context. So
most functions here push a context for a moment, and leave the thread's own as it was.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from .._base.buffer import PLAIN_DTYPES, Buffer, host_buffer
from .._base.loading import load
from .._base.locations import Stream
from .._base.undo import Undo
from . import driver
from .switch import Switch, local

#: The handles of the default streams, which are on any GPU. The driver is never given 0, which
#: means the second of them under CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM=1.
_LEGACY, PER_THREAD = 1, 2
_NON_BLOCKING, _DISABLE_TIMING = 1, 2

#: The handles of the streams that devctx has made. None is ever destroyed: autograd, allocators
#: and graphs all go on using a stream long after its block.
permanent: set[int] = set()
#: By GPU, each with a weak reference to the state of the thread that had it last.
_idle: defaultdict[int, dict[Stream, weakref.ref[Switch]]] = defaultdict(dict)
#: By GPU. An event can be recorded again as soon as a wait for it has been queued.
_events: defaultdict[int, list[Any]] = defaultdict(list)


def take(gpu: int) -> tuple[Stream, Undo]:
    """A stream that no block has, and what gives it back.

    The last one given back comes first, because allocators reuse memory only within a stream. One
    of another thread's will not do, since that may still use and free memory from its block.
    """
    idle, own = _idle[gpu], local.switch
    for stream, thread in reversed(idle.copy().items()):
        is_free = thread() in (own, None) and not is_captured(stream.handle)
        if is_free and idle.pop(stream, None) is not None:
            break
    else:
        with driver.Pushed(driver.context(gpu)):
            stream = Stream(gpu, int(driver.call("cuStreamCreate", _NON_BLOCKING)))
        permanent.add(stream.handle)
    return stream, partial(idle.__setitem__, stream, weakref.ref(own))


def from_protocol(gpu: int, handle: int | None) -> Stream:
    """DLPack and the CUDA array interface call the legacy stream None or 1."""
    return Stream(gpu, 0 if handle is None or handle == 1 else handle)


def _context(stream: Stream) -> Any:
    """The stream's own context, which need not be a primary one."""
    if stream.handle > PER_THREAD and stream.handle not in permanent:
        return driver.call("cuStreamGetCtx", stream.handle)
    return driver.context(stream.gpu)


def gpu_of(handle: int) -> int | None:
    """The GPU that a stream was made on, or None for a default stream."""
    if handle <= PER_THREAD:
        return None
    with driver.Pushed(driver.call("cuStreamGetCtx", handle)):
        return int(driver.call("cuCtxGetDevice"))


def is_captured(handle: int) -> bool:
    """Whether a stream's work is being recorded in a graph. The legacy stream's never is."""
    if handle <= _LEGACY:
        return False
    status, capture = driver.api().cuStreamIsCapturing(handle)
    if status and handle == PER_THREAD:  # No context is current, so the thread has no such stream.
        return False
    if status:
        raise driver.refusal("cuStreamIsCapturing", status)
    return bool(capture)


def touches_capture(stream: Stream) -> bool:
    """Also true of the legacy stream, while a stream that would wait for it is being captured."""
    with driver.Pushed(driver.context(stream.gpu)):  # A finaliser's thread may have no context.
        if stream.handle > PER_THREAD:
            return is_captured(stream.handle)
        return bool(driver.api().cuStreamIsCapturing(_LEGACY)[0])


def _anywhere(stream: Stream) -> int:
    """A handle that serves in any thread. The legacy stream is ordered with each per-thread one."""
    if stream.handle > PER_THREAD or is_captured(stream.handle):
        return stream.handle
    return _LEGACY


def order(first: Stream, then: Stream) -> None:
    """Make ``then`` wait for what is queued on ``first``. The host does not wait."""
    if driver.Fork.too_late or (first.handle == then.handle and first.gpu == then.gpu):
        return
    context = _context(first)
    is_primary = context == driver.context(first.gpu)  # Any other may yet be destroyed.
    with driver.Pushed(context):
        try:
            event = (_events[first.gpu] if is_primary else []).pop()
        except IndexError:
            event = driver.call("cuEventCreate", _DISABLE_TIMING)
        driver.call("cuEventRecord", event, _anywhere(first))
        with driver.Pushed(driver.context(then.gpu)):  # A default stream is the current context's.
            driver.call("cuStreamWaitEvent", _anywhere(then), event, 0)
        if is_primary:
            _events[first.gpu].append(event)
        else:
            driver.call("cuEventDestroy", event)


def wait(stream: Stream) -> None:
    """Have the host wait for a stream, without harm to the capture of some other."""
    with driver.Pushed(_context(stream)):
        if status := _call_relaxed(driver.api().cuStreamSynchronize, _anywhere(stream)):
            raise driver.refusal("cuStreamSynchronize", status)


def _call_relaxed(function: Callable[[Any], Any], handle: object) -> Any:
    """Return a driver call's status. It is made in the mode that spoils no stream's capture."""
    relaxed = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    earlier = driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        return function(handle)[0]
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", earlier)


def copy(target: int, to: Stream, source: int, from_: Stream, size: int) -> None:
    """Copy bytes within a GPU or to another, in order with both streams, touching no third GPU."""
    if not size:
        return
    order(from_, to)
    if to.gpu == from_.gpu:  # A peer copy could not be captured.
        _queue(to, "cuMemcpyDtoDAsync", target, source, size)
    else:
        _connect(to.gpu, from_.gpu)
        _connect(from_.gpu, to.gpu)
        ends = (target, driver.context(to.gpu), source, driver.context(from_.gpu))
        _queue(to, "cuMemcpyPeerAsync", *ends, size)
    order(to, from_)


def _queue(stream: Stream, name: str, *args: object) -> None:
    """Call a function whose last arguments are a size and a stream, unless the size is 0."""
    if args[-1]:
        with driver.Pushed(_context(stream)):
            driver.call(name, *args, stream.handle or _LEGACY)


def upload(target: int, buffer: Buffer, stream: Stream) -> None:
    """Queue a copy of compact host memory to a GPU."""
    _queue(stream, "cuMemcpyHtoDAsync", target, buffer.pointer, buffer.size * buffer.itemsize)


def fill(target: int, value: int, size: int, stream: Stream) -> None:
    """Queue the writing of equal bytes."""
    _queue(stream, "cuMemsetD8Async", target, value, size)


def read(target: int, source: int, size: int, stream: Stream) -> None:
    """Copy bytes to the host after the work on a stream, and wait for that."""
    _queue(stream, "cuMemcpyDtoHAsync", target, source, size)
    wait(stream)


def download(buffer: Buffer, stream: Stream) -> Buffer:
    """A compact copy on the host, of GPU memory in any layout, after the work on a stream."""
    numpy = load("numpy")
    if buffer.c_ordered and buffer.dtype in PLAIN_DTYPES:
        host = host_buffer(numpy.empty(buffer.shape, buffer.dtype))
        read(host.pointer, buffer.pointer, host.size * host.itemsize, stream)
        return host
    span = buffer.span
    block = numpy.empty(len(span), "u1")
    read(block.ctypes.data, span.start, len(span), stream)
    start = block.ctypes.data + buffer.pointer - span.start  # It need not be the lowest.
    return Buffer(start, buffer.shape, buffer.strides, buffer.dtype, owner=block).copy_on_host()


def mark(stream: Stream) -> Callable[[], bool]:
    """A function that says whether the work queued now has run. Once it has, ask no more."""
    with driver.Pushed(_context(stream)):
        event = driver.call("cuEventCreate", _DISABLE_TIMING)
        driver.call("cuEventRecord", event, _anywhere(stream))

    def done() -> bool:
        with driver.Pushed(driver.context(stream.gpu)):
            if _call_relaxed(driver.api().cuEventQuery, event):  # It is not ready.
                return False
            driver.call("cuEventDestroy", event)
            return True

    return done


@cache
def _connect(gpu: int, peer: int) -> bool:
    """Let one GPU reach another directly, if it can. Without that, a copy goes through the host."""
    if not driver.call("cuDeviceCanAccessPeer", gpu, peer):
        return False
    with driver.Pushed(driver.context(gpu)):  # It may be enabled already, or have too many peers.
        return not driver.api().cuCtxEnablePeerAccess(driver.context(peer), 0)[0]
