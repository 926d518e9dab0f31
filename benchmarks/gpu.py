"""Measures on GPUs, with torch and CuPy imported."""

import contextlib
import functools
import multiprocessing
import os
import sys
import textwrap

import cupy
import torch

import devctx

from .timing import beside, compare, hand_over, in_blocks, statement

BY_HAND = (
    "side.wait_stream(torch.cuda.current_stream())\n"
    "with torch.cuda.stream(side), same: pass\n"
    "torch.cuda.current_stream().wait_stream(side)"
)


def serve(connection):
    """Run statements on request, in a process that has never opened a block."""
    names = {"a": torch.zeros(4, device="cuda"), "c": cupy.zeros(4), "cupy": cupy, "torch": torch}
    names["side"] = torch.cuda.Stream(min(1, torch.cuda.device_count() - 1))
    names["same"] = cupy.cuda.Stream.from_external(names["side"])
    if jax := sys.modules.get("jax"):
        names |= {"jax": jax, "jaxs": jax.devices()}
    contender = functools.cache(lambda code: statement(code, names))
    while True:
        code, count = connection.recv()
        connection.send(contender(code)(count))


def another_process():
    """What makes a contender that runs in a process without blocks."""
    # Both processes on one core: two cores can differ in speed by more than is being measured.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    here, there = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, args=[there], daemon=True).start()
    return lambda code: lambda count: here.send((code, count)) or here.recv()


def with_jax():
    """JAX's plug-in keeps the hooks in place, so this has a process of its own."""
    import jax

    without_blocks, gpu = another_process(), min(1, torch.cuda.device_count() - 1)
    names = {"cupy": cupy, "devctx": devctx, "torch": torch}
    with devctx.device(gpu):
        names["c"] = cupy.zeros(4)
    guards = (
        f"with torch.device('cuda:{gpu}'), torch.cuda.device({gpu}), cupy.cuda.Device({gpu}), "
        f"jax.default_device(jaxs[{gpu}]): pass"
    )
    enter = statement(f"with devctx.device('cuda:{gpu}'): pass", names)
    for state in ("loaded", "started"):
        measure = f"with devctx.device('cuda:{gpu}'), JAX's plug-in {state}"
        yield compare(measure, "four guards stacked", enter, without_blocks(guards), 1.0)
        jax.devices()
    inside = statement("c + c", names, lambda: devctx.device(gpu))
    measure = "CuPy's c + c in a block, JAX's plug-in started"
    yield compare(measure, "a process without blocks", inside, without_blocks("c + c"))


def rows():
    without_blocks = another_process()
    gpu = min(1, torch.cuda.device_count() - 1)
    name, names = f"cuda:{gpu}", {"cupy": cupy, "devctx": devctx, "torch": torch}
    enter = statement(f"with devctx.device({name!r}): pass", names)
    stacked = (
        f"with torch.device({name!r}), torch.cuda.device({gpu}), cupy.cuda.Device({gpu}): pass"
    )
    three = "three guards stacked"
    # The native guards make contexts, so where those must not exist, they run in the other process.
    yield compare(f"with devctx.device({name!r}), cold", three, enter, without_blocks(stacked), 1.0)
    with devctx.device(gpu):
        on_gpu = {"a": torch.zeros(4), "c": cupy.zeros(4)}
    if gpu:  # These come before anything gives GPU 0 a context, as torch's guard alone does not.
        unused = f"with devctx.device({name!r}), GPU 0 unused"
        yield compare(unused, three, enter, without_blocks(stacked), 1.0)
        for label, ours, theirs in (
            ("nested", f"with devctx.device({name!r}): pass", stacked),
            ("around stream()", "with devctx.stream(): pass", BY_HAND),
        ):
            yield compare(
                f"{unused}, {label}",
                "the native guards",
                statement(f"with devctx.device({name!r}):\n{textwrap.indent(ours, ' ')}", names),
                without_blocks(f"{stacked.removesuffix(' pass')}\n{textwrap.indent(theirs, ' ')}"),
                1.0,
            )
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
    live = f"with devctx.device({name!r}), contexts live"
    yield compare(live, three, enter, statement(stacked, names), 0.9)
    yield from in_blocks(name, names | on_gpu)
    plain = without_blocks("c + c")
    inside = statement("c + c", on_gpu, lambda: devctx.device(gpu))
    yield compare("CuPy's c + c in a block", "a process without blocks", inside, plain, 1.05)
    yield compare("CuPy's c + c after a block", "a process without blocks", after, plain, 1.05)
    with devctx.device_guard(gpu, frameworks=["cupy"]):
        routes = ["cupy.asarray(x)", "cupy.from_dlpack(torch.utils.dlpack.to_dlpack(x))"]
        yield hand_over("torch", "cupy", names | {"x": on_gpu["a"]}, 1.0, routes)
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
        ("torch to cupy, a dict of 100", "d, 'cupy'", each, 1.0),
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
    ours = "with devctx.stream(): pass"
    yield beside("an empty stream() block", ours, BY_HAND, names, 1.0, "two guards and two waits")
