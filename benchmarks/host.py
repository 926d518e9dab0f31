"""Measures on the CPU, with torch, JAX and Paddle imported."""

import itertools
import os
import subprocess
import sys
import tempfile
import types

import jax
import numpy
import paddle
import torch

import devctx

from .timing import compare, hand_over, in_blocks, statement

NAMES = {"devctx": devctx, "jax": jax, "numpy": numpy, "paddle": paddle, "torch": torch}
LIMITS = {
    ("numpy", "torch"): 0.7,
    ("torch", "numpy"): 0.5,
    ("torch", "jax"): 0.3,
    ("paddle", "torch"): 0.5,
}
ROUTES = {
    ("numpy", "torch"): ["torch.from_numpy(x)"],
    ("numpy", "jax"): ["jax.device_put(x)"],
    ("numpy", "paddle"): ["paddle.from_dlpack(x.__dlpack__())"],
    ("torch", "numpy"): ["x.numpy()"],
    ("torch", "jax"): ["jax.device_put(x.numpy())"],
    ("torch", "paddle"): ["paddle.from_dlpack(torch.utils.dlpack.to_dlpack(x))"],
    ("jax", "numpy"): ["numpy.asarray(x)"],
    ("jax", "torch"): ["torch.from_dlpack(x.__dlpack__())"],
    ("jax", "paddle"): ["paddle.from_dlpack(x.__dlpack__())"],
    ("paddle", "torch"): ["torch.from_dlpack(paddle.utils.dlpack.to_dlpack(x))"],
}


def blocks():
    stacked = (
        "with torch.device('cpu'), jax.default_device('cpu'), paddle.device.device_guard('cpu')"
    )
    yield compare(
        "with devctx.device('cpu')",
        "three guards stacked",
        statement("with devctx.device('cpu'): pass", NAMES),
        statement(f"{stacked}: pass", NAMES),
        0.25,
    )
    names = NAMES | {"a": torch.ones(4)}
    inside = statement("a + a", names, lambda: devctx.device("cpu"))
    yield compare("a + a in a cpu block", "no block", inside, statement("a + a", names), 1.05)
    yield from in_blocks("meta", names)


def exchange():
    tensor = torch.ones(64)  # torch aligns its memory well enough for all the others
    arrays = {"torch": tensor, "numpy": tensor.numpy(), "jax": jax.numpy.ones(64)}
    arrays["paddle"] = paddle.from_dlpack(tensor)
    for pair in itertools.permutations(arrays, 2):
        names = NAMES | {"x": arrays[pair[0]]}
        if pair == ("paddle", "jax"):  # JAX refuses Paddle's device index, None, so it is given 0
            methods = {"__dlpack__": names["x"].__dlpack__, "__dlpack_device__": lambda: (1, 0)}
            names["mended"] = types.SimpleNamespace(**methods)
            names["from_dlpack"] = "jax.numpy.from_dlpack(mended)"
        extra = ", readonly=True" if pair[0] == "jax" and pair[1] != "numpy" else ""
        yield hand_over(*pair, names, LIMITS.get(pair, 1.0), ROUTES.get(pair, []), extra)
    names = NAMES | {
        "x": numpy.ones((8, 8), "F"),
        "large": numpy.empty(2**27),
        "small": numpy.empty(8),
    }
    ours = statement("devctx.to(x, 'torch')", names)
    yield compare(
        "to: numpy to torch, complex (the full route)",
        "from_dlpack",
        ours,
        statement("torch.from_dlpack(x)", names),
    )
    sizes = (statement(f"devctx.to({name}, 'torch')", names) for name in ("large", "small"))
    yield compare("to: numpy to torch, 1 GiB", "the same for 64 bytes", *sizes)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(numpy.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * numpy.cos(ctx.saved_tensors[0].detach().numpy()))


class InJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, ctx.pullback = jax.vjp(jax.numpy.sin, jax.numpy.from_dlpack(x.detach()))
        return torch.from_dlpack(y)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_dlpack(ctx.pullback(jax.numpy.from_dlpack(grad))[0])


def gradients():
    bridges = {
        "numpy": (
            devctx.bridge(numpy.sin, "numpy", backward=lambda g, x: g * numpy.cos(x)),
            InNumpy,
        ),
        "jax": (devctx.bridge(jax.numpy.sin, "jax"), InJax),
    }
    names = NAMES | {"x": torch.ones(64, requires_grad=True), "grad": torch.ones(64)}
    for callee, (bridged, by_hand) in bridges.items():
        contenders = (
            statement("torch.autograd.grad(f(x), x, grad)", names | {"f": f})
            for f in (bridged, by_hand.apply)
        )
        yield compare(f"bridge to {callee}, forward and backward", "autograd.Function", *contenders)


def importing():
    """In new interpreters, from cached bytecode, with nothing imported by ``site`` beforehand."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        env["PYTHONPATH"] = os.pathsep.join(os.path.dirname(m.__path__[0]) for m in (devctx, numpy))

        def contender(module):
            code = f"from time import perf_counter as t; s = t(); import {module}\nprint(t() - s)"
            command = [sys.executable, "-S", "-c", f"import os; {code}"]
            return lambda _: float(subprocess.check_output(command, env=env))

        yield compare("import devctx", "import numpy", contender("devctx"), contender("numpy"), 0.2)
        for what, code in {
            "name a device": "devctx; devctx.device('cpu')",
            "open a block": "devctx\nwith devctx.device('cpu'): pass",
        }.items():
            measure = f"import devctx and {what}"
            yield compare(measure, "import numpy", contender(code), contender("numpy"))


def rows():
    for group in (blocks, exchange, gradients, importing):
        yield from group()
