"""The contexts that each way of writing a block leaves behind, each in a process of its own."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import cupy
import pynvml
import torch

import devctx
from tests.support import driver

GUARDS = ["devctx.device({})", "torch.device({})", "torch.cuda.device({})", "cupy.cuda.Device({})"]
BODIES = {"nothing": "pass", "a tensor and a CuPy array": "torch.zeros(3), cupy.zeros(3)"}


def memory_in_use():
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)


def leftovers(code):
    memory, start = memory_in_use(), time.perf_counter()
    exec(code, {"cupy": cupy, "devctx": devctx, "torch": torch})
    cost = {"ms": 1e3 * (time.perf_counter() - start), "mib": (memory_in_use() - memory) >> 20}
    return {"contexts": driver.contexts()} | ({} if driver.SIMULATED else cost)


def rows():
    gpu = min(1, sum(each.kind == "cuda" for each in devctx.devices()) - 1)
    guards = [guard.format(f"'cuda:{gpu}'" if "cuda" not in guard else gpu) for guard in GUARDS]
    for label, guard in [
        *zip(guards, guards, strict=True),
        ("the three stacked", ", ".join(guards[1:])),
    ]:
        for makes, body in BODIES.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                found = fresh.submit(leftovers, f"with {guard}: {body}").result()
            yield {"block": label, "makes": makes} | found
