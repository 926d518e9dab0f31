"""Measures on GPUs, with torch and CuPy imported."""

import multiprocessing
import os

import cupy
import torch

from .timing import compare, hand_over, in_blocks, statement


def serve_cupy(connection):
    """Time a CuPy operation on request, in a process that has no devctx."""
    run = statement("c + c", {"c": cupy.zeros(4)})
    while True:
        connection.send(run(connection.recv()))


def rows():
    # Both processes on one core: two cores can differ in speed by more than is being measured.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    here, there = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(
        target=serve_cupy, args=[there], daemon=True
    ).start()

    def without_devctx(count):
        here.send(count)
        return here.recv()

    import devctx

    gpu = min(1, torch.cuda.device_count() - 1)
    name, names = f"cuda:{gpu}", {"cupy": cupy, "devctx": devctx, "torch": torch}
    enter = statement(f"with devctx.device({name!r}): pass", names)
    with devctx.device(gpu):
        on_gpu = {"a": torch.zeros(4), "c": cupy.zeros(4)}
    if gpu:  # before anything gives GPU 0 a context, as torch's guard alone does not
        native = statement(f"with torch.device({name!r}), torch.cuda.device({gpu}): pass", names)
        yield compare(
            f"with devctx.device({name!r}), GPU 0 unused", "torch's two guards", enter, native
        )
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
    inside = statement("c + c", on_gpu, lambda: devctx.device(gpu))
    yield compare("CuPy's c + c in a block", "devctx not imported", inside, without_devctx, 1.05)
    yield compare("CuPy's c + c after a block", "devctx not imported", after, without_devctx, 1.05)
    with devctx.device_guard(gpu, frameworks=["cupy"]):
        routes = ["cupy.asarray(x)", "cupy.from_dlpack(torch.utils.dlpack.to_dlpack(x))"]
        yield hand_over("torch", "cupy", names | {"x": on_gpu["a"]}, 0.25, routes)
        routes = ["torch.as_tensor(x)", "torch.from_dlpack(x.__dlpack__(stream=-1))"]
        yield hand_over("cupy", "torch", names | {"x": on_gpu["c"]}, 0.4, routes)
        with cupy.cuda.Stream(non_blocking=True):
            row = hand_over("torch", "cupy", names | {"x": on_gpu["a"]}, None, [])
            yield row | {"measure": row["measure"] + ", two streams"}
