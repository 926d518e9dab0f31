"""Measures on the CPU, with torch, JAX and Paddle imported."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import types
from unittest import mock

import jax
import numpy
import paddle
import torch

import devctx

from .timing import beside, compare, hand_over, in_blocks, statement

NAMES = {"devctx": devctx, "jax": jax, "numpy": numpy, "paddle": paddle, "torch": torch}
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
        0.4,
    )
    names = NAMES | {"a": torch.ones(4)}
    inside = statement("a + a", names, lambda: devctx.device("cpu"))
    yield compare("a + a in a cpu block", "no block", inside, statement("a + a", names), 1.05)
    yield from in_blocks("meta", names)
    yield from awaits()


def awaits():
    """The other side has asyncio's own ``Handle._run``, as a process without blocks does."""
    plain, loop = asyncio.Handle._run, asyncio.new_event_loop()

    async def pauses(count, block):
        with block:
            for _ in range(count):
                await asyncio.sleep(0)

    def in_a_task(block):
        return lambda count: loop.run_until_complete(pauses(count, block))

    def without_devctx(count):
        with mock.patch.object(asyncio.Handle, "_run", plain):
            in_a_task(contextlib.nullcontext())(count)

    in_a_task(devctx.device("cpu"))(1)
    for label, block, limit in [
        ("no block", contextlib.nullcontext(), 1.3),
        ("a meta block", devctx.device("meta"), 4.0),
    ]:
        measure = f"await in a task with {label}"
        yield compare(measure, "a process without blocks", in_a_task(block), without_devctx, limit)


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
        extra = ", readonly=True" if "jax" in pair and pair != ("jax", "numpy") else ""
        yield hand_over(
            *pair,
            names,
            0.8 if set(pair) == {"numpy", "torch"} else None,
            ROUTES.get(pair, []),
            extra,
        )
    names = NAMES | {"x": arrays["numpy"], "t": tensor, "z": numpy.ones(64, "complex64")}
    names |= {"d": {f"k{n}": numpy.ones(64, "f") for n in range(100)}}
    names |= {"large": numpy.empty(2**27), "small": numpy.empty(8)}
    for label, ours, theirs, limit in [
        ("like=", "x, like=t", "torch.from_dlpack(x)", 1.0),
        ("copy=True", "x, 'torch', copy=True", "torch.from_dlpack(x).clone()", None),
        ("complex", "z, 'torch'", "torch.from_dlpack(z)", 1.0),
        ("a dict of 100", "d, 'torch'", "{k: torch.from_dlpack(x) for k, x in d.items()}", 0.8),
    ]:
        measure = f"to: numpy to torch, {label}"
        native = "from_dlpack and clone" if "clone" in theirs else "from_dlpack"
        yield beside(measure, f"devctx.to({ours})", theirs, names, limit, native)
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


def double(x):
    """A linear function, which is its own adjoint."""
    return 2 * x


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(double(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(double(grad.numpy()))


class DoubledAndCopied(torch.autograd.Function):
    """A bridge copies each result, since the function may keep it and write to it again."""

    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(double(x.detach().numpy()).copy())

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(double(grad.numpy()).copy())


def adjoints():
    plain = devctx.bridge(double, "numpy", adjoint=double)
    readonly = devctx.bridge(double, "numpy", adjoint=double, readonly=True)
    both, copied = (
        "torch.autograd.grad(f(x), x, grad)",
        "autograd.Function, and a copy of each result",
    )
    for label, code, size, bridged, theirs, by_hand, limit in [
        ("forward and backward", both, 64, plain, "autograd.Function", Doubled, 1.5),
        ("read-only, 64 MiB, forward", "f(x)", 2**24, readonly, copied, DoubledAndCopied, 1.1),
        ("read-only, 64 MiB, and backward", both, 2**24, readonly, copied, DoubledAndCopied, 1.1),
    ]:
        names = NAMES | {"x": torch.ones(size, requires_grad=True), "grad": torch.ones(size)}
        contenders = (statement(code, names | {"f": f}) for f in (bridged, by_hand.apply))
        measure = f"bridge to numpy with adjoint=, {label}"
        yield compare(measure, theirs, *contenders, limit, effort=1 if size == 64 else 0.2)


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
        measure, limit = f"bridge to {callee}, forward and backward", {"numpy": 2.2}.get(callee)
        yield compare(measure, "autograd.Function", *contenders, limit)
    yield from adjoints()
    yield from from_jax()
    double_each = devctx.bridge(
        lambda xs: [2 * x for x in xs], "numpy", backward=lambda gs, xs: [[2 * g for g in gs]]
    )
    many = [torch.ones(4, requires_grad=True) for _ in range(2500)]
    code, names = "torch.stack(f(xs)).sum().backward()", NAMES | {"f": double_each}
    contenders = (statement(code, names | {"xs": xs}) for xs in (many, many[:250]))
    yield compare("bridge to numpy, 2,500 arrays", "the same for 250", *contenders, 15, effort=0.1)


def from_jax():
    rows, layer = jax.numpy.ones((256, 64)), torch.nn.Linear(64, 64)
    whole = devctx.bridge(layer, "torch", vectorize=True)
    names = {"f": whole, "mapped": jax.jit(jax.vmap(whole)), "once": jax.jit(whole), "x": rows}
    ours, theirs = (f"{name}(x).block_until_ready()" for name in ("mapped", "once"))
    yield beside("a vectorised bridge on 256 rows, jitted", ours, theirs, names, 1.5, "one call")

    def by_hand(x):
        return jax.pure_callback(lambda x: numpy.sin(numpy.asarray(x)), x, x)

    bridged = devctx.bridge(numpy.sin, "numpy", out_like=lambda x: x)
    for label, size in (("64 floats", 64), ("16 MiB", 2**22)):
        names = {"f": jax.jit(bridged), "g": jax.jit(by_hand), "x": jax.numpy.ones(size)}
        ours, theirs = (f"{name}(x).block_until_ready()" for name in "fg")
        yield beside(
            f"a jitted bridge to numpy, {label}", ours, theirs, names, 1.0, "pure_callback"
        )


def starting():
    """In new interpreters, from cached bytecode."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}

        def contender(code):
            return lambda count: subprocess.check_call(
                [sys.executable, "-c", code * count], env=env
            )

        ours = contender("import devctx\nwith devctx.device('cpu'): pass\n")
        measure = "import devctx and open a first block"
        yield compare(measure, "import numpy", ours, contender("import numpy\n"), effort=0.2)


def rows():
    for group in (blocks, exchange, gradients, starting):
        yield from group()
