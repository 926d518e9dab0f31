"""What the hooks do not list runs on the right GPU too, or is reported."""

import ctypes
import os
import pickle
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import devctx

from ..support import driver, need, python
from ..support.driver import gpu_of

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu(4), pytest.mark.usefixtures("forgetful")]

# These are bound before any block, as a module's imports are.
alloc, malloc, TorchStream = cupy.cuda.alloc, cupy.cuda.runtime.malloc, torch.Stream
HOST = numpy.ones(3, "f")
SCRIPT = "def move(x: Tensor):\n    return x.cuda()\n"


TORCHSCRIPT = hasattr(torch.jit, "load")
needs_torchscript = pytest.mark.skipif(not TORCHSCRIPT, reason="this torch has no TorchScript")


def unseen_allocation():
    """By a library that devctx knows nothing of. Returns the GPU that it is on."""
    address = ctypes.c_void_p()
    assert not driver.runtime().cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8))
    return gpu_of(address.value)


def seeds():
    return [each.initial_seed() for each in torch.cuda.default_generators]


def test_a_seed_goes_to_the_gpu_that_was_current_when_it_was_set():
    torch.cuda.manual_seed(5)
    with devctx.device(2):
        torch.cuda.manual_seed(7)
    with devctx.device(1):
        torch.empty(1)
    assert seeds()[::2] == [5, 7] and seeds()[1] not in (5, 7)
    assert 0 not in driver.contexts()


def test_seeding_every_gpu_starts_nothing():
    with devctx.device(2):
        torch.manual_seed(7)
        assert not torch.cuda.is_initialized()
    assert not driver.started()


@needs_torchscript
@pytest.mark.parametrize("lazy", [True, False])
def test_a_block_after_torchs_cpp_has_chosen_a_gpu_by_itself(lazy, tmp_path):
    torch.jit.script(torch.nn.Linear(2, 2)).save(tmp_path / "model.pt")
    torch.jit.load(tmp_path / "model.pt", map_location="cuda:2")
    with devctx.device_guard(2, lazy=lazy):
        assert gpu_of(torch.empty(3)) == gpu_of(cupy.empty(3)) == 2
    assert driver.contexts() == [2]


FIRST_USES = [
    pytest.param(
        "gpu_of(torch.jit.CompilationUnit(SCRIPT).move(torch.from_numpy(HOST)))",
        marks=needs_torchscript,
    ),
    "gpu_of(torch.nested.nested_tensor([torch.from_numpy(HOST)], device='cuda').values())",
    "gpu_of(torch.asarray(HOST, device='cuda'))",
    "gpu_of(torch.ops.aten.to.device(torch.from_numpy(HOST), torch.device('cuda'), torch.float))",
    "torch.cuda.CUDAGraph() and torch.cuda.current_device()",
    "plan_cache_gpu()",
    "cupy.cuda.Memory(16).device_id",
    "cupy.cuda.ManagedMemory(16).device_id",
    "alloc(16).device_id",
    "gpu_of(malloc(16))",
    "TorchStream('cuda').device.index",
    "torch.UntypedStorage(8, device='cuda').device.index",
]


@pytest.mark.parametrize("use", FIRST_USES)
@pytest.mark.parametrize("where", ["cold", "beside a live GPU", "after a block"])
def test_a_first_use_past_the_plain_routes(use, where):
    if where != "cold":
        with devctx.device(1):
            cupy.empty(1)
    if where == "after a block":
        assert eval(use) == 0
        assert set(driver.contexts()) <= {0, 1}
    else:
        with devctx.device_guard(2, lazy=where != "cold" or None):
            assert eval(use) == 2
        assert 0 not in driver.contexts()


def plan_cache_gpu():
    cache = cupy.fft.config.get_plan_cache()
    for gpu in driver.contexts():
        with cupy.cuda.Device(gpu):
            if cupy.fft.config.get_plan_cache() is cache:
                return gpu
    return None


def test_a_cpu_block_within_a_pending_one():
    with devctx.device(2), devctx.device("cpu"):
        assert torch.zeros(1).is_cpu
        assert gpu_of(torch.asarray(HOST, device="cuda")) == 2
    assert driver.contexts() == [2]


def test_a_device_mesh_keeps_the_blocks_gpu(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    with devctx.device(2):
        init_device_mesh("cuda", (1,))
        assert gpu_of(torch.ones(1)) == 2
    assert driver.contexts() == [2]


def test_an_empty_array_needs_no_context():
    with devctx.device(1):
        cupy.empty(1)
    assert [make(0).device.id for make in (cupy.empty, cupy.zeros)] == [0, 0]
    assert driver.contexts() == [1]


def test_cupys_own_errors_and_habits_are_kept_while_a_switch_is_pending():
    with devctx.device(2):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            cupy.cuda.Device(100).use()
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError), cupy.cuda.Device(100):
            pass
        assert pickle.loads(pickle.dumps(cupy.from_dlpack)) is cupy.from_dlpack
        first, second = cupy.cuda.Device(1), cupy.cuda.Device(3)
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert gpu_of(cupy.empty(1)) == 1
        second.__exit__(None, None, None)
        assert devctx.current_device() == "cuda:2"
    assert driver.contexts() == [1, 2, 3]


def test_current_device_follows_native_guards_and_setters():
    with devctx.device(2):
        with torch.cuda.device(3):
            assert devctx.current_device() == "cuda:3"
        assert devctx.current_device() == "cuda:2"
        torch.cuda.set_device(1)
        assert devctx.current_device() is devctx.device_of(torch.empty(1)) is devctx.device(1)
    assert devctx.current_device() == "cpu"


def test_work_that_names_another_gpu_is_not_reported(tmp_path):
    with devctx.device(1):
        t, c, side = torch.ones(3), cupy.asarray(HOST), torch.cuda.Stream()
        event = side.record_event()
        model = torch.jit.script(torch.nn.ReLU()) if TORCHSCRIPT else torch.relu
    with devctx.device_guard(2, lazy=True):
        t + t, t.cpu(), model(t), side.synchronize(), event.synchronize(), side.wait_event(event)
        torch.save(t, tmp_path / "t.pt"), torch.load(tmp_path / "t.pt")
        c.get(), c.fill(0), devctx.to(t, "cupy"), devctx.to(c, "numpy"), devctx.synchronize()
    assert driver.contexts() == [1]


def test_dropping_another_gpus_objects_is_not_reported_and_makes_no_context():
    with devctx.device(1):
        t, side = torch.ones(3), torch.cuda.Stream()
        t.record_stream(side)
        kept = [cupy.cuda.Event(), cupy.cuda.Memory(8), cupy.cuda.PinnedMemory(8), t]
        kept += [side.record_event(), cupy.cuda.Stream(), devctx.to(t, "cupy")]
        del t
    with devctx.device_guard(2, lazy=True):
        torch.cuda.mem_get_info(1), kept[3].untyped_storage().clone()
        kept.clear()
    assert driver.contexts() == [1]


@pytest.mark.parametrize("before", ["torch.cuda.is_available()", "torch.cuda.init()"])
def test_a_block_puts_back_the_gpu_that_cupy_alone_had_chosen(before):
    eval(before)
    with devctx.device(2):
        pass
    assert torch.cuda.is_initialized() == ("init" in before)
    cupy.cuda.Device(1).use()
    with devctx.device(3):
        cupy.empty(1)
    assert gpu_of(cupy.empty(1)) == 1 and driver.contexts() == [1, 3]


def test_another_thread_starts_torch_while_a_switch_is_pending():
    with devctx.device(2), ThreadPoolExecutor(1) as pool:
        pool.submit(devctx.device(1)(torch.empty), 1).result()
        assert torch.UntypedStorage(8, device="cuda").device.index == 2
    assert driver.contexts() == [1, 2]


def pretend_to_import(name):
    import wrapt

    sys.modules[name] = types.ModuleType(name)
    wrapt.notify_module_loaded(sys.modules[name])


@pytest.mark.parametrize("when", ["before", "inside"])
@pytest.mark.parametrize("library", ["pycuda", "tensorrt", "rmm", "taichi", "plugged_in"])
def test_a_library_without_hooks_makes_blocks_switch_at_once(library, when):
    if library == "plugged_in":
        members = {"api_version": 1, "name": library, "module": library}
        devctx.register(type("Plain", (devctx.cuda.Library,), members))
    if when == "before":
        pretend_to_import(library)
    with devctx.device(1), devctx.device(2):
        if when == "inside":
            assert not driver.started()
            pretend_to_import(library)
        assert unseen_allocation() == 2
        with devctx.device(3):
            assert unseen_allocation() == 3
    assert 0 not in driver.contexts()
    assert any(library in each and "no hooks" in each for each in devctx.info()["problems"])
    assert gpu_of(cupy.empty(1)) == 0


def test_a_plug_in_may_take_the_name_of_a_well_known_library():
    pretend_to_import("taichi")

    @devctx.register
    class Taichi(devctx.cuda.Library):
        api_version, name, module = 1, "taichi", "taichi"

        def hooks(self):
            return []

    with devctx.device(2):
        assert not driver.started()


def test_hooks_that_do_not_fit_make_blocks_switch_both_ways():
    @devctx.register
    class Changed(devctx.cuda.Library):
        api_version, name, module = 1, "changed", "numpy"

        def hooks(self):
            return [devctx.cuda.Hook(numpy, "no_such_function", devctx.cuda.uses_gpu)]

    with devctx.device(2):
        assert unseen_allocation() == 2
    assert unseen_allocation() == 0
    assert any("no_such_function" in each for each in devctx.info()["problems"])


def test_a_worker_that_used_a_block_exits_quietly(tmp_path):
    (tmp_path / "main.py").write_text(
        "import multiprocessing, torch, devctx\n"
        "def work():\n"
        "    with devctx.device(2):\n"
        "        torch.empty(1)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    assert python(tmp_path / "main.py").stderr == ""


@pytest.mark.parametrize("how", ["pinned", "worker", "subset", "plain"])
def test_a_data_loader_keeps_its_own_work_on_the_host(how):
    data = torch.utils.data
    options = {
        "pinned": {"pin_memory": True},
        "worker": {"num_workers": 1, "pin_memory": True, "shuffle": True},
        "subset": {"sampler": data.SubsetRandomSampler(range(4))},
        "plain": {},
    }[how]
    with devctx.device(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        batches = list(data.DataLoader(numpy.arange(8.0).reshape(4, 2), 1, **options))
        assert torch.empty(8, pin_memory=True).is_pinned()
        assert gpu_of(torch.empty(1)) == 1
    pinned = how in ("pinned", "worker")
    assert {(x.is_pinned(), gpu_of(x)) for x in batches} == {(pinned, None)}
    assert how in ("subset", "plain") or sorted(x[0, 0] for x in batches) == [0, 2, 4, 6]
    assert driver.contexts() == [1]


@pytest.mark.parametrize("block", ["cpu", "cuda:1", "cuda:2"])
def test_workers_that_are_forked_after_a_gpu_was_used(block):
    with devctx.device(1):
        torch.empty(1)
    with devctx.device_guard(block, lazy=True):
        data = torch.utils.data.DataLoader(
            range(2), num_workers=1, collate_fn=lambda _: (torch.ones(1), devctx.current_device())
        )
        assert [(x.tolist(), x.is_cpu, where) for x, where in data] == [([1], True, block)] * 2
    assert driver.contexts() == [1]


def test_a_sampler_by_itself_draws_on_the_host():
    with devctx.device(1):
        assert sorted(torch.utils.data.SubsetRandomSampler(range(5))) == list(range(5))
    assert not driver.started()


@pytest.mark.simulator
@pytest.mark.parametrize("first", ["torch.empty(1)", "cupy.empty(1)", "None"])
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("SIMCUDA_BUSY=2", "exclusive.*Choose another GPU"),
        ("SIMCUDA_FULL=2", "too little free memory.*Free some"),
        ("SIMCUDA_INIT_ERROR=803", "kernel module.*Reboot"),
        ("SIMCUDA_INIT_ERROR=999", "nvidia-smi.*CUDA_ERROR_UNKNOWN"),
    ],
)
def test_a_gpu_that_cannot_get_a_context_says_why(setting, words, first):
    os.environ.update([setting.split("=")])
    with (
        pytest.raises(devctx.DeviceUnavailableError, match=f"cuda:2 is unavailable.*{words}"),
        devctx.device_guard(2, lazy=None if first != "None" else False),
    ):
        eval(first)
    assert (devctx.current_device(), driver.contexts()) == ("cpu", [])
