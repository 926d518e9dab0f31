"""Runs each case with the native guards and with devctx, and finds where they differ."""

import gc
import importlib
import multiprocessing
import re
from typing import NamedTuple

import cupy

from ..support import driver
from . import forks, names, program
from .program import Call, Run

#: Differences that devctx promises: a name, what may differ, and the reason.
DELIBERATE = [
    (r"torch\.cuda\.is_initialized", "outcome", "A block starts nothing; torch's guard does."),
    (
        r"cupy\.(cuda\.(Stream\.\w+\.(use|priority)|runtime\.streamGetPriority"
        r"|driver\.ctxGet\w+|memory\.(SystemMemory|malloc_system))"
        r"|fft\.config\.\w+|get_default_memory_pool\(\)\.[gs]et_limit|random\.BitGenerator"
        r"|fromfunction)|cupyx\.scipy\.sparse\.(coo_\w+|block_diag)",
        "stray contexts after the call",
        "After a block, these act for GPU 0, which CuPy can name only by making it current. "
        "CuPy's own guard has given it a context by then.",
    ),
    (
        r"cupy\.linalg\.norm",
        "stray contexts after the call",
        "After a block, it calls a kernel for GPU 0, which only then refuses an array on the host.",
    ),
    (
        r"torch\.cuda\.(manual_seed|set_rng_state)",
        "torch's seeds in the position before",
        "torch queues the call, and CuPy's guard changes the GPU before torch reads it. "
        "devctx seeds the GPU that was current at the call, as torch's guard alone does.",
    ),
]


class Difference(NamedTuple):
    call: Call
    position: str
    variant: str
    details: tuple[str, ...]
    warned: bool


def sweep(cases, jobs=1):
    """Yields, batch by batch, how many runs were compared and their differences.

    ``cases`` maps each `Call` to its positions. Each batch has a process of its own, in which the
    oracle runs first, free of devctx's hooks.
    """
    get_ready()
    listed = list(cases.items())
    size = min(50, len(listed) // (2 * jobs) + 1)
    batches = [listed[start : start + size] for start in range(0, len(listed), size)]
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        yield from pool.imap(_sweep_batch, batches)


def get_ready():
    """Does once what every fork would otherwise do for itself."""
    names.public()
    cupy.cuda.nvrtc.getVersion()
    _compiler_facts().update(forks.forked(_launch_a_kernel))
    gc.freeze()
    assert not driver.started(), "the driver has started, so no fork can be cold"


def _compiler_facts():
    """CuPy runs its compiler once in each process to learn these, which doubles a case's time."""
    return getattr(cupy.cuda.compiler, "_empty_file_preprocess_cache", {})


def _launch_a_kernel():
    cupy.ones(1)
    return _compiler_facts()


def _remove_the_hooks():
    """Each run is then a program before its first block, where a name still means the original."""
    from devctx._cuda.libraries import cuda_libraries

    cuda_libraries.hooks.reduce(lambda: 0)


def _sweep_batch(batch):
    if any(re.match(r"torch\.ops\.\w*prims\.", call.name) for call, _ in batch):
        importlib.import_module("torch._dynamo")  # They all import it, which takes seconds.
    oracles = {call: _oracles(call, positions) for call, positions in batch}
    with program.devctx_block(program.BLOCK):  # This loads devctx once, and leaves it all cold.
        pass
    _remove_the_hooks()
    gc.freeze()  # The block has undone it.
    assert not driver.started()
    count, differences = 0, []
    for call, positions in batch:
        for position in filter(oracles[call].__contains__, positions):
            for variant, run in _devctx_runs(call, position):
                count += 1
                if details := _differences(call, position, oracles[call][position], run):
                    differences.append(
                        Difference(call, position, variant, details, bool(run.warned))
                    )
    return count, differences


def _run(*arguments):
    run = forks.forked(program.run, *arguments)
    return Run({"the process": "dies"}, {}) if isinstance(run, forks.Died) else run


def _oracles(call, positions):
    """One native run serves all variants: it patches no name, and never unbinds a context."""

    def native(position):
        return _run(program.native_block, _as_native(call, position), position)

    runs = {}
    for position in positions:
        # A call that allocates has carried out the switch, or else "first" shows that it has not.
        allocates = "first" in runs and runs["first"].seen.get("GPUs that gave memory")
        if not (position == "alone" and allocates):
            runs[position] = native(position)
    if after := [runs[position] for position in runs if position.startswith("after")]:
        # The native guard's exit has given GPU 0 a context. A cold run shows if the call needs it.
        cold = runs.get("before") or native("before")
        for run in after:
            if run.contexts and cold.contexts:
                run.contexts["the call"] &= cold.contexts["the call"] | {program.BLOCK}
    return runs


def _as_native(call, position):
    """devctx keeps a factory with ``pin_memory=True`` on the host on purpose. torch raises."""
    pinned = call.arguments.replace("pin_memory=True", "pin_memory=True, device='cpu'")
    return call if call.name.startswith("torch.ops.") else Call(call.name, pinned)


def _devctx_runs(call, position):
    """A name bound before the block is tried only if looking it up gives another object."""
    # With another GPU in use, a context is current throughout, and the setting is never read.
    for forgets in (False,) if position == "beside" else (False, True):
        variant = "forgets" if forgets else "remembers"
        run = _run(program.devctx_block, call, position, forgets)
        yield variant, run
        if run.patched:
            yield f"{variant}, bound", _run(program.devctx_block, call, position, forgets, True)


def _differences(call, position, native, run):
    found = {
        what: f"{run.seen.get(what, 'nothing')}, not {native.seen.get(what, 'nothing')}"
        for what in native.seen | run.seen
        if native.seen.get(what) != run.seen.get(what)
    }
    for cause, contexts in run.contexts.items():
        if stray := contexts - native.contexts.get(cause, contexts):
            found[f"stray contexts after {cause}"] = str(sorted(stray))
            break
    return tuple(
        f"{what}: {text}"
        for what, text in found.items()
        if not any(
            re.fullmatch(name, call.name)
            and allowed in (what, f"{what} in the position {position}")
            for name, allowed, _ in DELIBERATE
        )
    )
