"""GPU blocks that are opened before the frameworks are imported."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx

from ..support import driver, python
from ..support.races import once_at

pytestmark = pytest.mark.gpu


FRAMEWORKS = {"torch", "cupy", "numpy", "jax", "paddle"}


def test_nothing_is_imported_or_started():
    with devctx.device("auto") as best:
        assert best is devctx.device("cuda:0")
    with devctx.device(driver.FAR):
        devctx.devices(), devctx.info(), devctx.synchronize(), devctx.empty_cache()
    assert not FRAMEWORKS & set(sys.modules)
    assert not driver.started()


@pytest.mark.parametrize("order", [("torch", "cupy"), ("cupy", "torch")])
@pytest.mark.usefixtures("forgetful")
def test_frameworks_first_imported_inside_a_block(order):
    with devctx.device("cpu"), devctx.device(driver.FAR):
        for name in order:
            assert driver.gpu_of(__import__(name).zeros(3)) == driver.FAR
    assert driver.contexts() == [driver.FAR]
    assert sys.modules["torch"].zeros(3).device.type == "cpu"
    assert driver.gpu_of(sys.modules["cupy"].zeros(3)) == 0


@pytest.mark.gpu(3)
@pytest.mark.usefixtures("forgetful")
def test_a_late_import_for_an_outer_block_does_not_overrule_the_inner():
    with devctx.device_guard(1, frameworks=["torch"]):
        with devctx.device(2):
            import torch

            assert driver.gpu_of(torch.zeros(1)) == 2
        assert driver.gpu_of(torch.zeros(1)) == 1
    assert driver.contexts() == [1, 2]


@pytest.mark.gpu(2)
@pytest.mark.simulator
def test_set_device_keeps_few_frames_and_the_last_of_each_kind():
    import jax
    import torch

    from devctx._blocks.stack import local

    with pytest.warns(devctx.DevctxWarning, match="CPU-only"):
        for _ in range(200):
            devctx.set_device("cpu"), devctx.set_device(1), devctx.set_device("cpu:1")
    assert len(local.stack.blocks) == 2
    assert (driver.gpu_of(torch.zeros(1, device="cuda")), torch.zeros(1).is_cpu) == (1, True)
    assert devctx.device_of(jax.numpy.ones(1)) == "cpu:1"


@pytest.mark.simulator
def test_what_a_gpu_supports():
    names = ("numpy", "torch", "cupy", "jax", "paddle", "numba")
    assert list(filter(devctx.device(0).supports, names)) == ["torch", "cupy", "numba"]
    assert not FRAMEWORKS & set(sys.modules) and not driver.started()


@pytest.mark.gpu(4)
def test_threads_that_all_import_inside_their_blocks():
    inside = threading.Barrier(3)

    def work(gpu):
        with devctx.device(gpu):
            inside.wait()
            import cupy
            import torch

            return driver.gpu_of(torch.zeros(3)), driver.gpu_of(cupy.zeros(3))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, (1, 2, 3))) == [(1, 1), (2, 2), (3, 3)]
    assert driver.contexts() == [1, 2, 3]
    assert type(sys.modules["torch"]) is type(sys)


def test_the_interpreter_exits_quietly_with_everything_still_open():
    program = f"""if True:
        import cupy, torch, devctx
        with devctx.device({driver.FAR}), devctx.shared_memory_pool(), cupy.cuda.Stream():
            views = devctx.to(torch.zeros(3), "cupy"), devctx.to(cupy.zeros(3), "torch")
        devctx.set_device(0)
    """
    assert python("-c", program).stderr == ""


@pytest.mark.gpu(3)
@pytest.mark.parametrize("first", ["pass", "import torch", "import cupy"])
def test_cuda_core_first_imported_inside_a_block(first):
    exec(first)
    with devctx.device(2):
        from cuda.core import Device

        assert Device().device_id == 2
    assert driver.contexts() == [2]


ENDINGS = [
    "with devctx.device(0), devctx.shared_memory_pool(): kept = cupy.empty(8)",
    *(
        f"def hold():\n    with {blocks}: yield\nnext(kept := hold())"
        for blocks in (
            "devctx.device('meta')",
            "devctx.device(0), devctx.stream(), devctx.shared_memory_pool()",
        )
    ),
    "@devctx.device(0)\ndef hold():\n    with devctx.stream(): yield\nnext(kept := hold())",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_may_end_with_a_block_or_its_memory(ending):
    assert python("-c", f"import cupy, torch, devctx\n{ending}").stderr == ""


def test_cupy_follows_a_side_stream_when_it_is_first_imported_in_the_block():
    import torch

    with torch.cuda.stream(side := torch.cuda.Stream()), devctx.device(0):
        import cupy

        assert cupy.cuda.get_current_stream().ptr == side.cuda_stream
    assert cupy.cuda.get_current_stream().ptr == 0


@pytest.mark.gpu(3)
@pytest.mark.parametrize("named", ["before torch's import", "in the compiled code"])
def test_the_compiler_stays_out_of_the_very_first_block(named):
    if named == "before torch's import":
        assert devctx.stream
    import cupy
    import torch

    compiled = []

    @torch.compiler.disable
    def allocate():
        return driver.gpu_of(cupy.empty(1))

    def function(x):
        with devctx.stream(x):
            return allocate()

    x = torch.empty(1, device="cuda:2")
    torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: compiled.append(code))
    assert torch.compile(function, backend="eager")(x) == 2
    assert not [x for x in compiled if x.co_filename.endswith(("stack.py", "switch.py"))]


@pytest.mark.gpu(3)
def test_a_device_from_before_torchs_import_is_first_entered_in_compiled_code():
    gpu = devctx.device(2)
    import cupy
    import torch

    def function():
        with gpu:
            return torch.empty(1), cupy.empty(1)

    assert set(map(driver.gpu_of, torch.compile(function, backend="eager")())) == {2}
    assert cupy.cuda.Device().id == torch.cuda.current_device() == 0


def test_cupy_joins_later_streams_if_its_import_overtakes_the_first():
    import torch

    from devctx._blocks.plan import Plan

    with ThreadPoolExecutor(1) as pool, torch.cuda.stream(side := torch.cuda.Stream()):
        x = torch.empty(1, device="cuda")
        once_at(Plan.adding, "return", lambda: pool.submit(__import__, "cupy").result())
        for _ in range(2):
            with devctx.stream(x):
                assert sys.modules["cupy"].cuda.get_current_stream().ptr == side.cuda_stream


@pytest.mark.gpu(3)
def test_a_first_allocation_just_as_another_threads_import_of_cupy_ends():
    import torch

    from devctx._cuda.libraries import CudaLibraries

    ending, allocated = threading.Event(), threading.Event()

    def import_cupy():
        once_at(CudaLibraries.update, "call", lambda: (ending.set(), allocated.wait(1)))
        return __import__("cupy")

    with ThreadPoolExecutor(1) as pool, devctx.device(2):
        cupy = pool.submit(import_cupy)
        assert ending.wait(60) and driver.gpu_of(torch.zeros(1)) == 2
        allocated.set()
        assert driver.gpu_of(cupy.result().zeros(1)) == 2
    assert driver.contexts() == [2]
