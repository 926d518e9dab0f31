"""The values that arguments are made of. All live on the host, so a call is really a first use."""

import functools
import io
import warnings

import cupy
import cupyx
import numpy
import torch
import torch.distributed

KERNEL = 'extern "C" __global__ void nothing() {}'


def to_gpu(x):
    return x.cuda()


def new_on_gpu():
    return torch.ones(3, device="cuda")


def nothing(*arguments):
    pass


@functools.cache
def shared():
    """The namespace of every call, made once and before any fork."""
    saved, scripted, npy = io.BytesIO(), io.BytesIO(), io.BytesIO()
    numpy.save(npy, numpy.ones(3))
    torch.save(torch.ones(3), saved)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if hasattr(torch.jit, "save"):  # torch 2.16 has no TorchScript.
            torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), scripted)
    return {
        **{module.__name__: module for module in (cupy, cupyx, io, numpy, torch)},
        **{function.__name__: function for function in (to_gpu, new_on_gpu, nothing)},
        **fresh(),
        "saved": saved.getvalue(),
        "scripted": scripted.getvalue(),
        "npy": npy.getvalue(),
        "KERNEL": KERNEL,
        "raw_kernel": cupy.RawKernel(KERNEL, "nothing"),
    }


def fresh():
    """The values that a call can change."""
    vector, matrix = numpy.array([1, 2, 3], "f"), numpy.eye(3, dtype="f")
    return {
        "vector": vector,
        "matrix": matrix,
        "tensor": torch.from_numpy(vector.copy()),
        "square": torch.from_numpy(matrix.copy()),
        "indices": torch.from_numpy(numpy.array([0, 1, 2])),
        "scalar": torch.from_numpy(numpy.array(3)),
        "pairs": torch.from_numpy(numpy.array([[0, 1, 2], [0, 1, 2]])),
        "offsets": torch.from_numpy(numpy.array([0, 1, 2, 3])),
        "rng_state": torch.from_numpy(numpy.array([7, 0]).view("uint8")),
        "storage": torch.from_numpy(vector.copy()).untyped_storage(),
        "module": torch.nn.Linear(2, 2, device="cpu"),
    }


def naming(index):
    """The values by which a call names a GPU outright."""
    return {"INDEX": index, "NAMED": f"cuda:{index}"}


def prepare(name):
    """Gives ``torch.distributed`` a group of one rank, which opens no connection."""
    if name.startswith("torch.distributed."):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        store = torch.distributed.FileStore("store", 1)
        torch.distributed.init_process_group("cuda:fake", store=store, rank=0, world_size=1)
