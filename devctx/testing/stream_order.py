"""The conformance suites for a library on NVIDIA's GPUs: placement, deferral and stream order."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from .. import cuda
from .._base.buffer import Buffer
from .._base.cuda_library import overrides
from .._base.framework import Framework
from .._base.library import Library
from .._base.locations import DeviceLike, Location, Stream
from .._base.registry import registry
from .._base.undo import undoing
from .._blocks.device import device, device_guard, devices
from .._blocks.sharing import stream
from .._cuda import driver, streams
from .._cuda.libraries import cuda_libraries
from .._exchange.api import to
from .assertions import NotTried, expect, expect_blocks_to_nest

_SIZE = 4096
_PAUSE_MS = 200


class LibrarySuite:
    """The GPUs are taken from the last to the first, so that each is fresh when its turn comes.

    Args:
        library: The library's adapter.
        use: Does some work with the library, and returns the GPU that it was done on.
    """

    def __init__(self, library: Library, use: Callable[[], DeviceLike]) -> None:
        self.library, self.use = library._on_gpus(), use
        self.gpus = range(len(devices("cuda")))[::-1]
        expect(self.gpus, "there is no GPU to check it on")
        registry.gpu.note_imports()
        cuda_libraries.update(start=False)
        #: For each first use during which some other GPU had no context, those that gained one.
        self.strays: list[set[int]] = []

    def expect_use_on(self, gpu: int, when: str, guarded: bool = True) -> None:
        """Use the library once, and fail unless that was on this GPU."""
        found = device(self.use())
        on_host = not guarded and found.kind == "cpu"  # Outside a block, that may be its default.
        expect(
            on_host or found is device(gpu),
            f"its first use {when} was on {found}, and not on cuda:{gpu}",
        )

    def require_several_gpus(self) -> None:
        if len(self.gpus) == 1:
            raise NotTried("its work was right, but with one GPU there is no wrong one to land on")

    def check_its_hooks_fit(self) -> None:
        reason = cuda_libraries.broken.get(self.library.name)
        expect(reason is None, f"its hooks cannot be installed: {reason}")
        if self.library.name in cuda_libraries.unhooked:
            raise NotTried("it has no hooks")

    def check_an_empty_block_creates_no_context(self) -> None:
        if without_hooks := [*cuda_libraries.unhooked, *cuda_libraries.broken]:
            raise NotTried(f"blocks defer nothing, since {without_hooks[0]} has no hooks")
        if all(map(cuda.has_context, self.gpus)):
            raise NotTried("every GPU has a context already")
        had_started = driver.started()
        expect_blocks_to_nest(devices("cuda"), lambda: None)
        expect(driver.started() == had_started, "an empty block started the driver")

    def check_its_first_use_is_on_the_blocks_gpu(self) -> None:
        """Also note any stray context for the next check, since a GPU has only one first use."""
        for gpu in self.gpus[:-1] or self.gpus:  # GPU 0 is where a missed use would land anyway.
            unused = set(self.gpus) - {gpu, *cuda.gpus_in_use()}
            with device_guard(gpu, lazy=True):
                self.expect_use_on(gpu, "in a block")
            if unused:
                self.strays.append(unused & set(cuda.gpus_in_use()))
        self.require_several_gpus()

    def check_its_first_use_gives_no_other_gpu_a_context(self) -> None:
        if cuda_libraries.broken:
            raise NotTried(
                f"blocks defer nothing, since {next(iter(cuda_libraries.broken))} has no hooks"
            )
        if getattr(self.library, "leaves_context", False):
            raise NotTried("it is free to start on every GPU")
        if not self.strays:
            raise NotTried("no other GPU was without a context")
        gained = sorted(set().union(*self.strays))
        expect(not gained, f"GPUs {gained} got contexts, though no block had named them")

    def check_it_comes_back_from_a_block(self) -> None:
        """The library follows an inner block there and back, and the end of the outermost one."""
        last, first = self.gpus[0], self.gpus[-1]
        # Without hooks, a use after the outermost block is beyond devctx.
        if self.library.name not in cuda_libraries.unhooked:
            self.expect_use_on(cuda.current_gpu(), "after a block", guarded=False)
        with device(first):
            with device(last):
                self.expect_use_on(last, "in an inner block")
            self.expect_use_on(first, "after an inner block")
        self.require_several_gpus()

    def check_it_joins_a_shared_stream(self) -> None:
        if not overrides(self.library, "use_stream"):
            raise NotTried("it has no use_stream")
        where = Location("cuda", self.gpus[0])
        with device(where.index):
            before = self.library.stream(where)
            with stream() as shared:
                inside = self.library.stream(where)
            after = self.library.stream(where)
        expect(inside and inside.handle == shared.handle, f"its stream is {inside} in a block")
        expect(before and after and before[:2] == after[:2], f"its stream is left as {after}")


class StreamOrderSuite:
    """Each check queues a write behind a pause, and hands the memory over at once."""

    def __init__(self, framework: Framework) -> None:
        import numpy

        self.framework, self.where = framework, Location("cuda", devices("cuda")[-1].index or 0)
        self.zeros = numpy.zeros(_SIZE, "u1")

    @contextmanager
    def array_and_other_stream(self) -> Iterator[tuple[Any, Stream]]:
        """Zeros in the framework, which is on a stream of its own if it can be."""
        own: Any = nullcontext()
        if registry.gpu.shares_streams(self.framework):
            own = stream()
        with device(self.where.index), own:
            self.zeros[:] = 0
            array = to(self.zeros, self.framework.name, device=self.where.index)
            driver.synchronize(self.where.index)
            other, give_back = streams.take(self.where.index)
            with undoing(give_back):
                yield array, other

    def write_late(self, address: int, on: Stream) -> None:
        """Queue a pause and then a write, and show that a reader that does not wait sees zeros."""
        reader, give_back = streams.take(on.gpu)
        with undoing(give_back), cuda.on_gpu(on.gpu):
            _queue_a_pause(on)
            streams.fill(address, 7, _SIZE, on)
            streams.read(self.zeros.ctypes.data, address, _SIZE, reader)
        if self.zeros.all():
            raise NotTried("its control passed too, which was a read that did not wait")

    def check_it_waits_for_a_producer(self) -> None:
        """As a target, the framework reads only after the producer's stream has written."""
        with self.array_and_other_stream() as (array, other):
            own = self.framework.export(array, None)
            producer = Buffer(own.pointer, own.shape, None, own.dtype, owner=own, device=own.device)
            producer.make_ready = lambda handle: cuda.order(other, Stream(other.gpu, handle or 0))
            to(to(producer, self.framework.name), "numpy")  # A first time could outlast the pause.
            self.write_late(own.pointer, other)
            seen = to(to(producer, self.framework.name), "numpy")
        expect((seen == 7).all(), "it read an array before the producer's stream had written it")

    def check_a_consumer_waits_for_it(self) -> None:
        """As a source, the framework's stream is waited for by a consumer on another."""
        with self.array_and_other_stream() as (array, other):
            own = self.framework.stream(self.where) or Stream(other.gpu, 0)
            self.write_late(self.framework.export(array, None).pointer, own)
            lent = registry.gpu.lend(self.framework, array, other)
            seen = to(cuda.download(lent, other), "numpy")
        expect((seen == 7).all(), "a consumer read its array before its stream had written it")


def _queue_a_pause(on: Stream) -> None:
    """Have the driver call the system's sleep. Some releases of the bindings would hold the GIL."""
    if sys.platform == "win32":
        library, sleep, length = "nvcuda.dll", ctypes.CDLL("kernel32").Sleep, _PAUSE_MS
    else:
        library, sleep, length = "libcuda.so.1", ctypes.CDLL(None).usleep, 1000 * _PAUSE_MS
    handle = ctypes.c_void_p(on.handle or 1)
    status = ctypes.CDLL(library).cuLaunchHostFunc(handle, sleep, ctypes.c_void_p(length))
    expect(not status, f"the driver refused a pause, with status {status}")
