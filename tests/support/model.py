"""Random programs of blocks, errors, allocations and native guards, against a simple model."""

import contextlib
import random

import devctx

from . import driver, need

torch, cupy, numba, core = map(need, ("torch", "cupy", "numba.cuda", "cuda.core"))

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


def allocate_in_cuda_core(device):
    device.set_current()
    return cupy.from_dlpack(device.allocate(8, stream=device.default_stream))


class Raised(Exception):
    pass


class Program:
    """The model: the innermost guard that names a GPU decides, and only use makes a context."""

    ACTIONS = ["enter"] * 4 + ["native", "use", "ask", "read", "raise"]

    def __init__(self, seed):
        self.random, self.contexts, self.arrays = random.Random(seed), set(), []

    def run(self, gpu, block, depth):
        for _ in range(self.random.randint(1, 4) if depth else 8):
            action = self.random.choice(self.ACTIONS)
            if action == "raise" and depth:
                raise Raised
            if action == "use":
                self.allocate(gpu, block)
            elif action == "more":
                self.more(gpu, block)
            elif action == "ask":
                assert cupy.cuda.Device().id == gpu
                assert not torch.cuda.is_initialized() or torch.cuda.current_device() == gpu
            elif action == "read" and self.arrays:
                assert devctx.to(self.random.choice(self.arrays), "numpy").size
            elif depth < 4:
                with contextlib.suppress(Raised if self.random.random() < 0.7 or not depth else ()):
                    self.enter(action == "native" and bool(block), gpu, block, depth + 1)
            assert set(driver.contexts()) == self.contexts
            on_gpu = block and block[-1] != "cpu"
            assert devctx.current_device() == (f"cuda:{gpu}" if on_gpu else "cpu")

    def allocate(self, gpu, block):
        self.arrays.append(self.random.choice(ALLOCATORS)())
        self.contexts.add(gpu)
        assert driver.gpu_of(self.arrays[-1]) == gpu
        assert driver.gpu_of(torch.zeros(2)) == (gpu if block and block[-1] != "cpu" else None)

    def enter(self, native, gpu, block, depth):
        new = self.random.randrange(4)
        if native and any(name != "cpu" for name in block):
            self.contexts.add(new)  # A native guard is not lazy.
            with self.random.choice(GUARDS)(new):
                self.run(new, block, depth)
        elif self.random.random() < 0.15:
            with devctx.device("cpu"):
                self.run(gpu, [*block, "cpu"], depth)
        else:
            lazy = self.random.random() < 0.9
            self.contexts |= set() if lazy else {new}
            with devctx.device_guard(new, lazy=lazy):
                self.run(new, [*block, f"cuda:{new}"], depth)
