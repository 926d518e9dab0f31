"""Every argument of `to` for every pair of frameworks and places, beside the natives' own way."""

import importlib
import itertools
import logging
from typing import NamedTuple

import numpy

import devctx

from .timing import compare, statement


class End(NamedTuple):
    """A framework on the host or on a GPU, with templates of its own calls."""

    name: str
    on_gpu: bool
    share: str
    copy: str
    cast: str
    upload: str = ""
    download: str = ""

    def __str__(self):
        return self.name + " (GPU)" * (self.on_gpu and self.name in ("torch", "jax"))


READY = ".block_until_ready()"
IN_TORCH = "torch.from_dlpack({})", "{}.clone()", "{}.to(torch.float16)"
IN_JAX = "jax.numpy.from_dlpack({})", "{}.copy()" + READY, "{}.astype('float16')" + READY
LIKE_NUMPY = "{}.copy()", "{}.astype('float16')"
NUMPY = End("numpy", False, "numpy.from_dlpack({})", *LIKE_NUMPY)
TORCH = End("torch", False, *IN_TORCH)
JAX = End("jax", False, *IN_JAX)
PADDLE = End("paddle", False, "paddle.from_dlpack({})", "{}.clone()", "{}.astype('float16')")
CUPY = End("cupy", True, "cupy.from_dlpack({})", *LIKE_NUMPY, "cupy.asarray({})", "{}.get()")
TORCH_GPU = End("torch", True, *IN_TORCH, "torch.from_numpy({}).cuda()", "{}.cpu().numpy()")
JAX_GPU = End("jax", True, *IN_JAX, "jax.device_put({})" + READY, "numpy.array({})")
# Numba has no DLPack, and no copy or cast of its own, so its users would go through CuPy.
AS_NUMBA = "numba.cuda.as_cuda_array({})"
NUMBA = End(
    "numba",
    True,
    AS_NUMBA,
    *(AS_NUMBA.format(each.format("cupy.asarray({})")) for each in LIKE_NUMPY),
    "numba.cuda.to_device({})",
    "{}.copy_to_host()",
)


def shared(source, target, code):
    if source == NUMBA != target or (source, target) == (JAX_GPU, NUMBA):
        code = f"cupy.asarray({code})"
    if (source, target) == (PADDLE, JAX):  # JAX refuses Paddle's tensors.
        code = NUMPY.share.format(code)
    return target.share.format(code)


def native(source, target):
    """The frameworks' own way across, which makes none of devctx's checks."""
    if source.on_gpu == target.on_gpu:
        return shared(source, target, "x")
    if target.on_gpu:
        return target.upload.format("x" if source == NUMPY else shared(source, NUMPY, "x"))
    code = source.download.format("x")
    return code if target == NUMPY else shared(NUMPY, target, code)


def cases(source, target):
    """Each argument, with the call and the native statement that gives the same result."""
    moves, name = source.on_gpu != target.on_gpu, repr(target.name)
    where = f"{name}, device=there" if moves else name
    bare = across = native(source, target)
    if source.name == "jax" and target.name not in ("jax", "numpy") and not moves:
        across = target.copy.format(bare)  # It is read-only.
    if target.name == "jax" and source.name != "jax" and not moves:
        across = target.copy.format(bare)  # It is writable.
    yield "nothing else" if not moves else "device=", where, across
    yield "like=", "like=like", across
    yield "copy=True", f"{where}, copy=True", bare if moves else target.copy.format(bare)
    yield "dtype=", f"{where}, dtype='float16'", target.cast.format(bare)
    yield "dtype= that names another", f"{where}, dtype={{'int64': 'int32'}}", across
    yield "non_blocking=", f"{where}, non_blocking=True", across
    yield "readonly=", f"{where}, readonly=True", bare
    yield "detach=", f"{where}, detach=True", across
    if not moves:
        yield "device=", f"{name}, device=there", across
        yield "copy=False", f"{name}, copy=False, readonly=True", bare


def with_fresh_arrays(code, scope):
    """JAX keeps an array's copy on the host, so each download needs a new array over the memory."""
    fresh = "jax.make_array_from_single_device_arrays({0}.shape, {0}.sharding, [{0}])".format
    if "tree" in code:
        first = f"tree = {{k: {fresh('x')} for k, x in old.items()}}"
    else:
        first = f"x = {fresh('old')}"
    return statement(f"{first}\n{code}", scope | {"old": scope["tree" if "tree" in code else "x"]})


def rows_of(pairs, gpu=None):
    names = {"devctx": devctx, "numpy": numpy}
    for end in set(itertools.chain(*pairs)):
        importlib.import_module("numba.cuda" if end == NUMBA else end.name)
        names[end.name] = importlib.import_module(end.name)

    def array(end):
        tensor = names["torch"].ones(64, device="cpu")  # It is aligned well enough for all.
        return devctx.to(tensor, end.name, device=gpu if end.on_gpu else "cpu")

    found = []
    for source, target in pairs:
        scope = names | {"x": array(source), "like": array(target)}
        scope |= {"there": gpu if target.on_gpu else "cpu"}
        scope |= {"tree": {number: array(source) for number in range(10)}}
        listed = [(label, f"x, {ours}", theirs) for label, ours, theirs in cases(source, target)]
        _, ours, theirs = listed[0]
        listed.append(
            ("a dict of 10", f"tree{ours[1:]}", f"{{k: {theirs} for k, x in tree.items()}}")
        )
        for label, ours, theirs in listed:
            contenders = statement(f"devctx.to({ours})", scope), statement(theirs, scope)
            if source == JAX_GPU and not target.on_gpu:
                contenders = [
                    with_fresh_arrays(each, scope) for each in (f"devctx.to({ours})", theirs)
                ]
            measure = f"{source} to {target}, {label}"
            found.append(compare(measure, theirs, *contenders, effort=0.1))
    return sorted(found, key=lambda row: -row["ratio"])


def on_the_host():
    return rows_of(list(itertools.product([NUMPY, TORCH, JAX, PADDLE], repeat=2)))


def with_a_gpu(ends, wanted):
    gpu = devctx.devices("cuda")[-1]
    pairs = [pair for pair in itertools.product(ends, repeat=2) if wanted(*pair)]
    for name in {"torch", "cupy", *(end.name for end in ends)}:
        importlib.import_module(name)
    with gpu:
        return rows_of(pairs, gpu)


def on_gpus():
    ends = [NUMPY, TORCH, TORCH_GPU, CUPY, NUMBA]
    able = [x for x in ends if not x.on_gpu or devctx.devices("cuda")[-1].supports(x.name)]
    return with_a_gpu(able, lambda source, target: source.on_gpu or target.on_gpu)


def on_gpus_with_jax():
    logging.disable(logging.INFO)  # Paddle turns that on, and Numba then logs each allocation.
    """JAX's CUDA plug-in keeps devctx's hooks in place, so its pairs run in their own process."""
    importlib.import_module("tests.support.gpu_jax")
    ends = [NUMPY, TORCH, JAX, PADDLE, TORCH_GPU, CUPY, NUMBA, JAX_GPU]
    places = {False: devctx.device("cpu"), True: devctx.devices("cuda")[-1]}
    able = [end for end in ends if places[end.on_gpu].supports(end.name)]

    def wanted(*pair):
        return any(end.on_gpu for end in pair) and {JAX, JAX_GPU, PADDLE} & set(pair)

    return with_a_gpu(able, wanted)
