"""Time the same work in each installed framework: python examples/benchmark.py cuda:0"""

import argparse
import importlib
import statistics
import time
from importlib.util import find_spec

import numpy

import devctx

MODULES = {
    "numpy": "numpy",
    "torch": "torch",
    "cupy": "cupy",
    "jax": "jax.numpy",
    "paddle": "paddle",
}


def seconds(work, device):
    devctx.synchronize(device)  # nothing earlier is still running,
    start = time.perf_counter()
    result = work()
    devctx.synchronize(device)  # and the work has been done, not merely queued
    del result
    return time.perf_counter() - start


def measure(name, data, device):
    xp = importlib.import_module(MODULES[name])
    x = devctx.to(data, name, device=device, copy=True)
    with devctx.device_guard(device, frameworks=[name]):
        times = [seconds(lambda: xp.tanh(x) * x + x, device) for _ in range(25)]
    return statistics.median(times[5:])  # the first calls compile kernels


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", nargs="?", default="auto")
parser.add_argument("--size", type=int, default=1024, help="the side of the square array")
options = parser.parse_args()

try:
    with devctx.device(options.device) as device:
        print(f"tanh(x) * x + x, {options.size} x {options.size} float32, on {device}")
except devctx.DevctxError as error:
    parser.error(str(error))

data = numpy.random.default_rng(0).random((options.size, options.size), dtype="float32")
for name in filter(find_spec, MODULES):
    try:
        print(f"{name:8}{measure(name, data, device) * 1e3:9.3f} ms")
    except (devctx.DevctxError, ImportError) as error:
        print(f"{name:8}left out: {str(error).split('. ')[0]}")
live = [str(each) for each in devctx.devices() if each.kind != "cpu" and each.initialized]
print("contexts:", ", ".join(live) or "none")
