"""All that devctx changes in a process, after each kind of use. A new patch has to be listed."""

import asyncio
import os
import re
import sys
import types

import pytest

import devctx
from devctx import device

from ..support import ROOT, driver, need

torch, cupy, numpy = need("torch"), need("cupy"), need("numpy")
pytestmark = pytest.mark.gpu(2)
FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
LOADERS_AND_BACKWARD = {
    "torch.autograd._engine_run_backward",
    "torch.utils.data.dataloader.DataLoader.__iter__",
}
SHARED_MEMORY = {
    "torch.storage.UntypedStorage._share_fd_cpu_",
    "torch.storage.UntypedStorage._share_filename_cpu_",
}


def is_devctxs(value):
    """Whether a function has devctx's code, or a class that devctx has made for it."""
    if issubclass(type(value), FUNCTIONS) and type(value) not in FUNCTIONS:
        value = vars(type(value)).get("__call__")
    for _ in range(2):
        if type(value) in (staticmethod, property):
            value = value.fget if type(value) is property else value.__func__
    in_python = type(value) is types.FunctionType
    return in_python and value.__code__.co_filename.startswith(os.path.dirname(devctx.__file__))


def classes(base):
    return {x for each in type.__subclasses__(base) for x in {each} | classes(each)}


def changes():
    """Look through every module and class. This knows nothing of devctx's own records."""
    found = {}
    for each in [*sys.modules.values(), *classes(object)]:
        if issubclass(type(each), types.ModuleType):
            namespace = object.__getattribute__(each, "__dict__")
            owner = str(namespace.get("__name__"))
        elif issubclass(type(each), type):
            namespace = type.__getattribute__(each, "__dict__")
            owner = f"{each.__module__}.{each.__qualname__}"
        else:
            continue
        if not owner.startswith(("devctx", "tests", "<")):
            for name, value in list(namespace.items()):
                if is_devctxs(value):
                    names = found.setdefault(id(value), [])
                    names.append(f"{owner}.{name}")
    changed = {min(names, key=len) for names in found.values()}
    others = {
        "a profiler or a tracer": (sys.getprofile(), sys.gettrace()) != (None, None),
        "CuPy's allocator": cupy.cuda.memory._get_thread_local_allocator() is not None,
        "torch's modes": torch._C._len_torch_function_stack(),
    }
    return changed | {name for name, is_changed in others.items() if is_changed}


def use(gpu):
    with device(gpu):
        torch.empty(1), cupy.empty(1)


async def in_a_task():
    with device("cpu"):
        await asyncio.sleep(0)


async def in_a_generator():
    async def steps():
        with device("cpu"):
            yield

    return [each async for each in steps()]


TASKS = {"asyncio.events.Handle._run", "asyncio.base_events.BaseEventLoop.create_task"}
STEPS = {f"builtins.async_generator.{x}" for x in ("__anext__", "asend", "athrow", "aclose")}
USES = {
    "pass": set(),
    "device('cuda:1'), devctx.devices()": set(),
    "with device('cpu'): pass": set(),
    "with device('meta'): pass": LOADERS_AND_BACKWARD,
    "devctx.to(numpy.ones(2), 'torch')": set(),
    "devctx.to(torch.ones(2), 'numpy')": SHARED_MEMORY,
    "asyncio.run(in_a_task())": TASKS,
    "asyncio.run(in_a_generator())": {
        *TASKS,
        *(STEPS if sys.version_info < (3, 12) else ()),
    },
    "use(0)": LOADERS_AND_BACKWARD,
    "use(1), use(0)": LOADERS_AND_BACKWARD,
    "use(1), cupy.empty(1)": LOADERS_AND_BACKWARD,
    "use(1), torch.empty(1, device='cuda'), cupy.cuda.Device()": LOADERS_AND_BACKWARD,
    "use(0), device(1)(devctx.stream()(use))(1)": LOADERS_AND_BACKWARD,
    "with device('meta'): list(torch.utils.data.DataLoader([1]))": {
        *LOADERS_AND_BACKWARD,
        "torch.utils.data.dataloader._SingleProcessDataLoaderIter.__next__",
    },
    "need('numba.cuda'), use(0)": {
        *LOADERS_AND_BACKWARD,
        "numba.cuda.cudadrv.devices._Runtime._activate_context_for",
    },
    "need('jax'), device('cpu:1')(dir)()": {"jax._src.interpreters.pxla.get_default_device"},
}
LOADERS = {"ctypes.CDLL.__init__", "_frozen_importlib_external.ExtensionFileLoader.create_module"}


def test_the_manual_lists_each_lasting_wrapper_and_no_other():
    table = (ROOT / "docs" / "authors.md").read_text().partition("| From | It wraps |")[2]
    cells = " ".join(re.findall(r"^\|[^|]*\|([^|]*)\|", table, re.M))
    listed = {name for name in re.findall("`(.*?)`", cells) if "_" in name}
    found = LOADERS.union(STEPS, *USES.values())
    assert [x for x in found if not x.endswith(tuple(listed))] == []
    assert [x for x in listed if not any(each.endswith(x) for each in found)] == []


@pytest.mark.parametrize("code", USES)
def test_what_a_use_leaves(code):
    for name in re.findall(r"need\('(.*?)'\)", code):  # JAX's own import sets variables.
        need(name)
    environment = dict(os.environ)
    exec(code)
    assert changes() == USES[code] and os.environ == environment


def test_hooks_for_deferral_are_there_only_while_a_gpu_is_awaited():
    with device(1):
        pass
    cold = changes() - LOADERS_AND_BACKWARD
    assert {"cupy._core._kernel.ufunc.__call__", "torch.cuda._lazy_init"} <= cold
    assert {x for x in cold if not x.startswith(("torch", "cupy"))} == LOADERS
    assert "cupy.ndarray.get" in cold and "cupy.ndarray.__new__" not in cold
    use(1)
    assert {x for x in changes() - LOADERS_AND_BACKWARD if not x.startswith("cupy")} == {
        "torch._C._cuda_cudaCachingAllocator_enable",
        *(
            f"torch.{guard}.__{end}__"
            for guard in ("cuda.device", "cuda._DeviceGuard", "accelerator.device_index")
            for end in ("enter", "exit")
        ),
    }
    assert driver.contexts() == [1]
