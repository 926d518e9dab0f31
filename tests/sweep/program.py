"""The programs that a call is put in, and what they observe. They run with either kind of block."""

import contextlib
import ctypes
import os
import sys
import types
import warnings
from typing import NamedTuple

import cupy
import numpy
import torch

from ..support import driver
from . import names, values

BLOCK, OTHER, FOLLOWING = 2, 1, 3
GPUS = range(4)

POSITIONS = {
    "first": "first in a cold block",
    "alone": "alone in a cold block, which is left before anything is allocated",
    "beside": "first in a block, inside a block on another GPU that is in use",
    "after-torch": "first after a block in which torch allocated",
    "after-cupy": "first after a block in which CuPy allocated, and torch has not started",
    "before": "just before a block",
}


class Call(NamedTuple):
    name: str
    arguments: str

    def __str__(self):
        return self.name + self.arguments


class Run(NamedTuple):
    """``seen`` must equal the oracle's, and each entry of ``contexts`` must be within its own."""

    seen: dict
    contexts: dict
    warned: tuple = ()
    patched: bool = False


@contextlib.contextmanager
def native_block(gpu):
    """CuPy's guard is outermost, because torch's alone would leave CuPy on the block's GPU.

    The default device has no index, because devctx's factories follow the current GPU on purpose.
    """
    with cupy.cuda.Device(gpu), torch.cuda.device(gpu), torch.device("cuda"):
        yield


def devctx_block(gpu):
    import devctx

    return devctx.device(f"cuda:{gpu}")


def run(block, call, position, forgets=False, bound=False):
    """Runs in a fresh fork. With ``bound``, the call is through a name from before any block."""
    os.environ.pop("SIMCUDA_FORGET_DEVICE", None)
    if forgets:
        os.environ["SIMCUDA_FORGET_DEVICE"] = "1"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = _Program(block, call, position, bound)
        try:
            getattr(program, position.replace("-", "_"))()
            program.finish()
        except Exception as error:
            program.seen["the rest of the program"] = f"raises {type(error).__name__}"
    warned = [str(each.message) for each in caught if each.category.__name__ == "DevctxWarning"]
    return Run(program.seen, program.contexts, tuple(warned), program.patched)


class _Program:
    def __init__(self, block, call, position, bound):
        self.block, self.call, self.bound = block, call, bound
        self.seen, self.contexts, self.kept = {}, {}, []
        self.patched = self.opaque = False
        self.result = None
        in_a_block = position in ("first", "alone", "beside")
        self.namespace = values.shared() | values.naming(OTHER if in_a_block else BLOCK)
        # One library's allocation can put the other right, so each goes first in some positions.
        self.libraries = ["cupy", "torch"] if "cupy" in call.name else ["torch", "cupy"]
        if position in ("alone", "beside"):
            self.libraries.reverse()
        values.prepare(call.name)
        if bound:  # This is what ``from module import name`` does at the top of a user's module.
            self.module = sys.modules["user_module"] = types.ModuleType("user_module")
            self.module.bound = names.public()[call.name]

    def first(self):
        with self.block(BLOCK):
            self.make_the_call()
            self.observe("in the block")
            self.note_contexts("the block")
            self.repeat_the_call()
            self.note_contexts("leaving")
        self.note_the_exit()
        self.observe("after the block")

    def alone(self):
        with self.block(BLOCK):
            self.make_the_call()
            self.note_contexts("leaving")
        self.note_the_exit()

    def beside(self):
        with self.block(OTHER):
            self.kept += [_allocate("torch"), _allocate("cupy")]
            with self.block(BLOCK):
                self.make_the_call()
                self.observe("in the block")
            self.observe("in the outer block")
            self.note_contexts("the blocks")

    def after_torch(self, library="torch"):
        with self.block(BLOCK):
            self.kept.append(_allocate(library))
        self.make_the_call()
        self.observe("after the block")
        self.repeat_the_call()

    def after_cupy(self):
        self.after_torch("cupy")

    def before(self):
        self.make_the_call()
        with self.block(BLOCK):
            self.observe("in the block")
            self.note_contexts("leaving")
        self.note_the_exit()
        self.observe("after the block")

    def finish(self):
        with self.block(FOLLOWING):
            self.observe("in a following block")
        self.observe("at the end")
        self.note_contexts("the whole program")
        generators = torch.cuda.default_generators
        self.seen["torch's seeds"] = [_seed(each.initial_seed()) for each in generators]
        self.seen["torch's random offsets"] = [each.get_offset() for each in generators]

    def evaluate(self):
        if names.can_be_bound(self.call.name):
            original = names.public()[self.call.name]
            self.patched |= names.look_up(self.call.name) is not original
            if self.bound:
                return eval("bound" + self.call.arguments, self.namespace | vars(self.module))
        return eval(str(self.call), self.namespace)

    def make_the_call(self):
        earlier, result = _work(), None
        try:
            self.result = result = self.evaluate()
        except Exception as error:
            self.seen["outcome"] = f"raises {type(error).__name__}"
        self.note_contexts("the call")
        for what, counts in _work().items():
            self.seen[what] = [gpu for gpu in GPUS if counts[gpu] > earlier[what][gpu]]
        if "outcome" in self.seen and self.seen["GPUs that ran kernels"]:
            # The simulator's kernels write nothing. A call that reads a size back gets whatever
            # the pool's block held before, so which error it ends in varies from run to run.
            self.seen["outcome"] = "raises, after it has run kernels"
        if "outcome" not in self.seen:
            self.seen["outcome"] = _describe(result)
            self.opaque = self.seen["outcome"] == f"a {type(result).__name__}"
        if isinstance(result, contextlib.AbstractContextManager):
            self.opaque = False
            try:
                with result:
                    self.observe("in the call's own with")
            except Exception as error:
                self.seen["the call's own with"] = f"raises {type(error).__name__}"

    def repeat_the_call(self):
        """An object that does not say whose it is may be one that is kept for each GPU."""
        if self.opaque:
            with contextlib.suppress(Exception):
                self.seen["a second call gives the same object"] = self.evaluate() is self.result

    def observe(self, when):
        for library in self.libraries:
            self.kept.append(array := _allocate(library))
            self.seen[f"{library}'s GPU {when}"] = driver.gpu_of(array)
        self.seen[f"torch's default {when}"] = _describe(torch.empty(1))
        streams = torch.cuda.current_stream().cuda_stream, cupy.cuda.get_current_stream().ptr
        self.seen[f"side streams {when}"] = [bool(each) for each in streams]

    def note_contexts(self, cause):
        self.contexts[cause] = set(driver.contexts())

    def note_the_exit(self):
        """CuPy's own guard gives GPU 0 a context as it exits, which is no excuse for devctx."""
        if self.block is not native_block:
            self.note_contexts("leaving")


def _allocate(library):
    return torch.empty(1, device="cuda") if library == "torch" else cupy.empty(1)


def _work():
    simulator = ctypes.CDLL("libcuda.so.1")
    simulator.sim_used.restype = ctypes.c_size_t
    return {
        "GPUs that ran kernels": [simulator.sim_launches(gpu) for gpu in GPUS],
        "GPUs that gave memory": [simulator.sim_used(gpu) for gpu in GPUS],
    }


def _seed(seed):
    return seed if seed < 1000 else "random"


def _describe(value):
    """Where a result lives, without what varies from run to run."""
    if value is None or isinstance(value, (bool, torch.device)):
        return str(value)
    if isinstance(value, int):
        if -1 <= value < len(GPUS):
            return str(value)
        gpu = driver.gpu_of(value) if 0 < value < 2**63 else None
        return "a number" if gpu is None else f"an address on GPU {gpu}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_describe, value[:4]))}]"
    if isinstance(value, torch.nn.Module):
        return _describe(list(value.parameters()))
    if isinstance(value, (str, float, dict, numpy.ndarray, numpy.generic)):
        return "a host value"
    return f"a {type(value).__name__}{_claimed_device(value)}{_real_device(value)}"


def _claimed_device(value):
    for attribute in ("device", "device_id", "id"):
        with contextlib.suppress(Exception):
            found = getattr(value, attribute)
            if isinstance(found, (torch.device, cupy.cuda.Device)) or found in GPUS:
                return f" of {getattr(found, 'id', found)}"
    return ""


def _real_device(value):
    with contextlib.suppress(Exception):
        gpu = driver.gpu_of(value.ptr if hasattr(value, "ptr") else value)
        return "" if gpu is None else f" on GPU {gpu}"
    return ""
