"""What ``python -m devctx check`` runs. Each function is the only thing in a new process.

Two run the conformance suites. The others try what those cannot: a process that has started
nothing, and two frameworks together. The table shows a function's docstring as the promise,
and what it returns as a note.
"""

from __future__ import annotations

import json
import sys
import warnings
from typing import Any

import devctx

from .._base.errors import MissingFrameworkError
from .._base.registry import registry
from .._cuda import driver, nvml
from . import Passed, check_framework, check_runtime
from .assertions import NotTried, expect

_VALUES = [1, 2, 3]
#: Each framework's function that copies a NumPy array to its default device, if not ``array``.
_MAKERS = {"torch": "tensor", "jax": "device_put", "paddle": "to_tensor", "numba": "to_device"}


def _import(name: str) -> Any:
    return sys.modules[registry.framework(name).module]


def _make(name: str) -> Any:
    values = _import("numpy").array(_VALUES, "float32")
    return getattr(_import(name), _MAKERS.get(name, "array"))(values)


def _devices(kind: str | None, *names: str) -> list[devctx.Device]:
    """Return the devices that these frameworks can use, of which there has to be one."""
    able = [each for each in devctx.devices(kind) if all(map(each.supports, names))]
    if not able:
        raise NotTried("there is no GPU that it can use")
    return able


def _summary(devices: list[devctx.Device], passed: Passed) -> str:
    summary = f"{len(passed)} checks on {', '.join(devices)}"
    if devices != ["cpu"]:  # With no other device, the checks of placement are always left out.
        for check, why in passed.skipped.items():
            summary += f"\n  not tried: {check}: {why}"
    return summary


def blocks() -> str:
    """The suite for the CUDA runtime: blocks and contexts"""
    return _summary(_devices("cuda"), check_runtime("cuda"))


def conformance(name: str) -> str:
    """Its suites: placement, exchange, and stream order on a GPU"""
    _import("numpy")
    return _summary(_devices(None, name), check_framework(name, lambda: _make(name)))


def is_thin(*names: str) -> None:
    """An empty block starts and imports nothing"""
    before = set(sys.modules if names else ())
    # Only a framework can count AMD's GPUs, and only the driver those with MIG.
    gpus = devctx.devices("cuda") if nvml.visible() else []
    for each in [devctx.device("cpu"), *gpus]:
        if all(map(each.supports, names)):
            with each:
                expect(not (gpus and driver.started()), "the driver was started")
    imported = (sys.modules.keys() - before).intersection(registry.framework_names())
    expect(not imported, f"it imported {', '.join(sorted(imported))}")
    if names:  # JAX refuses this once it has started.
        _import("jax").config.update("jax_num_cpu_devices", 17)


def share_a_gpu(*names: str) -> None:
    """They share memory, and a copy touches no third GPU"""
    gpus = _devices("cuda", *names)[-2:]
    with gpus[-1]:
        tensor, array = map(_make, names)
        pairs = [(tensor, devctx.to(tensor, "cupy")), (devctx.to(array, "torch"), array)]
    for tensor, array in pairs:
        expect(tensor.data_ptr() == array.data.ptr, "the memory was copied")
        expect(devctx.to(array, device=gpus[0]).tolist() == _VALUES, "the values are wrong")
    used = [each for each in devctx.devices("cuda") if each.initialized]
    expect(used == gpus, f"{used} have contexts")


def bridges(caller: str, callee: str) -> None:
    """Gradients cross a bridge"""
    own = _import(caller)
    with devctx.device("cpu"):
        square, x = devctx.bridge(lambda x: x * x, callee), _make(caller)
        if caller == "jax":
            gradient = own.grad(lambda x: square(x).sum())(x)
        else:
            (gradient,) = own.autograd.grad(square(x.requires_grad_()).sum(), x)
    expect(gradient.tolist() == [2, 4, 6], f"the gradient is {gradient}")


def main(trial: str, *names: str) -> None:
    """Run a trial, and print its verdict for `check` to read."""
    warnings.filterwarnings("error", ".*no hook for", devctx.DevctxWarning)
    try:
        list(map(_import, names))
        verdict = "passed", globals()[trial](*names)
    except (NotTried, MissingFrameworkError) as reason:
        verdict = "not tried", str(reason)
    except Exception as error:
        verdict = "FAILED", f"{type(error).__name__}: {error}"
    print("verdict:", json.dumps(verdict))


if __name__ == "__main__":
    main(*sys.argv[1:])
