"""Measures on GPUs, with torch and CuPy imported."""

import contextlib
import functools
import multiprocessing
import os

import cupy
import torch

import devctx

from .timing import beside, compare, hand_over, in_blocks, statement


def serve(connection):
    """Run statements on request, in a process that has never opened a block."""
    names = {"a": torch.zeros(4, device="cuda"), "c": cupy.zeros(4)}
    contender = functools.cache(lambda code: statement(code, names))
    while True:
        code, count = connection.recv()
        connection.send(contender(code)(count))


def rows():
    # Both processes on one core: two cores can differ in speed by more than is being measured.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    here, there = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, args=[there], daemon=True).start()

    def without_blocks(code):
        return lambda count: here.send((code, count)) or here.recv()

    gpu = min(1, torch.cuda.device_count() - 1)
    name, names = f"cuda:{gpu}", {"cupy": cupy, "devctx": devctx, "torch": torch}
    enter = statement(f"with devctx.device({name!r}): pass", names)
    with devctx.device(gpu):
        on_gpu = {"a": torch.zeros(4), "c": cupy.zeros(4)}
    if gpu:  # These come before anything gives GPU 0 a context, as torch's guard alone does not.
        native = statement(f"with torch.device({name!r}), torch.cuda.device({gpu}): pass", names)
        unused = f"with devctx.device({name!r}), GPU 0 unused"
        yield compare(unused, "torch's two guards", enter, native, 1.0)
        for label, code in (("torch's a + a", "a + a"), ("CuPy's c[1:]", "c[1:]")):
            yield compare(
                f"{label} after a block, GPU 0 unused",
                "a process without blocks",
                statement(code, on_gpu),
                without_blocks(code),
            )
        yield compare(
            "CuPy's c + c in blocks of ten, GPU 0 unused",
            "a process without blocks",
            statement(f"with devctx.device({name!r}): {'c + c; ' * 10}", names | on_gpu),
            without_blocks("c + c; " * 10),
        )
        loop = "for _ in range(500): a + a"
        for label, a in (("the host", torch.zeros(4)), ("a GPU", on_gpu["a"])):
            contenders = (
                statement(loop, {"a": a}, x) for x in (devctx.watch, contextlib.nullcontext)
            )
            yield compare(
                f"500 of a + a on {label}, watched", "not watched", *contenders, 3.0, effort=0.3
            )
        assert not devctx.device(0).initialized
    after = statement("c + c", {"c": cupy.zeros(4)})
    stacked = (
        f"with torch.device({name!r}), torch.cuda.device({gpu}), cupy.cuda.Device({gpu}): pass"
    )
    yield compare(
        f"with devctx.device({name!r}), contexts live",
        "three guards stacked",
        enter,
        statement(stacked, names),
        0.6,
    )
    yield from in_blocks(name, names | on_gpu)
    plain = without_blocks("c + c")
    inside = statement("c + c", on_gpu, lambda: devctx.device(gpu))
    yield compare("CuPy's c + c in a block", "a process without blocks", inside, plain, 1.05)
    yield compare("CuPy's c + c after a block", "a process without blocks", after, plain, 1.05)
    with devctx.device_guard(gpu, frameworks=["cupy"]):
        routes = ["cupy.asarray(x)", "cupy.from_dlpack(torch.utils.dlpack.to_dlpack(x))"]
        yield hand_over("torch", "cupy", names | {"x": on_gpu["a"]}, 0.25, routes)
        routes = ["torch.as_tensor(x)", "torch.from_dlpack(x.__dlpack__(stream=-1))"]
        yield hand_over("cupy", "torch", names | {"x": on_gpu["c"]}, 0.4, routes)
        yield from exchange(names, name)
    with devctx.device(gpu):
        names |= on_gpu | {"t": torch.zeros(64)}
        measure = "to: torch to numpy, in a block that guards torch"
        yield beside(measure, "devctx.to(t, 'numpy')", "t.cpu().numpy()", names)


def exchange(names, name):
    host, side = torch.ones(64), torch.cuda.Stream()
    names = names | {"h": host, "x": host.numpy(), "t": host.cuda(), "c": cupy.zeros(64, "f")}
    names |= {"d": {f"k{n}": host.cuda() for n in range(100)}, "p": torch.nn.Parameter(names["t"])}
    names |= {"gpu": torch.device(name), "side": side, "same": cupy.cuda.Stream.from_external(side)}
    each = "{k: cupy.from_dlpack(x) for k, x in d.items()}"
    for measure, ours, theirs, limit in [
        ("torch to cupy, a dict of 100", "d, 'cupy'", each, 0.3),
        ("a Parameter to cupy", "p, 'cupy', detach=True", "cupy.from_dlpack(p.detach())", 0.4),
        ("torch to numpy", "t, 'numpy'", "t.cpu().numpy()", 1.3),
        ("cupy to numpy", "c, 'numpy'", "c.get()", 1.3),
        ("the host to torch", "h, device=gpu", "h.to(gpu)", 1.3),
        ("the host to cupy", "x, 'cupy'", "cupy.asarray(x)", 1.3),
    ]:
        label = "from_dlpack" if theirs is each else None
        yield beside(f"to: {measure}", f"devctx.to({ours})", theirs, names, limit, label)
    with cupy.cuda.Stream(non_blocking=True):
        measure = "to: torch to cupy, two streams"
        yield beside(
            measure, "devctx.to(t, 'cupy')", "cupy.from_dlpack(t)", names, 1.0, "from_dlpack"
        )
    by_hand = (
        "side.wait_stream(torch.cuda.current_stream())\n"
        "with torch.cuda.stream(side), same: pass\n"
        "torch.cuda.current_stream().wait_stream(side)"
    )
    ours = "with devctx.stream(): pass"
    yield beside("an empty stream() block", ours, by_hand, names, 1.0, "two guards and two waits")
