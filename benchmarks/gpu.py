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

from .timing import beside, compare, in_blocks, statement

BY_HAND = (
    "side.wait_stream(torch.cuda.current_stream())\n"
    "with torch.cuda.stream(side), same: pass\n"
    "torch.cuda.current_stream().wait_stream(side)"
)


CUPY_CALLS = {"c + c": 1.15, "c[1:]": 1.05}
LAUNCH_BY_HAND = (
    "with torch.cuda.device(t.device), cupy.cuda.Stream.from_external(torch.cuda.current_stream()):"
    "\n kernel((1,), (1,), (cupy.asarray(t), cupy.asarray(out), 64))"
)
LAUNCH = "with devctx.stream(t): kernel((1,), (1,), devctx.to((t, out, 64), 'cupy'))"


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
        yield compare(measure, "four guards stacked", enter, without_blocks(guards), 0.8)
        jax.devices()
    for code, limit in CUPY_CALLS.items():
        inside = statement(code, names, lambda: devctx.device(gpu))
        measure = f"CuPy's {code} in a block, JAX's plug-in started"
        yield compare(measure, "a process without blocks", inside, without_blocks(code), limit)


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
    for state in ("cold", "driver started"):
        measure = f"with devctx.device({name!r}), {state}"
        yield compare(measure, three, enter, without_blocks(stacked), 0.8)
        torch.cuda.is_available()
    with devctx.device(gpu):
        on_gpu = {"a": torch.zeros(4), "c": cupy.zeros(4)}
    if gpu:  # These come before anything gives GPU 0 a context, as torch's guard alone does not.
        unused = f"with devctx.device({name!r}), GPU 0 unused"
        yield compare(unused, three, enter, without_blocks(stacked), 0.8)
        for label, ours, theirs in (
            ("nested", f"with devctx.device({name!r}): pass", stacked),
            ("around stream()", "with devctx.stream(): pass", BY_HAND),
        ):
            yield compare(
                f"{unused}, {label}",
                "the native guards",
                statement(f"with devctx.device({name!r}):\n{textwrap.indent(ours, ' ')}", names),
                without_blocks(f"{stacked.removesuffix(' pass')}\n{textwrap.indent(theirs, ' ')}"),
                0.8 if label == "nested" else 1.0,
            )
        for code, limit in {"a + a": 1.15, "c[1:]": 1.05}.items():
            measure, after = f"{code} after a block, GPU 0 unused", statement(code, on_gpu)
            yield compare(measure, "a process without blocks", after, without_blocks(code), limit)
        for code, limit in CUPY_CALLS.items():
            measure = f"CuPy's {code} in a block, GPU 0 unused"
            inside = statement(code, on_gpu, lambda: devctx.device(gpu))
            yield compare(measure, "a process without blocks", inside, without_blocks(code), limit)
        loop = "for _ in range(500):\n a + a"  # On one line, Python 3.12 would report no step.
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
    yield compare(live, three, enter, without_blocks(stacked), 0.8)
    yield from in_blocks(name, names | on_gpu)
    plain = without_blocks("c + c")
    inside = statement("c + c", on_gpu, lambda: devctx.device(gpu))
    yield compare("CuPy's c + c in a block", "a process without blocks", inside, plain, 1.15)
    yield compare("CuPy's c + c after a block", "a process without blocks", after, plain, 1.15)
    with devctx.device(gpu):
        names |= {"t": torch.zeros(64), "out": torch.zeros(64), "c": cupy.zeros(64, "f")}
        names["kernel"] = cupy.RawKernel(
            'extern "C" __global__ void f(float*, float*, long) {}', "f"
        )
        yield from exchange(names, name)
    with cupy.cuda.Device(gpu):
        measure = "to: torch to cupy, outside every block"
        yield beside(measure, "devctx.to(t, 'cupy')", "cupy.asarray(t)", names, 1.0)
    by_hand = "torch's guard, from_external and asarray"
    yield beside(
        "a kernel's launch, outside every block", LAUNCH, LAUNCH_BY_HAND, names, 1.0, by_hand
    )
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        yield beside("the same on a side stream", LAUNCH, LAUNCH_BY_HAND, names, 1.0, by_hand)


def exchange(names, name):
    """In a block with the defaults, beside the fastest usual way by hand."""
    host, side = torch.ones(64, device="cpu"), torch.cuda.Stream()
    names = names | {"h": host, "x": host.numpy(), "p": torch.nn.Parameter(names["t"])}
    names |= {"d": {f"k{n}": host.cuda() for n in range(100)}}
    names |= {"large": torch.empty(1024, 1024, dtype=torch.float16).T[::2]}
    names |= {"gpu": torch.device(name), "side": side, "same": cupy.cuda.Stream.from_external(side)}
    each = "{k: cupy.asarray(x) for k, x in d.items()}"
    for measure, ours, theirs, limit in [
        ("torch to cupy", "t, 'cupy'", "cupy.asarray(t)", 0.5),
        ("torch to cupy, strided float16", "large, 'cupy'", "cupy.asarray(large)", 0.5),
        ("cupy to torch", "c, 'torch'", "torch.as_tensor(c, device='cuda')", 0.5),
        ("torch to cupy, a dict of 100", "d, 'cupy'", each, 1.0),
        ("a Parameter to cupy", "p, 'cupy', detach=True", "cupy.asarray(p.detach())", 1.3),
        ("torch to numpy", "t, 'numpy'", "t.cpu().numpy()", 1.3),
        ("cupy to numpy", "c, 'numpy'", "c.get()", 1.3),
        ("the host to torch", "h, device=gpu", "h.to(gpu)", 1.3),
        ("the host to cupy", "x, 'cupy'", "cupy.asarray(x)", 1.3),
    ]:
        label = "cupy.asarray" if theirs is each else None
        yield beside(f"to: {measure}", f"devctx.to({ours})", theirs, names, limit, label)
    by_hand = "torch's guard, from_external and asarray"
    yield beside("a kernel's launch", LAUNCH, LAUNCH_BY_HAND, names, 1.0, by_hand)
    with cupy.cuda.Stream(non_blocking=True):
        measure = "to: torch to cupy, two streams"
        yield beside(measure, "devctx.to(t, 'cupy')", "cupy.from_dlpack(t)", names, 1.3)
    ours = "with devctx.stream(): pass"
    yield beside("an empty stream() block", ours, BY_HAND, names, 1.0, "two guards and two waits")
