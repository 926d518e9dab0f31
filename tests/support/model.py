"""Random programs of blocks, tasks, errors, allocations and native guards, against a model.

The model is that the innermost guard which names a GPU decides. A program can also be run with the
frameworks' own guards in place of devctx's blocks, which shows that they follow the same model.
"""

import asyncio
import contextlib
import ctypes
import gc
import random
import signal
import sys
from typing import NamedTuple

import devctx

from . import driver, need, streams

torch, cupy, numba, core = map(need, ("torch", "cupy", "numba.cuda", "cuda.core"))
need("torch._dynamo")

GUARDS = [torch.cuda.device, cupy.cuda.Device, numba.gpus.__getitem__]
ALLOCATORS = [
    lambda: torch.zeros(2, device="cuda"),
    lambda: torch.zeros(2, device="cpu").cuda(),
    lambda: cupy.zeros(2),
    lambda: cupy.asarray([1.0]),
    lambda: cupy.add(1, 2),
    lambda: numba.device_array(2),
    lambda: allocate_in_cuda_core(core.Device()),
]
#: These were looked up before any block, and are where no hook can replace them.
STORED = [cupy.cuda.runtime.malloc, cupy.get_default_memory_pool().malloc, cupy.cuda.alloc]
compiled = torch.compile(lambda: torch.zeros(2), backend="eager", fullgraph=True)


@cupy.memoize(for_each_device=True)
def memoised():
    return cupy.empty(2)


def allocate_in_cuda_core(device):
    device.set_current()
    return cupy.from_dlpack(device.allocate(8, stream=device.default_stream))


def raw_allocation(function):
    address = ctypes.c_void_p()
    assert not function(ctypes.byref(address), ctypes.c_size_t(8))
    return address.value


class InCuPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, grad):
        ctx.seen += [driver.gpu_of(cupy.empty(1)), devctx.current_device()]
        streams.fill(out := torch.empty_like(grad), 0)
        streams.fill(cupy.asarray(out), 9)
        return out, None


class Raised(Exception):
    pass


class Place(NamedTuple):
    """Where the model says that a line of the program is."""

    gpu: int = 0
    #: The kind of the innermost block, and the ``lazy`` of the innermost on a GPU.
    kind: str | None = None
    lazy: bool | None = None
    in_gpu_block: bool = False
    #: A native guard is the thread's, and so must not be held across an await.
    in_native_guard: bool = False
    depth: int = 0


class Program:
    MOVES = [
        *["enter"] * 5,
        *["native", "use", "use", "ask", "read", "fail", "unseen", "unseen", "memoised"],
        *["backward", "side_stream", "dataset"],
    ]
    #: With these, the native guards would be wrong.
    OUT_OF_ORDER = ["tasks", "pause", "pause", "generator", "greenlets", "signal"]

    #: Whether JAX has, after which code that reads the driver's GPU follows it.
    has_run = False

    def __init__(self, seed, *, native=False):
        self.random, self.is_native, self.arrays = random.Random(seed), native, []
        self.in_tasks = seed % 2 and not native
        self.moves = self.MOVES + self.OUT_OF_ORDER * (not native) + ["compiled"] * (seed % 6 == 0)
        #: The GPUs that have to have a context, and the others that may.
        self.used, self.allowed = set(), set()
        self.named = set()

    def run(self):
        if self.in_tasks:
            asyncio.run(self.body(Place()))
        else:
            self.finish(self.body(Place()))

    @staticmethod
    def finish(coroutine):
        with contextlib.suppress(StopIteration):
            coroutine.send(None)

    async def body(self, place):
        for _ in range(self.random.randint(1, 4) if place.depth else 8):
            await getattr(self, self.random.choice(self.moves))(place)
            self.check(place)

    def check(self, place):
        if not self.is_native:
            may = self.used | self.allowed | (self.named if self.used else set())
            assert self.used <= set(driver.contexts()) <= may
            expected = f"cuda:{place.gpu}" if place.kind == "cuda" else "cpu"
            assert devctx.current_device() == expected

    async def nested(self, guard, place):
        if place.depth < 4:
            caught = Raised if self.random.random() < 0.7 or not place.depth else ()
            with contextlib.suppress(caught), guard():
                await self.body(place._replace(depth=place.depth + 1))

    @contextlib.contextmanager
    def native_block(self, gpu):
        with cupy.cuda.Device(gpu), torch.cuda.device(gpu), torch.device("cuda"):
            yield

    def block(self, place, gpu=None):
        """What makes a block's guard, and the place inside it. A device is often repeated."""
        if gpu is None:
            gpu = place.gpu if self.random.random() < 0.25 else self.random.randrange(4)
        lazy = self.random.choices([None, True, False], [14, 2, 1])[0]

        def guard():
            if lazy is None:
                self.named.add(gpu)
            elif not lazy:
                self.used.add(gpu)
            return self.native_block(gpu) if self.is_native else devctx.device_guard(gpu, lazy=lazy)

        return guard, place._replace(gpu=gpu, kind="cuda", lazy=lazy, in_gpu_block=True)

    # The moves

    async def enter(self, place):
        if self.random.random() < 0.15:
            on_host = (torch.device if self.is_native else devctx.device)("cpu")
            await self.nested(lambda: on_host, place._replace(kind="cpu"))
        else:
            await self.nested(*self.block(place))

    async def native(self, place):
        if place.in_gpu_block and place.depth < 4:
            self.used.add(gpu := self.random.randrange(4))
            guard = self.random.choice(GUARDS[:2] if self.is_native else GUARDS)(gpu)
            await self.nested(lambda: guard, place._replace(gpu=gpu, in_native_guard=True))

    async def fail(self, place):
        if place.depth:
            raise Raised

    async def use(self, place):
        self.arrays.append(self.random.choice(ALLOCATORS)())
        self.used.add(place.gpu)
        assert driver.gpu_of(self.arrays[-1]) == place.gpu
        assert driver.gpu_of(torch.zeros(2)) == (place.gpu if place.kind == "cuda" else None)

    async def ask(self, place):
        assert cupy.cuda.Device().id == place.gpu
        assert not torch.cuda.is_initialized() or torch.cuda.current_device() == place.gpu

    async def read(self, place):
        if self.arrays:
            assert devctx.to(self.random.choice(self.arrays), "numpy").size

    def sees_unseen_code_right(self, place):
        """Not in the two known limits, nor against the promise that comes with ``lazy=True``."""
        return place.in_gpu_block and (place.gpu in self.used if place.lazy else self.used)

    async def unseen(self, place):
        if self.sees_unseen_code_right(place):
            raw = [ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2, driver.runtime().cudaMalloc]
            function = self.random.choice(raw + STORED)
            memory = raw_allocation(function) if function in raw else function(8)
            self.used.add(place.gpu)
            assert driver.gpu_of(getattr(memory, "ptr", memory)) == place.gpu

    async def memoised(self, place):
        gpu = driver.gpu_of(memoised())  # Even where it may be wrong, it must spoil no later call.
        assert gpu == place.gpu or self.has_run
        self.used.add(gpu)
        self.allowed.add(place.gpu)

    async def backward(self, place):
        """CuPy works in the backward pass, on whichever stream torch has there."""
        if place.kind != "cuda":
            return
        self.used.add(place.gpu)
        shares = not self.is_native and self.random.random() < 0.5
        with devctx.stream() if shares else contextlib.nullcontext():
            x, seen = torch.empty(streams.SIZE, requires_grad=True), []
            (found,) = torch.autograd.grad(InCuPy.apply(x, seen), x, torch.empty_like(x))
        assert driver.gpu_of(found) == seen[0] == place.gpu
        assert self.is_native or seen[1] == f"cuda:{place.gpu}"
        assert set(streams.finish(found)) == {9}

    async def side_stream(self, place):
        """A library opens a block under its caller's stream, and CuPy writes to torch's tensor."""
        if self.is_native or not place.in_gpu_block:
            return
        self.used.add(place.gpu)
        with streams.side("torch"):
            out = streams.late("torch", 1)
            with devctx.device_of(out):
                streams.fill(view := devctx.to(out, "cupy"), 8)
            assert set(streams.finish(out)) == {8} and driver.gpu_of(view) == place.gpu

    async def dataset(self, place):
        """It holds a block across its yields."""
        guard, inner = self.block(place)

        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                with guard():
                    for _ in range(2):
                        yield driver.gpu_of(torch.empty(1)), driver.gpu_of(cupy.empty(1))

        self.used.add(inner.gpu)
        rows = torch.utils.data.DataLoader(Rows(), batch_size=None, collate_fn=tuple)
        if not self.is_native:
            assert list(rows) == [(inner.gpu, inner.gpu)] * 2

    async def greenlets(self, place):
        """Two take turns, each in a block."""

        def run(guard, inner):
            with guard():
                for _ in range(2):
                    greenlet.getcurrent().parent.switch()
                    self.finish(self.use(inner))
                    self.check(inner)

        greenlet = need("greenlet")
        left = [(greenlet.greenlet(run), self.block(place)) for _ in range(2)]
        while left := [(each, args) for each, args in left if not each.dead]:
            for each, args in left:
                each.switch(*args)
                self.check(place)

    async def signal(self, place):
        """Ctrl-C comes in a loop of blocks."""
        if sys.version_info < (3, 11):
            return
        guard, inner = self.block(place)
        with guard():  # An interrupted import is nothing that devctx could mend.
            self.finish(self.use(inner))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        gc.disable()  # JAX's callback for a collection would swallow the interrupt.
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, self.random.uniform(1e-5, 2e-4))
            while True:
                with guard():
                    pass
        gc.enable()

    async def compiled(self, place):
        if place.kind == "cuda":
            self.used.add(place.gpu)
            assert driver.gpu_of(compiled()) == place.gpu

    async def pause(self, place):
        if self.in_tasks and not place.in_native_guard:
            await asyncio.sleep(0)

    async def tasks(self, place):
        if self.in_tasks and not place.in_native_guard and place.depth < 3:
            inner = place._replace(depth=place.depth + 1)
            ends = await asyncio.gather(*map(self.body, [inner] * 3), return_exceptions=True)
            for error in ends:
                if error and not isinstance(error, Raised):
                    raise error

    async def generator(self, place):
        """It holds a block, which ends inside two later ones."""

        def holder(guard):
            with guard():
                yield

        if place.depth < 3 and not place.in_native_guard:
            first, held = self.block(place)
            (second, _), (third, inner) = self.block(held), self.block(held, held.gpu)
            next(steps := holder(first))
            with contextlib.suppress(Raised), second(), third():
                next(steps, None)
                await self.body(inner._replace(depth=place.depth + 2))
