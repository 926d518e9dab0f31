"""`to` on GPUs: sharing, moves, stream order and the life of borrowed memory."""

import contextlib
import gc
import itertools
import weakref

import numpy
import pytest

import devctx
from devctx import ExchangeError, to

from ..support import arrays, driver, need, streams
from ..support.arrays import assert_same, sample
from ..support.driver import FAR, gpu_of, pointer
from ..support.paths import only_direct_routes
from ..support.streams import download, upload

torch, cupy = need("torch"), need("cupy")
pytestmark = pytest.mark.gpu
GPU_FRAMEWORKS = ("torch", "cupy")
BOTH_WAYS = list(itertools.permutations(GPU_FRAMEWORKS))


def layouts(source, dtype):
    values = sample(dtype)
    x = upload(source, values)
    yield "contiguous", x, values
    yield "transposed", x.T, values.T
    yield "stepped", x[:, ::2], values[:, ::2]
    yield "offset", x.reshape(24)[1:], values.reshape(24)[1:]
    yield "0-d", x[1, 1], values[1, 1, ...]
    yield "empty", x[:0], values[:0]
    repeated = numpy.broadcast_to(values[:1], (3, 6))
    if source == "torch":
        yield "broadcast", x[:1].expand(3, 6), repeated
        yield "subclass", torch.nn.Parameter(x, requires_grad=False), values
        if "complex" in dtype:
            yield "conjugate", x.conj(), values.conj()
            yield "negated", x.conj().imag, -values.imag
        return
    yield "broadcast", cupy.broadcast_to(x[:1], (3, 6)), repeated
    yield "reversed", x[::-1], values[::-1]
    if values.itemsize > 1:
        shifted = upload("cupy", numpy.frombuffer(b"\0" + values.tobytes(), "u1").copy())
        yield "unaligned", cupy.ndarray(values.shape, dtype, shifted.data + 1), values


def needs_kernel(layout):
    """Whether copying it runs a kernel, whose output the simulator leaves unwritten."""
    return layout not in ("contiguous", "offset", "0-d", "empty", "subclass", "unaligned")


@pytest.mark.parametrize("dtype", arrays.STANDARD + arrays.EXOTIC)
@pytest.mark.parametrize(("source", "target"), BOTH_WAYS)
def test_matrix_on_the_gpu(source, target, dtype):
    with devctx.device(FAR):
        cases = list(layouts(source, dtype))
    for (layout, x, expected), copy in itertools.product(cases, (None, False, True)):
        print(layout, copy)
        shares = layout not in ("reversed", "unaligned", "conjugate", "negated")
        if copy is False and not shares:
            with pytest.raises(ExchangeError, match="Pass copy=None"):
                to(x, target, copy=False)
            continue
        y = to(x, target, copy=copy)
        assert arrays.framework_of(y) == target
        assert (arrays.dtype_of(y), tuple(y.shape)) == (expected.dtype.name, expected.shape)
        assert devctx.device_of(y) is devctx.device(FAR)
        if expected.size:
            assert gpu_of(y) == FAR
            assert (pointer(y) == pointer(x)) == (shares and not copy)
        if (shares and not copy) or not (driver.SIMULATED and needs_kernel(layout)):
            assert_same(download(y), expected)
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("dtype", arrays.STANDARD + arrays.EXOTIC)
@pytest.mark.parametrize("framework", GPU_FRAMEWORKS)
def test_matrix_between_numpy_and_the_gpu(framework, dtype):
    values = sample(dtype)
    hosts = [values, values.T, values[::-1, ::2], values[:0], values[1, 1, ...]]
    hosts += [numpy.broadcast_to(values[0], (2, 6)), arrays.aligned(values, 1)]
    if dtype in arrays.STANDARD:
        hosts.append(values.astype(values.dtype.newbyteorder(">")))
    for host in hosts:
        y = to(host, framework, device=FAR)
        assert gpu_of(y) == FAR or not host.size
        assert_same(download(y), host.astype(dtype))
        assert_same(to(y, "numpy"), host.astype(dtype))
    with devctx.device(FAR):
        cases = list(layouts(framework, dtype))
    for layout, x, expected in cases:
        back = to(x, "numpy")
        assert (back.dtype, back.shape, back.flags.writeable) == (
            expected.dtype,
            expected.shape,
            True,
        )
        if not (driver.SIMULATED and needs_kernel(layout)):
            assert_same(back, expected)
        with pytest.raises(ExchangeError, match="has to move"):
            to(x, "numpy", copy=False)
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("host", ["jax", "paddle"])
def test_matrix_between_the_gpu_and_jax_or_paddle_on_the_host(host):
    need(host)
    dtypes = [d for d in arrays.STANDARD + arrays.EXOTIC if arrays.has_dtype(host, d)]
    narrow = [
        d for d in dtypes if host != "jax" or d not in ("int64", "uint64", "float64", "complex128")
    ]
    for framework, dtype, copy in itertools.product(GPU_FRAMEWORKS, narrow, (None, True)):
        x = to(sample(dtype), host, device="cpu")
        y = to(x, framework, device=FAR, copy=copy)
        assert_same(download(y), sample(dtype))
        assert_same(to(y, host, device="cpu", copy=copy), sample(dtype))
    if not devctx.device(FAR).supports(host):  # It is a CPU-only build.
        with pytest.warns(devctx.DevctxWarning, match="copied to the host"):
            assert_same(to(y, host), sample(dtype))
        with pytest.raises(devctx.DeviceUnavailableError, match="CPU-only build"):
            to(y, host, device=FAR)
        assert driver.contexts() == [FAR]


@pytest.mark.gpu(4)
@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize(("source", "target"), list(itertools.product(GPU_FRAMEWORKS, repeat=2)))
def test_moves_give_contexts_only_to_the_gpus_involved(source, target):
    values = sample("float32")
    with devctx.device_guard("cuda:3", lazy=True):
        x = to(values, source, device="cuda:1")
        assert driver.contexts() == [1]
        assert gpu_of(to(x, target)) == 1  # whatever block is open
        y = to(x, target, device="cuda:2")
    assert (gpu_of(y), gpu_of(to(values, like=y))) == (2, 2)
    assert_same(to(y, "torch", device="cpu"), values)
    assert (torch.cuda.current_device(), cupy.cuda.Device().id) == (0, 0)
    assert driver.contexts() == [1, 2]


@pytest.mark.gpu(3)
def test_a_move_between_gpus_keeps_the_gradient():
    x = to(sample("float32"), "torch", device="cuda:1").requires_grad_()
    (grad,) = torch.autograd.grad(
        to(x, device="cuda:2"), x, to(sample("float32"), "torch", device=2)
    )
    assert gpu_of(grad) == 1
    assert_same(download(grad), sample("float32"))
    assert driver.contexts() == [1, 2]


@pytest.mark.gpu(3)
@pytest.mark.parametrize("framework", GPU_FRAMEWORKS)
def test_a_move_between_gpus_is_in_stream_order(framework):
    with devctx.device("cuda:1"), streams.side(framework):
        x = streams.late(framework, 7)
        y = to(x, device="cuda:2")
        del x
        streams.overwrite_pool(framework)
    assert (download(y) == 7).all()


@pytest.mark.which_gpu
def test_the_host_goes_to_cupys_current_gpu():
    with devctx.device(FAR):
        assert gpu_of(to(torch.ones(2, device="cpu"), "cupy")) == FAR
    with pytest.raises(ExchangeError, match="such as 'cupy'"):
        to(numpy.ones(2), "numpy", device=FAR)
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize(("source", "target"), BOTH_WAYS)
def test_one_stream_takes_the_fast_path(source, target):
    with devctx.device(FAR):
        x = upload(source, sample("float32"))
    to(x, target)
    only_direct_routes()
    assert pointer(to(x, target)) == pointer(x)
    with devctx.device(FAR), devctx.stream():
        assert pointer(to(x, target)) == pointer(x)
    assert driver.contexts() == [FAR]


@pytest.mark.parametrize("sides", ["producer", "consumer", "both"])
@pytest.mark.parametrize(("source", "target"), BOTH_WAYS)
def test_the_consumer_waits_for_the_producer_and_the_host_does_not(source, target, sides):
    with devctx.device(FAR), contextlib.ExitStack() as stack:
        to(upload(source, sample("float32")), target)  # so that the fast path is on offer
        for framework, role in ((source, "producer"), (target, "consumer")):
            if sides in (role, "both"):
                stack.enter_context(streams.side(framework))
        out = streams.empty(target)
        x = streams.late(source, 7)
        written, waits = streams.mark(source), driver.host_waits()
        streams.copy(out, to(x, target))
        assert driver.host_waits() == waits and not written()
        assert (streams.finish(out) == 7).all()


@pytest.mark.parametrize(("source", "target"), BOTH_WAYS)
def test_the_streams_tests_can_see_a_missing_wait(source, target):
    with devctx.device(FAR), streams.side(source), streams.side(target):
        out = streams.empty(target)
        x = streams.late(source, 7)
        unordered = {"torch": torch, "cupy": cupy}[target].from_dlpack(x.__dlpack__(stream=-1))
        streams.copy(out, unordered)
        assert (streams.finish(out) != 7).all()


@pytest.mark.parametrize("made_on", ["current stream", "another stream"])
@pytest.mark.parametrize(("source", "target"), BOTH_WAYS)
def test_a_pool_does_not_reuse_what_the_consumer_still_reads(source, target, made_on):
    with devctx.device(FAR):
        own = streams.side(source)
        # Only torch's pool can be told of a stream other than the producer's current one.
        elsewhere = made_on == "another stream" and source == "torch"
        with own if made_on == "another stream" else contextlib.nullcontext():
            x = streams.late(source, 7)
            devctx.synchronize()
            if elsewhere:
                own.__exit__(None, None, None)
            with streams.side(target):
                out, view = streams.empty(target), to(x, target)
                streams.delay(target)
                streams.copy(out, view)
                waits = driver.host_waits()
                del x, view
                assert driver.host_waits() == waits
                if elsewhere:
                    own.__enter__()
                streams.overwrite_pool(source)
                assert (streams.finish(out) == 7).all()


@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize(("source", "target"), BOTH_WAYS)
def test_gpu_memory_lives_exactly_as_long_as_its_views(source, target, side):
    used = (
        torch.cuda.memory_allocated
        if source == "torch"
        else cupy.get_default_memory_pool().used_bytes
    )
    with devctx.device(FAR), streams.side(target) if side else contextlib.nullcontext():
        for _ in range(2):  # the second time by the fast path, if on one stream
            view = to(upload(source, sample("float32")), target)[1:]
            assert used() > 0
            del view
            assert used() == 0


@pytest.mark.parametrize("route", ["full", "fast"])
def test_torchs_pool_is_protected_when_both_are_on_one_stream(route):
    with devctx.device(FAR):
        if route == "fast":
            to(streams.empty("torch"), "cupy")
        with (made_on := streams.side("torch")):
            x = streams.late("torch", 7)
        devctx.synchronize()
        out, view = streams.empty("cupy"), to(x, "cupy")
        streams.delay("cupy")
        streams.copy(out, view)
        del x, view
        with made_on:
            streams.overwrite_pool("torch")
        assert (streams.finish(out) == 7).all()


def test_a_reversed_axis_of_length_one_leaves_no_odd_stride():
    x = upload("cupy", sample("float32", (1, 6)))[::-1]
    assert [to(x, "torch").stride() for _ in range(2)] == [(6, 1)] * 2


def test_managed_memory_is_shared_with_torch():
    with devctx.device(FAR), cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x = upload("cupy", sample("float32"))
    for _ in range(2):
        t = to(x, "torch", copy=False)
        assert (t.data_ptr(), t.device.index) == (x.data.ptr, FAR)
    assert to(t, "cupy").data.ptr == x.data.ptr
    assert_same(to(x, "numpy"), sample("float32"))
    assert driver.contexts() == [FAR]


@pytest.mark.gpu(3)
@pytest.mark.parametrize("target", GPU_FRAMEWORKS)
def test_a_producers_managed_memory_is_on_its_own_gpu_though_dlpack_says_0(target):
    with devctx.device(2), cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x = upload("cupy", sample("float32"))
    managed = devctx.Buffer(x.data.ptr, x.shape, None, "float32", owner=x, device=(13, 0))
    y = to(Foreign(managed), target)
    assert devctx.device_of(Foreign(managed)) == devctx.device_of(y) == "cuda:2"
    assert pointer(y) == pointer(x) and driver.contexts() == [2]


def test_pinned_memory_is_host_memory():
    with devctx.device(FAR):
        pinned = torch.from_numpy(sample("float32")).pin_memory()
        assert to(pinned, "numpy", copy=False).ctypes.data == pinned.data_ptr()
        assert to(Foreign(pinned), "numpy", copy=False).ctypes.data == pinned.data_ptr()
        uploaded = [to(pinned, name, device=FAR) for name in GPU_FRAMEWORKS]
    pinned.zero_()
    for each in uploaded:
        assert_same(download(each), sample("float32"))


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("inner", GPU_FRAMEWORKS)
@pytest.mark.parametrize("target", GPU_FRAMEWORKS)
def test_another_producer_on_a_gpu_that_is_not_current(inner, target):
    with devctx.device(FAR):
        x = upload(inner, sample("float32"))
    assert pointer(to(Foreign(x), target)) == pointer(x)
    assert_same(download(to(Foreign(x), target, copy=True)), sample("float32"))
    assert_same(to(Foreign(x), "numpy"), sample("float32"))
    if inner == "cupy":  # whose capsule holds a huge positive stride
        y = to(Foreign(x[::-1]), target)
        assert (pointer(y) == pointer(x[::-1])) == (target == "cupy")
        if target == "cupy" or not driver.SIMULATED:
            assert_same(download(y), sample("float32")[::-1])
    with devctx.device(FAR), streams.side(inner), streams.side(target):
        out = streams.empty(target)
        streams.copy(out, to(Foreign(streams.late(inner, 7)), target))
        assert (streams.finish(out) == 7).all()
    assert driver.contexts() == [FAR]


def test_hand_overs_between_streams_leave_nothing_behind():
    with devctx.device(FAR), streams.side("cupy"):
        x = upload("cupy", sample("float32"))
        alive = weakref.ref(x)
        to(to(x, "torch"), "cupy")
        gc.collect()
        objects = len(gc.get_objects())
        for _ in range(2000):
            to(to(x, "torch"), "cupy")
        assert len(gc.get_objects()) - objects < 100
        del x
        assert alive() is None
