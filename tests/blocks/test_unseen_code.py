"""Code that no hook sees is on the block's GPU, apart from the two known limits."""

import contextlib
import ctypes
import gc
import importlib
import os
import pathlib
import pkgutil
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx
from devctx import device

from ..support import driver, installed, installs, missing, need
from ..support.driver import gpu_of

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu(4), pytest.mark.usefixtures("forgetful")]


def by_the_driver():
    library, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert not library.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(8))
    gpu = gpu_of(address.value)
    library.cuMemFree_v2(address)
    return gpu


def by_the_runtime():
    address = ctypes.c_void_p()
    assert not driver.runtime().cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8))
    return gpu_of(address.value)


def by_a_stored_method(malloc=cupy.get_default_memory_pool().malloc):  # noqa: B008
    return gpu_of(malloc(8).ptr)


def use(gpu):
    with device(gpu):
        torch.empty(1), cupy.empty(1)


@pytest.mark.parametrize("unseen", [by_the_driver, by_the_runtime, by_a_stored_method])
@pytest.mark.parametrize("used", ["before", "in an inner block", "by name", "by another thread"])
def test_once_any_gpu_is_in_use(used, unseen):
    if used == "before":
        use(1)
    elif used == "by another thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(use, 1).result()
    with device(2):
        if used == "in an inner block":
            use(1)
        elif used == "by name":
            torch.empty(1, device="cuda:1")
        assert unseen() == 2
    assert driver.contexts() == [1, 2]


def test_lazy_true_still_waits_beside_a_gpu_that_is_in_use():
    use(1)
    with devctx.device_guard(2, lazy=True):
        use(1)
        assert driver.contexts() == [1]
        assert gpu_of(cupy.empty(1)) == by_the_driver() == 2


@pytest.mark.parametrize("then", ["torch.empty(1)", "cupy.empty(1)", "cupy.cuda.Device().id"])
def test_what_gets_ahead_of_the_first_use_makes_that_raise(then):
    with device(2):
        assert by_the_runtime() == 0
        with pytest.raises(devctx.DevctxError, match=r"used cuda:0.*lazy=False"):
            eval(then)
        assert gpu_of(torch.empty(1)) == by_the_runtime() == 2


def test_at_the_end_of_the_block_it_only_warns_and_the_block_ends():
    with pytest.raises(devctx.DevctxWarning, match="used cuda:0"), device(2):
        by_the_runtime()
    assert devctx.current_device() == "cpu"
    assert gpu_of(cupy.empty(1)) == gpu_of(torch.empty(1, device="cuda")) == 0


@pytest.mark.parametrize("then", ["None", "x + x", "cupy.cuda.Device().id"])
def test_another_threads_work_is_no_alarm(then):
    with device(2), ThreadPoolExecutor(1) as pool:
        x = pool.submit(torch.empty, 1, device="cuda:0").result()  # noqa: F841
        eval(then)
        assert then == "None" or by_the_driver() == 2


@pytest.mark.parametrize("between", ["a block", "a native guard", "no block"])
def test_a_memoised_function_has_a_result_for_each_gpu(between):
    memoised = cupy.memoize(for_each_device=True)(lambda: cupy.empty(1))
    asks = cupy.memoize(for_each_device=True)(lambda: cupy.cuda.Device().id)
    with device(3):
        assert asks() == 3
    with device(1):
        assert gpu_of(memoised()) == 1
        if between == "a native guard":
            with cupy.cuda.Device(0):
                assert gpu_of(memoised()) == 0
    if between == "no block":  # There it reads GPU 1, and allocates on GPU 0.
        assert gpu_of(memoised()) == 0
    for gpu in (2, 1, 2, 0):
        with device(gpu):
            assert gpu_of(memoised()) == asks() == gpu


SOURCE = """
#include <Python.h>
int cudaMalloc(void **, size_t);
void *allocate(void) {
    void *address = NULL;
    cudaMalloc(&address, 8);
    return address;
}
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "unheard_of"};
PyObject *PyInit_unheard_of(void) { return PyModule_Create(&module); }
"""
FAT_BINARY = '__attribute__((section(".nv_fatbin"), used)) static const char code[] = "kernel";'


def build(folder, kind):
    """A library that devctx has not heard of. It finds the runtime among the loaded ones."""
    if not shutil.which("gcc"):
        missing("gcc")
    (folder / "source.c").write_text(SOURCE + FAT_BINARY * (kind != "links to CUDA"))
    links = {
        "links to CUDA": [driver.runtime()._name],
        "an extension of torch's": ["libc10.so"],
        "has GPU code": [],
    }[kind]
    maps = [line.split()[-1] for line in open("/proc/self/maps")]  # noqa: SIM115
    paths = [next(path for path in maps if os.path.basename(path) == name) for name in links]
    command = ["gcc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "source.c"]
    subprocess.run([*command, "-Wl,--no-as-needed", *paths, "-o", "unheard_of.so"], cwd=folder)
    return folder / "unheard_of.so"


@pytest.mark.parametrize("kind", ["links to CUDA", "has GPU code"])
@pytest.mark.parametrize("loaded", ["before", "after a block", "inside", "imported inside"])
def test_a_compiled_library_is_found_by_what_it_is(kind, loaded, tmp_path):
    path = build(tmp_path, kind)
    if loaded == "after a block":
        with device(1):
            assert not driver.started()
    if loaded in ("before", "after a block"):
        ctypes.CDLL(path)
    with device(2):
        if loaded == "imported inside":
            sys.path.insert(0, str(tmp_path))
            importlib.import_module("unheard_of")
            assert driver.contexts() == [2]
        allocate = ctypes.CDLL(path).allocate
        allocate.restype = ctypes.c_void_p
        assert gpu_of(allocate()) == 2
    assert driver.contexts() == [2]
    assert any(str(path) in problem for problem in devctx.info()["problems"])


def test_an_extension_of_torchs_and_the_hooked_libraries_leave_blocks_waiting(tmp_path):
    ctypes.CDLL(build(tmp_path, "an extension of torch's"))
    with device(2):
        for name in ("numba.cuda", "cuda.core", "triton", "cupyx.scipy.sparse", "scipy.linalg"):
            need(name)
    with device(1):
        assert not driver.started()


def test_no_part_of_a_hooked_library_ends_the_waiting():
    """Some bring other CUDA code for their own use, as CuPy does nvmath."""
    warnings.simplefilter("ignore")
    for package in map(need, ("cupy", "cupyx", "cuda.core", "numba.cuda", "triton.runtime")):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", lambda _: 0):
            if not re.search(r"\._|test|simulator", found.name):
                with contextlib.suppress(Exception):
                    importlib.import_module(found.name)
    assert "cupyx.scipy.linalg" in sys.modules
    with device(1), devctx.device_guard(2, lazy=True):
        assert driver.contexts() == []


@pytest.mark.parametrize("when", ["before", "after a block"])
def test_tritons_helper_leaves_blocks_waiting(when):
    triton = need("triton")
    if when == "after a block":
        with device(1):
            pass
    assert triton.runtime.driver.active.utils
    assert any("cuda_utils" in line for line in pathlib.Path("/proc/self/maps").read_text().split())
    with device(2):
        assert driver.contexts() == []


@pytest.mark.parametrize("first", ["cupy", "the program"])
def test_nvmath_counts_only_if_the_program_has_it_too(first):
    if not installed("nvmath"):
        pytest.skip("CuPy brings nvmath from 14.3")
    if first == "cupy":
        need("cupy.fft._fft_nvmath")
    with devctx.device_guard(1, lazy=True):
        need("cupyx.scipy.linalg")
        assert driver.contexts() == []
        need("nvmath.bindings.cufft"), need("cupy.fft._fft_nvmath")
        assert driver.contexts() == ([] if first == "cupy" else [1])


def test_each_of_nvmaths_bindings_is_watched_for():
    from devctx._base.registry import registry

    if not installed("nvmath"):
        pytest.skip("CuPy brings nvmath from 14.3")
    names = [x.name for x in pkgutil.iter_modules(need("nvmath.bindings").__path__)]
    for_python = {f"nvmath.bindings.{x}" for x in names if not x.startswith(("_", "cy", "nvpl"))}
    assert for_python and for_python <= set(registry.listings["nvmath"].signs)


def test_a_plug_in_can_name_its_helpers(tmp_path):
    ctypes.CDLL(build(tmp_path, "links to CUDA"))
    members = {"api_version": 1, "name": "host", "module": "os", "hooks": lambda self: []}
    members["helpers"] = lambda self: [f"{tmp_path}{os.sep}"]
    devctx.register(type("Host", (devctx.cuda.Library,), members))
    with device(2):
        assert not driver.started()


@pytest.mark.isolated(env=installs.xgboost)
def test_xgboosts_wheel_is_found():
    with device(1):
        assert not driver.started()
    need("xgboost")
    with device(2):
        assert by_the_driver() == 2
    assert any("libxgboost" in problem for problem in devctx.info()["problems"])


def test_an_import_while_the_hooks_are_being_made_leaves_the_block_its_gpu(tmp_path):
    (tmp_path / "pycuda.py").touch()
    sys.path.insert(0, str(tmp_path))

    @devctx.register
    class Importing(devctx.cuda.Library):
        api_version, name, module = 1, "importing", "os"

        def hooks(self):
            importlib.import_module("pycuda")
            return []

    with devctx.device(2):
        assert devctx.current_device() == "cuda:2" and gpu_of(cupy.empty(1)) == 2
    assert driver.contexts() == [2]


def test_a_cpu_program_never_looks():
    from devctx._cuda import shared_objects

    shared_objects._mapped_code = lambda: pytest.fail("it looked")
    with device("cpu"), device("meta"):
        assert devctx.to(torch.ones(1, device="cpu"), "numpy") == 1


def test_a_gpu_block_looks_again_only_when_more_is_loaded():
    from devctx._cuda import shared_objects

    for _ in range(2):  # The first block loads parts of devctx.
        with device(1):
            pass
    shared_objects._mapped_code = lambda: pytest.fail("it looked")
    with device(2):
        assert not driver.started()


@pytest.mark.parametrize("made", ["before the first block", "after it"])
def test_after_a_block_a_memoised_function_is_on_the_earlier_gpu(made):
    if made == "after it":
        use(1)
    memoised = cupy.memoize(for_each_device=True)(lambda: cupy.empty(1))
    for _ in range(2):
        with device(1):
            first = memoised()
    assert driver.contexts() == [1]
    assert gpu_of(memoised()) == gpu_of(memoised()) == 0
    with cupy.cuda.Device(1):
        assert memoised() is first


def test_a_block_freezes_nothing_for_the_collector():
    class Cycle:
        pass

    gc.freeze()
    cycle = Cycle()
    cycle.itself, reference = cycle, weakref.ref(cycle)
    with device(1):
        assert not driver.started()
    del cycle
    gc.collect()
    assert reference() is None
