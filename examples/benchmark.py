"""Time the same work in each installed framework: python examples/benchmark.py cpu cuda:0"""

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


def work(name):
    xp = importlib.import_module(MODULES[name])
    return lambda x: xp.tanh(x) * x + x


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("devices", nargs="*", default=["cpu", "auto"])
parser.add_argument("--size", type=int, nargs="+", default=[10**3, 10**5, 10**7])
parser.add_argument("--plot", metavar="FILE", help="save a plot, which needs matplotlib")
options = parser.parse_args()

try:
    devices = [devctx.device(each) for each in options.devices]
    able = [name for name in MODULES if any(each.supports(name) for each in devices)]
    # Each key names a framework, so its function gets that framework's arrays on each device.
    found = devctx.benchmark(
        {name: work(name) for name in able},
        device=devices,
        over={"n": options.size},
        inputs=lambda n: numpy.random.default_rng(0).random(n, dtype="float32"),
    )
except devctx.DevctxError as error:
    parser.error(str(error))

print("tanh(x) * x + x, on n float32 values\n")
print(found.to_markdown())
print("\nleft out:", ", ".join(name for name in MODULES if name not in able) or "nothing")
live = [each for each in devctx.devices("cuda") if each.initialized]
print("contexts:", ", ".join(live) or "none")
if options.plot:
    found.plot().figure.savefig(options.plot)
