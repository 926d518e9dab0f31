"""Measures on GPUs, with torch and CuPy imported."""

import functools
import multiprocessing
import os

import cupy
import torch

from .timing import compare, hand_over, in_blocks, statement


def serve(connection):
    """Time statements on request, in a process that has no devctx."""
    names = {"a": torch.zeros(4, device="cuda"), "c": cupy.zeros(4)}
    timer = functools.cache(lambda code: statement(code, names))
    while True:
        code, count = connection.recv()
        connection.send(timer(code)(count))


def rows():
    # Both processes on one core: two cores can differ in speed by more than is being measured.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    here, there = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, args=[there], daemon=True).start()

    def without_devctx(code):
        return lambda count: here.send((code, count)) or here.recv()

    import devctx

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
                "devctx not imported",
                statement(code, on_gpu),
                without_devctx(code),
            )
        yield compare(
            "CuPy's c + c in blocks of ten, GPU 0 unused",
            "devctx not imported",
            statement(f"with devctx.device({name!r}): {'c + c; ' * 10}", names | on_gpu),
            without_devctx("c + c; " * 10),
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
    plain = without_devctx("c + c")
    inside = statement("c + c", on_gpu, lambda: devctx.device(gpu))
    yield compare("CuPy's c + c in a block", "devctx not imported", inside, plain, 1.05)
    yield compare("CuPy's c + c after a block", "devctx not imported", after, plain, 1.05)
    with devctx.device_guard(gpu, frameworks=["cupy"]):
        routes = ["cupy.asarray(x)", "cupy.from_dlpack(torch.utils.dlpack.to_dlpack(x))"]
        yield hand_over("torch", "cupy", names | {"x": on_gpu["a"]}, 0.25, routes)
        routes = ["torch.as_tensor(x)", "torch.from_dlpack(x.__dlpack__(stream=-1))"]
        yield hand_over("cupy", "torch", names | {"x": on_gpu["c"]}, 0.4, routes)
        with cupy.cuda.Stream(non_blocking=True):
            row = hand_over("torch", "cupy", names | {"x": on_gpu["a"]}, None, [])
            yield row | {"measure": row["measure"] + ", two streams"}
