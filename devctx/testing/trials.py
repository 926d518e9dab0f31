"""The trials of ``python -m devctx check``. Each runs as the only thing in a new process.

Placement and exchange are tried by the conformance suites. Where an array is, and which GPUs have
contexts, is asked of the CUDA driver here, so that devctx's word is not taken for it.

Each trial ends with a *control*: the same observation, of something that is wrong on purpose.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import sys
import warnings
from contextlib import suppress
from typing import Any

import devctx

from .._base.errors import OldFrameworkError
from .._base.registry import registry
from .._cuda import nvml
from . import _adapter_of, check_framework
from .assertions import NotTried, control, expect
from .frameworks import FrameworkSuite
from .gpus import LibrarySuite, load_driver

_VALUES = [1.0, 2.0, 3.0]
#: For each framework, its module, and how to make an array on its default device.
_MAKERS = {
    "numpy": ("numpy", lambda numpy: numpy.array(_VALUES, "float32")),
    "torch": ("torch", lambda torch: torch.tensor(_VALUES)),
    "cupy": ("cupy", lambda cupy: cupy.array(_VALUES, "float32")),
    "jax": ("jax", lambda jax: jax.device_put(_make("numpy"))),
    "paddle": ("paddle", lambda paddle: paddle.to_tensor(_VALUES)),
    "numba": ("numba.cuda", lambda cuda: cuda.to_device(_make("numpy"))),
    "warp": ("warp", lambda warp: warp.array(_make("numpy"))),
    "mlx": ("mlx.core", lambda mx: mx.array(_VALUES)),
}


def _import(name: str) -> Any:
    module, _ = _MAKERS[name]
    try:
        registry.framework(name)
        return importlib.import_module(module)
    except OldFrameworkError as error:
        raise NotTried(str(error)) from None
    except Exception as error:
        raise NotTried(f"{name} cannot be imported: {error.__cause__ or error}") from None


def _make(name: str) -> Any:
    return _MAKERS[name][1](_import(name))  # type: ignore[no-untyped-call]


def _ask(function: str, *before: object, after: tuple[object, ...] = ()) -> int | None:
    """The integer that a function of the driver's writes, or None if it fails."""
    with suppress(OSError):
        answer = ctypes.c_int()
        if not getattr(load_driver(), function)(*before, ctypes.byref(answer), *after):
            return answer.value
    return None


def _driver_has_started() -> bool:
    """Ask without starting it: before ``cuInit``, this call fails."""
    return _ask("cuDeviceGetCount") is not None


def _contexts() -> list[int]:
    """Return the GPUs whose primary context exists."""
    flags, gpus = ctypes.byref(ctypes.c_uint()), range(_ask("cuDeviceGetCount") or 0)
    return [gpu for gpu in gpus if _ask("cuDevicePrimaryCtxGetState", gpu, flags)]


def _address(array: Any) -> int:
    for method in ("data_ptr", "unsafe_buffer_pointer"):
        if hasattr(array, method):
            return int(getattr(array, method)())
    return int(array.__cuda_array_interface__["data"][0])


def _gpu_of(array: Any) -> int | None:
    """Return the GPU that the driver says has the array's memory, or None for the host's."""
    device_ordinal = 9
    return _ask("cuPointerGetAttribute", after=(device_ordinal, ctypes.c_void_p(_address(array))))


def _last_gpu(*names: str, least: int = 1) -> int:
    """The GPU to try these frameworks on. Raises `NotTried` if they cannot use one."""
    if len(gpus := devctx.devices("cuda")) < least:
        raise NotTried("there is no GPU" if not gpus else f"it needs {least} GPUs")
    for name in names:
        _import(name)
        if not gpus[-1].supports(name):
            raise NotTried(f"{name}, as it is installed, cannot use the GPU")
        if name == "jax" and _import(name).default_backend() != "gpu":
            raise NotTried("JAX found no GPU")
    if nvml.gpus() is None and not _driver_has_started():
        raise NotTried("it needs NVIDIA's driver")
    return len(gpus) - 1


def _devices_of(name: str) -> list[devctx.Device]:
    """Return the devices that a framework can use. Raises `NotTried` if there is none."""
    able = [each for each in devctx.devices() if each.supports(name)]
    if not able:
        _last_gpu(name)  # This says why not.
    return able


def _expect_contexts(wanted: list[int], when: str) -> None:
    expect(_contexts() == wanted, f"{when}, GPUs {_contexts()} had contexts, and not {wanted}")


def _expect_unimported(*names: str) -> None:
    imported = [name for name in names if name in sys.modules]
    expect(not imported, f"it imported {', '.join(imported)}")


def _expect_no_start(started: bool, contexts: list[int]) -> None:
    _expect_contexts(contexts, "after an empty block on each device")
    expect(started or not _driver_has_started(), "the driver was started")


def _open_blocks(devices: list[devctx.Device]) -> None:
    """Fail if an empty block on any of these creates a context, or starts the driver."""
    # With MIG, or without NVML, only the driver can count the GPUs.
    before = _driver_has_started() or nvml.visible() is None, _contexts()
    for each in devices:
        with each:
            pass
    _expect_no_start(*before)
    unused = [x for x in devices if x.kind == "cuda" and x.index not in before[1]]
    if unused and nvml.gpus() is not None:
        with control("a block with lazy=False"), devctx.device_guard(unused[0], lazy=False):
            _expect_no_start(*before)


def is_thin() -> None:
    """An empty block on each device imports no framework, and does not start the driver."""
    gpus = []
    if registry.gpu.count() is not None:  # AMD's are counted by importing a framework.
        gpus = devctx.devices("cuda")
    expect(not _driver_has_started() or nvml.visible() is None, "the driver was started")
    _open_blocks([devctx.device("cpu"), *gpus])
    _expect_unimported(*(module for module, _ in _MAKERS.values()))
    with control("a module that is imported"):
        _expect_unimported("json")


def _expect_jax_unstarted(cpus: int) -> None:
    try:  # JAX refuses to change this once it has started.
        _import("jax").config.update("jax_num_cpu_devices", cpus)
    except RuntimeError:
        expect(False, "an empty block started JAX")


def starts_nothing(name: str) -> None:
    """With a framework imported, an empty block creates no context and does not start JAX."""
    module = _import(name)
    if name == "paddle" and module.is_compiled_with_cuda():
        raise NotTried("Paddle's GPU build has no hooks, so each block makes its context")
    if name != "jax":
        _last_gpu(name)  # Without one, there is nothing that could be started.
    _open_blocks(_devices_of(name))
    if name == "jax":
        _expect_jax_unstarted(17)
        module.devices()
        with control("JAX's own start"):
            _expect_jax_unstarted(18)


def keeps_to_its_gpu(name: str) -> None:
    """A new array is on the block's GPU, and no other GPU gets a context."""
    gpu = _last_gpu(name)

    def use() -> int | str:
        with devctx.device(0):  # The use is to come back from an inner block too.
            pass
        array = _make(name)
        expect(devctx.to(array, "numpy").tolist() == _VALUES, "its values changed on the way back")
        found = _gpu_of(array)
        return "cpu" if found is None else found

    suite = LibrarySuite(_adapter_of(name), use, [0, gpu])
    suite.check_its_first_use_is_on_the_blocks_gpu()  # With one GPU, the trial ends here.
    if not getattr(suite.library, "leaves_context", False):  # Those start on every GPU.
        _expect_contexts([gpu], f"after one array on GPU {gpu}")
    if "cuda" in suite.library.follows:
        suite.check_it_comes_back_from_a_block()
    with control("an array in another GPU's block"), devctx.device(0):
        suite.expect_use_on(gpu, "there")


def conforms(name: str) -> None:
    """The framework passes its conformance suite, which covers exchange and stream order."""
    _import("numpy"), _import(name)
    if any(each.kind == "cuda" for each in _devices_of(name)) and name == "jax":
        _last_gpu(name)
    for reason in check_framework(name).skipped.values():
        if "control" in reason:
            raise NotTried(reason)
    suite = FrameworkSuite(registry.framework(name), None)
    with control("an array of other values"):
        suite.expect_same(devctx.to(-suite.sample(), name), suite.sample(), name)


def share_a_gpu(*names: str) -> None:
    """Two frameworks allocate on the block's GPU, and hand arrays over without a copy."""
    gpu = _last_gpu(*names)
    with devctx.device(gpu):
        arrays = [_make(name) for name in names]
        with devctx.stream():
            views = [devctx.to(x, other) for x, other in zip(arrays, names[::-1], strict=True)]
    expect([*map(_gpu_of, arrays)] == [gpu] * len(names), "they are not all on the block's GPU")
    expect([*map(_address, views)] == [*map(_address, arrays)], "the memory was copied")
    expect(all(devctx.to(x, "numpy").tolist() == _VALUES for x in views), "the values are wrong")
    _expect_contexts([gpu], "at the end")
    with control("a copy"):
        expect(_address(devctx.to(arrays[0], names[1], copy=True)) == _address(arrays[0]), "shared")


def copies_between_gpus(name: str) -> None:
    """A copy from one GPU to another is right, and gives no third one a context."""
    gpu = _last_gpu(name, least=2)
    with devctx.device(gpu):
        moved = devctx.to(_make(name), device=gpu - 1)
    expect(_gpu_of(moved) == gpu - 1 and moved.tolist() == _VALUES, "the copy is wrong")
    _expect_contexts([gpu - 1, gpu], "after a copy between those two")
    if gpu == 1:
        raise NotTried("the copy was right, but there is no third GPU to touch")
    with control("a block on a third GPU"), devctx.device(0):
        _expect_contexts([gpu - 1, gpu], "in it")


def bridges(caller: str, callee: str) -> None:
    """A gradient crosses a bridge on the CPU, and has the right values."""
    own, _ = _import(caller), _import(callee)

    def expect_gradient_of_square(**options: Any) -> None:
        square, x = devctx.bridge(lambda x: x * x, callee, **options), _make(caller)
        if caller == "jax":
            gradient = own.grad(lambda x: square(x).sum())(x)
        else:
            (gradient,) = own.autograd.grad(square(x.requires_grad_()).sum(), x)
        expect(gradient.tolist() == [2 * each for each in _VALUES], f"the gradient is {gradient}")

    with devctx.device("cpu"):
        expect_gradient_of_square()
        with control("a wrong backward pass"):
            expect_gradient_of_square(backward=lambda grad, x: grad)


def main(trial: str, *names: str) -> None:
    """Run a trial, and print its verdict for `check` to read."""
    warnings.filterwarnings("error", ".*no hook for", devctx.DevctxWarning)
    try:
        globals()[trial](*names)
        verdict = "passed", ""
    except NotTried as reason:
        verdict = "not tried", str(reason)
    except Exception as error:
        kind = ""
        if not isinstance(error, AssertionError):
            kind = f"{type(error).__name__}: "
        verdict = "FAILED", f"{kind}{error}"
    print("\n" + json.dumps(["devctx", *verdict]))


if __name__ == "__main__":
    main(*sys.argv[1:])
