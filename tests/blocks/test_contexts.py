"""Nothing before first use, and no stray context."""

import contextlib
import copy
import os

import numpy
import pytest

import devctx

from ..support import driver, need

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("forgetful")]

# Bound before any block, as a module's imports are.
Device, Event, Stream = cupy.cuda.Device, cupy.cuda.Event, cupy.cuda.Stream
add, asarray, ndarray, zeros = cupy.add, cupy.asarray, cupy.ndarray, cupy.zeros
no_input = cupy.ElementwiseKernel("", "float32 y", "y = i", "no_input")
raw_kernel = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")

HOST = numpy.ones(3, "f")
ARRAYS = """
torch.empty(3); torch.zeros(3); torch.ones(3); torch.full((3,), 2); torch.arange(3); torch.eye(3)
torch.linspace(0, 1, 3); torch.tensor([1.0]); torch.as_tensor(HOST); torch.empty_strided((2,), (1,))
torch.rand(3); torch.randn(3); torch.randint(5, (3,)); torch.nn.Linear(2, 2).weight
torch.from_numpy(HOST).cuda(); torch.from_numpy(HOST).to("cuda"); torch.zeros(3, device="cuda")
torch.from_numpy(HOST).to(device="cuda"); torch.from_numpy(HOST).new_zeros(3, device="cuda")
torch.zeros_like(torch.from_numpy(HOST), device="cuda"); torch.cuda.FloatTensor(3)
torch.from_numpy(HOST).type("torch.cuda.FloatTensor")
torch.nn.Linear(2, 2, device="cpu").cuda().weight
torch.rand(3, generator=torch.Generator("cuda"))
cupy.empty(3); cupy.zeros(3); cupy.ones(3); cupy.full(3, 2); cupy.arange(3); cupy.eye(3)
cupy.linspace(0, 1, 3); cupy.array([1.0]); cupy.asarray(HOST); cupy.array([HOST, HOST])
cupy.identity(2); cupy.tri(2); cupy.zeros_like(HOST); cupy.indices((2,)); cupy.hanning(4)
cupy.frombuffer(HOST.tobytes(), "f"); cupy.add(1, 2); cupy.fft.fftfreq(4); cupy.r_[1, 2]
cupy.random.rand(4); cupy.random.standard_normal(4); cupy.random.RandomState(1).rand(4)
cupy.cuda.alloc(16).ptr; cupy.get_default_memory_pool().malloc(16).ptr; cupy.cuda.runtime.malloc(16)
zeros(3); asarray(HOST); ndarray(3); add(1, 2); no_input(size=3)
devctx.to(HOST, "cupy"); devctx.to(HOST, "torch", device="cuda"); devctx.device("cuda").xp.ones(3)
"""
USES = """
torch.cuda.Stream().device.index; torch.Stream("cuda").device.index
torch.cuda.current_stream().device.index; torch.cuda.default_stream().device.index
torch.accelerator.current_stream().device.index
torch.cuda.current_stream().record_event().device.index
torch.Stream().device.index; torch.Event().record(); torch.cuda.Event().record()
torch.cuda.synchronize(); torch.cuda.mem_get_info(); torch.accelerator.synchronize()
torch.from_numpy(HOST).pin_memory(); torch.empty(3, device="cpu", pin_memory=True)
cupy.cuda.Stream().device_id; Stream().device_id; cupy.cuda.Event(); Event().record()
Stream.null.synchronize(); cupy.cuda.get_current_stream().record(); Device().synchronize()
Device().mem_info; cupy.cuda.runtime.deviceSynchronize(); cupy.cuda.alloc_pinned_memory(16)
cupy.random.seed(0); raw_kernel((1,), (1,), ()); cupy.cuda.runtime.memGetInfo()
"""
QUERIES = """
torch.cuda.current_device(); torch.accelerator.current_device_index()
torch.get_default_device().index
cupy.cuda.Device().id; Device().id; cupy.cuda.runtime.getDevice(); cupy.cuda.get_device_id()
"""


def listed(text):
    return [each.strip() for each in text.strip().replace("\n", ";").split(";")]


def both_say():
    return torch.cuda.current_device(), cupy.cuda.runtime.getDevice()


def test_the_opening_example():
    with devctx.device(driver.FAR):
        assert not driver.started()
        t = torch.ones(3)
        c = cupy.zeros(3)
    v = devctx.to(t, "cupy")
    assert driver.gpu_of(t) == driver.gpu_of(c) == driver.FAR
    assert v.data.ptr == t.data_ptr()
    assert driver.contexts() == [driver.FAR]


@pytest.mark.parametrize("which", ["first", "far"])
def test_an_empty_block_starts_nothing_and_a_child_can_use_cuda(which):
    gpu = 0 if which == "first" else driver.FAR
    with devctx.device(gpu) as entered:
        assert not entered.initialized
        assert entered in devctx.devices()
        assert entered.native("cupy").id == entered.native("torch").index == gpu
        child = os.fork()
        if not child:
            try:
                placed = {driver.gpu_of(torch.zeros(3)), driver.gpu_of(cupy.zeros(3))}
                os._exit(0 if placed == {gpu} and driver.contexts() == [gpu] else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert not driver.started()


@pytest.mark.parametrize("first", listed(ARRAYS))
@pytest.mark.which_gpu
def test_the_first_array_lands_on_the_blocks_gpu(first):
    with devctx.device(driver.FAR):
        assert driver.gpu_of(eval(first)) == driver.FAR
        assert both_say() == (driver.FAR, driver.FAR)
    assert driver.contexts() == [driver.FAR]


@pytest.mark.parametrize("first", listed(USES))
@pytest.mark.which_gpu
def test_the_first_stream_event_or_wait_is_on_the_blocks_gpu(first):
    with devctx.device(driver.FAR):
        result = eval(first)
    assert driver.contexts() == [driver.FAR]
    assert not isinstance(result, int) or result == driver.FAR


@pytest.mark.parametrize("query", listed(QUERIES))
@pytest.mark.which_gpu
def test_a_query_gives_the_blocks_gpu_and_afterwards_the_earlier_one(query):
    with devctx.device(driver.FAR):
        assert eval(query) == driver.FAR
        assert set(driver.contexts()) <= {driver.FAR}
        cupy.zeros(3)
    assert eval(query) == (None if "default_device" in query else 0)
    assert driver.contexts() == [driver.FAR]


@pytest.mark.gpu(3)
@pytest.mark.parametrize("first", listed(ARRAYS))
def test_the_first_array_lands_right_when_another_gpu_is_live(first):
    with devctx.device("cuda:1"):
        torch.zeros(1), cupy.add(1, 2), no_input(size=3), cupy.random.rand(4)
        with devctx.device_guard("cuda:2", lazy=True):
            assert driver.gpu_of(eval(first)) == 2
        assert driver.gpu_of(eval(first)) == 1
    assert driver.contexts() == [1, 2]


@pytest.mark.gpu(3)
@pytest.mark.parametrize(
    "following", ["torch.zeros(3, device='cuda')", "cupy.zeros(3)", "add(1, 2)"]
)
def test_gpu_0_stays_untouched_until_the_next_allocation(following):
    with devctx.device("cuda:2"):
        t, c, side = torch.tensor([1.0, 2.0]), cupy.asarray(HOST), Stream()
        strided = cupy.zeros((2, 4))[:, ::2]
    assert t.cpu().tolist() == devctx.to(t, "numpy").tolist() == [1, 2]
    assert c.get().tolist() == cupy.asnumpy(c).tolist() == c.tolist() == [1, 1, 1]
    assert devctx.to(c, "numpy").tolist() == [1, 1, 1]
    assert (str(c), float(c[0]), strided.get().shape) == ("[1. 1. 1.]", 1, (2, 2))
    assert isinstance(c, cupy.ndarray) and c.dtype == cupy.float32
    assert driver.gpu_of(copy.deepcopy(c)) == driver.gpu_of(cupy.from_dlpack(t)) == 2
    side.synchronize(), c.device.synchronize(), c.set(HOST)
    cupy.get_default_memory_pool().free_all_blocks()
    assert both_say() == (0, 0)
    assert driver.contexts() == [2]
    assert driver.gpu_of(eval(following)) == 0
    assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3, device="cuda")) == 0
    assert driver.contexts() == [0, 2]


@pytest.mark.gpu(3)
def test_an_empty_nested_block_leaves_its_gpu_and_the_kernel_cache_alone():
    with devctx.device("cuda:2"):
        cupy.add(1, 2)
        with devctx.device_guard("cuda:1", lazy=True):
            pass
        assert driver.gpu_of(cupy.add(1, 2)) == 2
    assert driver.contexts() == [2]
    for gpu in (0, 2, 1, 0):  # a kernel filed under the wrong GPU would fail to launch
        with devctx.device(gpu):
            assert driver.gpu_of(add(1, 2)) == driver.gpu_of(no_input(size=3)) == gpu


@pytest.mark.gpu(3)
@pytest.mark.parametrize("move", ["cupy.asarray(x)", "x.copy()", "cupy.array(x)"])
def test_cupys_own_copies_go_to_the_pending_gpu(move):
    with devctx.device("cuda:1"):
        x = cupy.asarray(HOST)
        with devctx.device_guard("cuda:2", lazy=True):
            y = eval(move)
    assert (driver.gpu_of(x), driver.gpu_of(y)) == (1, 2)


@pytest.mark.gpu(3)
def test_a_tensor_for_another_gpu_gives_a_lazy_blocks_gpu_no_context():
    with devctx.device_guard("cuda:2", lazy=True):
        assert driver.gpu_of(torch.zeros(3, device="cuda:1")) == 1
        assert both_say() == (2, 2)
    assert driver.contexts() == [1]


GUARDS = ["torch.cuda.device", "torch.accelerator.device_index", "Device"]


@pytest.mark.gpu(3)
@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("outer", [0, 2])
@pytest.mark.parametrize("lazy", [None, True])
def test_both_agree_around_a_native_guard(guard, outer, lazy):
    with devctx.device_guard(outer, lazy=lazy):
        with eval(guard)(1):
            assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3)) == 1
        assert both_say() == (outer, outer)
        assert set(driver.contexts()) == ({1} if lazy else {1, outer})
        assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3)) == outer


@pytest.mark.gpu(3)
def test_an_arrays_own_guard_after_the_block():
    with devctx.device("cuda:2"):
        x = cupy.zeros(3)
    with x.device:
        assert driver.gpu_of(x + cupy.ones(3)) == 2
    assert both_say() == (0, 0)
    assert driver.contexts() == [2]


@pytest.mark.gpu(3)
@pytest.mark.parametrize(
    "setter", ["torch.cuda.set_device(1)", "Device(1).use()", "cupy.cuda.runtime.setDevice(1)"]
)
def test_a_device_set_natively_is_obeyed_and_restored(setter):
    with devctx.device("cuda:2"):
        exec(setter)
        assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3)) == 1
    assert both_say() == (0, 0)
    exec(setter)
    with devctx.device("gpu") as bare:
        assert bare is devctx.device("cuda:1")
    with devctx.device_guard("cuda:2", lazy=True):
        pass
    assert both_say() == (1, 1)
    assert driver.contexts() == [1]


@pytest.mark.parametrize("how", ["before", "inside", "around", "within"])
def test_a_users_allocator_stays_in_force(how):
    sizes, default = [], cupy.cuda.get_allocator()

    def allocator(size):
        sizes.append(size)
        return default(size)

    if how == "before":
        cupy.cuda.set_allocator(allocator)
    with contextlib.ExitStack() as stack:
        if how == "around":
            stack.enter_context(cupy.cuda.using_allocator(allocator))
        stack.enter_context(devctx.device(driver.FAR))
        if how == "inside":
            cupy.cuda.set_allocator(allocator)
        if how == "within":
            stack.enter_context(cupy.cuda.using_allocator(allocator))
        assert cupy.cuda.get_allocator() is allocator
        x = cupy.empty(5, "u1")
        assert (driver.gpu_of(x), sizes) == (driver.FAR, [5])
    assert x[1:].shape == (4,)
    assert cupy.cuda.get_allocator() == (allocator if how in ("before", "inside") else default)


def test_lazy_false_creates_the_context_on_entry():
    with devctx.device_guard(driver.FAR, lazy=False) as entered:
        assert driver.contexts() == [driver.FAR]
        assert entered.initialized
    assert driver.contexts() == [driver.FAR]


@pytest.mark.gpu(3)
def test_frameworks_limits_the_guard():
    with devctx.device_guard("cuda:2", frameworks=["cupy"]):
        assert (driver.gpu_of(cupy.zeros(3)), torch.zeros(3).device.type) == (2, "cpu")
    with devctx.device_guard("cuda:1", frameworks=["numpy"]):
        assert driver.gpu_of(cupy.zeros(3)) == 0
    assert driver.contexts() == [0, 2]


@pytest.mark.gpu(3)
def test_set_device_and_a_cpu_block_that_leaves_cupy_alone():
    assert devctx.set_device("cuda:1") is devctx.current_device()
    devctx.set_device("cuda:2")
    assert not driver.started()
    with devctx.device("cpu"):
        assert (driver.gpu_of(cupy.zeros(3)), torch.zeros(3).device.type) == (2, "cpu")
    assert driver.gpu_of(torch.zeros(3)) == 2
    devctx.set_device("cpu")
    assert (driver.gpu_of(cupy.zeros(3)), torch.zeros(3).device.type) == (2, "cpu")
    assert driver.contexts() == [2]


def test_native_device_objects_name_devices():
    gpu = devctx.device(driver.FAR)
    assert (
        devctx.device(Device(driver.FAR)) is devctx.device(torch.device("cuda", driver.FAR)) is gpu
    )
    assert gpu.native("cupy") is gpu.native(cupy)
    assert gpu.xp is cupy
    assert not driver.started()
    with gpu:
        assert devctx.device_of(cupy.zeros(3)) is devctx.device_of(torch.zeros(3)) is gpu


@pytest.mark.parametrize("seeded", [False, True])
def test_a_shuffled_data_loader_works_and_needs_no_context(seeded):
    data = torch.utils.data.TensorDataset(torch.arange(8))

    def order():
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(0) if seeded else None
        loader = torch.utils.data.DataLoader(data, 4, shuffle=True, generator=generator)
        return [batch.tolist() for (batch,) in loader]

    expected = order()
    with devctx.device(driver.FAR):
        assert order() == expected
    assert driver.contexts() == []


@pytest.mark.gpu(3)
def test_a_compiled_function_follows_the_block():
    compiled = torch.compile(lambda: torch.zeros(3) + 1, fullgraph=True, backend="eager")
    for gpu in (2, 1, 2):
        with devctx.device(gpu):
            assert driver.gpu_of(compiled()) == gpu
    assert driver.contexts() == [1, 2]


@pytest.mark.gpu(3)
def test_a_compiled_function_follows_a_native_guard_as_eager_code_does():
    compiled = torch.compile(lambda: torch.empty(3), fullgraph=True, backend="eager")
    with devctx.device(1):
        assert driver.gpu_of(compiled()) == 1
        with torch.cuda.device(2):
            assert driver.gpu_of(torch.empty(3)) == driver.gpu_of(compiled()) == 2


@pytest.mark.gpu(4)
def test_a_native_setter_in_a_decorated_generator_lasts_across_a_yield():
    @devctx.device(1)
    def generator():
        torch.cuda.set_device(3)
        yield
        yield both_say()

    next(steps := generator())
    assert both_say() == (0, 0) and next(steps) == (3, 3)


@pytest.mark.gpu(3)
def test_set_device_inside_torchs_own_block():
    with torch.device("cuda:1"):
        devctx.set_device(2)
        assert driver.gpu_of(torch.empty(1)) == 2
    assert devctx.device_of(torch.empty(1)) is devctx.current_device() is devctx.device(2)
