"""Time the same work in each installed framework: python examples/benchmark.py cuda:0"""

import argparse
import importlib

import numpy

import devctx

MODULES = {
    "numpy": "numpy",
    "torch": "torch",
    "cupy": "cupy",
    "jax": "jax.numpy",
    "paddle": "paddle",
}


def work(name, data, device):
    xp, x = importlib.import_module(MODULES[name]), devctx.to(data, name, device=device, copy=True)
    return lambda: xp.tanh(x) * x + x


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("device", nargs="?", default="auto", type=devctx.device)
parser.add_argument("--size", type=int, default=1024, help="the side of the square array")
options = parser.parse_args()

try:
    device = devctx.set_device(options.device)
except devctx.DevctxError as error:
    parser.error(str(error))

data = numpy.random.default_rng(0).random((options.size, options.size), dtype="float32")
able = list(filter(device.supports, MODULES))
print(f"tanh(x) * x + x, {options.size} x {options.size} float32, on {device}")
print(devctx.benchmark({name: work(name, data, device) for name in able}))
print("left out:", ", ".join(name for name in MODULES if name not in able) or "nothing")
live = [each for each in devctx.devices() if each.kind != "cpu" and each.initialized]
print("contexts:", ", ".join(live) or "none")
