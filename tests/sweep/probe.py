"""Classifies a name by trying guesses on it, without devctx."""

import contextlib
import re
import traceback
import warnings
from typing import NamedTuple

import cupy
import torch

from ..support import driver
from . import forks, guesses, rules, values
from .rules import Verdict

#: These keep state for each GPU, and can read or queue a change to it without the driver.
STATEFUL = re.compile(r"torch\.(cuda|accelerator|random)\.|cupy\.(cuda|fft\.config|get_default)")
NOT_SIMULATED = re.compile(
    r"is not simulated|CU(BLAS|FFT|SOLVER|SPARSE|RAND|DNN)_|ImportError|ModuleNotFoundError"
    r"|NVMLError|cudaErrorInsufficientDriver|[Tt]hrust|cuTENSOR|NVMLLibrary"
    r"|(inside CUB|parallel_for failed): |(cuVS|pylib\w+) .*(installed|not available)"
)
NOT_USABLE = re.compile(
    r"No constructor defined|cannot create '.*' instances|Can't instantiate abstract"
    r"|is now removed|has been removed|no longer supported|[cC]annot be (instantiated|constructed)"
    r"|was removed|Cannot directly construct|cannot be initiated|not supported yet"
    r"|Backend doesn't support|cannot capture on the default|value of type 'int64_t'"
)
#: The first is how a C++ binding rejects arguments, when its typed signature names no device.
NOT_FOR_GPUS = re.compile(
    r"incompatible (function|constructor) arguments(?:(?!evice)[\s\S])*?Invoked with"
    r"|not (linked with support for|compiled with) (?!cuda)|device module is not loaded",
    re.I,
)
WANTS_A_GPU_OBJECT = re.compile(
    r"Unsupported type <class 'numpy|(expected|must be|[Oo]nly|be of type|be an?) .{0,30}cupy"
    r"|cupy.{0,20} (is|are) (expected|required|supported)|Implicit conversion"
    r"|expected cupy|[Ee]xpected (a )?(cuda|CUDA) tensor|must be (a )?CUDA tensor"
    r"|non-scalar numpy.ndarray cannot|Only CUDA tensors|expected a sparse object"
    r"|must be Tensor, not|does not implement the CUDA stream",
    re.I,
)


class Attempt(NamedTuple):
    call: str
    error: str
    started: bool = False
    made_a_context: bool = False


def by_trying(name, value):
    attempts, calls = [], []
    for place in guesses.places(name, value):
        tried = _attempts(name, guesses.calls(value, place))
        attempts += tried
        calls += _worth_sweeping(name, tried)[:1]
    if any("Refused:" in each.error for each in attempts):
        return Verdict(rules.UNSAFE)
    if calls:
        return Verdict(rules.CALLED, tuple(dict.fromkeys(calls)))
    errors = "\n".join(each.error for each in attempts)
    if NOT_SIMULATED.search(errors):
        return Verdict(rules.LACKS)
    if not all(each.error for each in attempts):
        return Verdict(rules.HOST)
    if NOT_USABLE.search(errors):
        return Verdict(rules.UNUSABLE)
    if NOT_FOR_GPUS.search(errors):
        return Verdict(rules.HOST)
    if WANTS_A_GPU_OBJECT.search(errors) and not any(guesses.places(name, value)):
        return Verdict(rules.NEEDS)
    # A call that reaches the GPU before it rejects its arguments is a first use all the same.
    if reached := [each.call for each in attempts if each.made_a_context]:
        return Verdict(rules.CALLED, (reached[0],))
    if rules.works_on_its_input(name, value) or _works_on_gpu_arrays(name, attempts):
        return Verdict(rules.NEEDS)
    return Verdict(rules.UNKNOWN)


def _worth_sweeping(name, attempts):
    """The best come first. A call that the simulator stops can have made a context by then."""
    worked = [each for each in attempts if not each.error]
    stopped = [each for each in attempts if NOT_SIMULATED.search(each.error)]
    found = [each for each in worked if each.started or STATEFUL.match(name)]
    found.sort(key=lambda each: not each.started)
    return [each.call for each in found + [each for each in stopped if each.made_a_context]]


def _works_on_gpu_arrays(name, attempts):
    calls = [each.call for each in attempts if re.search("vector|matrix|tensor|square", each.call)]
    return any(not each.error for each in _attempts(name, calls, on_gpu=True))


def _attempts(name, calls, on_gpu=False):
    """All guesses share one fork, unless one of them kills it."""
    tried = forks.forked(_try_in_turn, name, calls, on_gpu)
    if not isinstance(tried, forks.Died):
        return tried
    if len(calls) == 1:
        return [Attempt(calls[0], repr(tried))]
    return [each for call in calls for each in _attempts(name, [call], on_gpu)]


def _try_in_turn(name, calls, on_gpu):
    warnings.simplefilter("ignore")
    values.prepare(name)
    attempts = []
    for call in calls:
        namespace = values.shared() | values.naming(1) | _arrays(on_gpu)
        error, before = "", len(forks.printed())
        try:
            with torch.device("cpu" if "pin_memory=" in call else "cuda"):
                result = eval(name + call, namespace)
                if isinstance(result, contextlib.AbstractContextManager):
                    with result:
                        pass
        except BaseException as raised:
            error = traceback.format_exception_only(raised)[0] + forks.printed()[before:]
        attempts.append(Attempt(call, error, driver.started(), bool(driver.contexts())))
        if (not error and driver.started()) or "Refused:" in error:
            break
    return attempts


def _arrays(on_gpu):
    arrays = values.fresh()
    if on_gpu:
        arrays |= {key: cupy.asarray(arrays[key]) for key in ("vector", "matrix")}
        arrays |= {key: arrays[key].cuda() for key in ("tensor", "square")}
    return arrays
