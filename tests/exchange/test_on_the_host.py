"""`to` on the host: refusals, peers, containers, lifetimes and the fast paths."""

import collections.abc
import gc
import itertools
import sys
import tracemalloc
import weakref

import numpy
import pytest

import devctx
from devctx import ExchangeError, to
from devctx._exchange import transfer

from ..support import arrays, eventually, need, paddle_or_none
from ..support.arrays import HOST_FRAMEWORKS, address, assert_same, make, sample

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
pyarrow, pydlpack, strict = need("pyarrow"), need("dlpack"), need("array_api_strict")
PAIRS = list(itertools.permutations(HOST_FRAMEWORKS, 2))


def deleted():
    x = jax.numpy.ones(3)
    x.delete()
    return x


def freed():
    x = torch.ones(3)
    x.untyped_storage().resize_(0)
    return x


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


REFUSED = {
    "masked": (lambda: numpy.ma.masked_array([1.0, 2], [0, 1], "f"), "mask.*filled"),
    "object": (lambda: numpy.array([object()]), "dtype object.*Cast"),
    "text": (lambda: numpy.array(["a"]), "dtype str.*Cast"),
    "dates": (lambda: numpy.zeros(2, "M8[s]"), "dtype datetime64.*Cast"),
    "records": (lambda: numpy.zeros(2, "f,f"), "dtype void.*Cast"),
    "torch 3-d sparse": (lambda: torch.ones(2, 2, 2).to_sparse(), "sparse.*to_dense"),
    "torch bsr": (lambda: torch.eye(2).to_sparse_bsr((1, 1)), "sparse.*to_dense"),
    "torch mkldnn": (lambda: torch.eye(2).to_mkldnn(), "opaque.*to_dense"),
    "torch nested": (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "pad"),
    "torch masked": (lambda: torch.masked.masked_tensor(torch.ones(1), torch.ones(1) > 0), "mask"),
    "torch meta": (lambda: torch.ones(2, device="meta"), "no data"),
    "torch fake": (fake, "plain tensor"),
    "torch freed": (freed, "freed"),
    "torch grad": (lambda: torch.ones(2, requires_grad=True), "detach=True"),
    "torch bits": (lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits8), "bits8.*Cast"),
    "paddle sparse": (lambda: paddle.eye(2).to_sparse_coo(2), "sparse.*to_dense"),
    "paddle grad": (lambda: paddle.to_tensor([1.0], stop_gradient=False), "detach=True"),
    "jax key": (lambda: jax.random.key(0), "key_data"),
    "jax deleted": (deleted, "deleted"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", HOST_FRAMEWORKS)
@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_represented_is_refused_with_the_remedy(case, target):
    factory, message = REFUSED[case]
    x = factory()
    own = case.split()[0] if " " in case else "numpy"
    if own == target:
        assert to(x, target) is x
        return
    for copy in (None, True):
        with pytest.raises(ExchangeError, match=message):
            to(x, target, copy=copy)


@pytest.mark.parametrize("source", ["numpy", "torch", "paddle"])
@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
def test_64_bits_are_not_narrowed_for_jax(source, dtype):
    with pytest.raises(ExchangeError, match=r"jax_enable_x64.*cast"):
        to(make(source, sample(dtype)), "jax")


def test_gradients_are_never_dropped_silently():
    t = torch.ones(2, requires_grad=True)
    with pytest.raises(ExchangeError, match="requires gradients"):
        to(t, "numpy")
    assert address(to(t, "numpy", detach=True)) == t.data_ptr()
    assert not to(t, "torch", detach=True).requires_grad
    assert to(t, copy=True).grad_fn is not None
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))
        for target in ("numpy", "jax"):
            with pytest.raises(ExchangeError, match="requires gradients"):
                to(dual, target)


def test_traced_arrays_are_refused():
    with pytest.raises(ExchangeError, match=r"traced.*bridge"):
        jax.jit(lambda x: to(x, "torch"))(jax.numpy.ones(2))
    for target in ("numpy", "jax"):
        with pytest.raises(ExchangeError, match="no memory of its own"):
            torch.vmap(lambda x, target=target: to(x, target))(torch.ones(2, 2))


def test_a_constant_can_be_converted_while_jax_traces():
    values = sample("float32")
    assert_same(jax.jit(lambda x: x + to(values[::-1], "jax"))(0.0), values[::-1])


def test_framework_device_and_like():
    x = sample("float32")
    assert type(to(x, torch)) is type(to(x, " Torch ")) is torch.Tensor
    assert to(x) is to(x, "numpy", device="cpu:1") is x
    there = to(x, jax.numpy, device="cpu:1", readonly=True)
    assert there.devices() == to(x[::-1], like=there).devices() == {jax.devices("cpu")[1]}
    assert devctx.device_of(there) is devctx.device("cpu:1")
    assert address(to(there, "torch", readonly=True)) == address(there) == address(x)
    assert to(there, device="cpu").devices() == {jax.devices("cpu")[0]}
    assert to(x, "torch", device="meta").is_meta
    with devctx.device("meta"):
        assert to(x[::-1], "torch").is_cpu and to(x[:0], "torch").is_cpu
    with devctx.device("cpu:1"):
        assert devctx.device_of(to(x, "jax")) is devctx.device_of(to(x[::2], "jax"))
        assert devctx.device_of(to(x, "jax")) is devctx.device("cpu")


def test_a_sharded_array_is_gathered():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
    x = jax.device_put(sample("float32"), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("i")))
    for target in ("numpy", "torch"):
        assert_same(to(x, target), sample("float32"))
    assert to(x, "jax") is x and to(x, copy=True).sharding == x.sharding
    for attempt in (lambda: to(x, "numpy", copy=False), lambda: devctx.device_of(x)):
        with pytest.raises(ExchangeError, match="several devices"):
            attempt()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: to(3.0, "torch"), TypeError, "not 3.0"),
        (lambda x: to("text", "torch"), TypeError, "not 'text'"),
        (lambda x: to({1}, "torch"), TypeError, "type set"),
        (lambda x: to(x, "troch"), ValueError, "Did you mean 'torch'"),
        (lambda x: to(x, ["torch"]), TypeError, "name or module"),
        (lambda x: to(x, "torch", copy=0), TypeError, "copy is True, False or None"),
        (lambda x: to(x, "torch", like=x), TypeError, "like="),
        (lambda x: to(x, like=[x]), TypeError, "like="),
        (lambda x: to(x, device="meta"), ExchangeError, "numpy arrays cannot live on meta"),
        (lambda x: to(x, "torch", device="meta", copy=False), ExchangeError, "has to move"),
        (lambda x: to(x, "torch", device="cuda:99"), devctx.DeviceUnavailableError, "cuda:99"),
        (lambda x: to(x, "torch", device="cdua"), devctx.InvalidDeviceError, "cdua"),
        (lambda x: devctx.device_of(["label"]), TypeError, "takes an array"),
        (lambda x: to(x, "cpu"), ValueError, "device='cpu'"),
        (lambda x: to(x, "cuda:1"), ValueError, "device='cuda:1'"),
        (lambda x: to(x, dtype="flaot32"), ValueError, "Did you mean 'float32'"),
        (lambda x: to(x, dtype="float"), ValueError, "with its width"),
        (lambda x: to(x, dtype=["int32"]), TypeError, "dtype is a name"),
        (lambda x: to(x, dtype=x), TypeError, "dtype is a name"),
        (lambda x: to(x, dtype=3), TypeError, "dtype is a name"),
        (lambda x: to(x, dtype="int32", copy=False), ExchangeError, "has to be cast"),
        (lambda x: (to(x, "torch", copy=False), to(x, "torch", copy=0)), TypeError, "copy is"),
        (lambda x: (to(x, "torch"), to(x, "torch", like=3)), TypeError, "like="),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(sample("float32"))


class Legacy:
    """A producer from before DLPack 1, with no more than the protocol's first method."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


PEERS = {
    "pydlpack": pydlpack.asdlpack,
    "pyarrow": pyarrow.array,
    "array-api-strict": strict.asarray,
    "legacy": Legacy,
}


@pytest.mark.parametrize("target", HOST_FRAMEWORKS)
@pytest.mark.parametrize("peer", PEERS)
def test_independent_producers(peer, target):
    x = sample("float32", (16,))
    produce = PEERS[peer]  # afresh each time: pydlpack's objects can be exported only once
    shared = to(produce(x), target, readonly=True, copy=False)
    assert address(shared) == address(x)
    copied = to(produce(x), target, copy=True)
    assert address(copied) != address(x)
    assert_same(shared, x), assert_same(copied, x)
    if peer != "pyarrow":
        assert_same(to(produce(x[::-1]), target), x[::-1])
        assert address(to(produce(x), target, copy=False)) == address(x)
        is_known = target == "numpy" or (peer == "array-api-strict" and target != "jax")
        assert (address(to(produce(x), target)) == address(x)) == is_known


def test_an_older_producers_memory_is_read_only_in_numpy():
    assert devctx.device_of(Legacy(sample("float32"))) is devctx.device("cpu")
    view = to(pydlpack.asdlpack(b"immutable"), "numpy")
    assert view.tobytes() == b"immutable" and not view.flags.writeable


@pytest.mark.parametrize("target", ["torch", "paddle"])
@pytest.mark.parametrize("peer", ["pyarrow", "array-api-strict"])
def test_a_producers_read_only_flag_is_obeyed(peer, target):
    x = sample("float32", (16,))
    x.flags.writeable = False
    if peer == "pyarrow" and "max_version" not in pyarrow.Array.__dlpack__.__doc__:
        pytest.skip("this pyarrow has the older protocol, with no such flag")
    assert address(to(PEERS[peer](x), target)) != address(x)
    assert not to(PEERS[peer](x), "numpy").flags.writeable


@pytest.mark.parametrize("source", ["torch", "jax", "paddle"])
def test_independent_consumers(source):
    x = make(source, sample("float32"))
    assert address(numpy.from_dlpack(strict.from_dlpack(to(x, "numpy")))) == address(x)
    described = pydlpack.todict(to(sample("float32"), source).__dlpack__())["dl_tensor"]
    assert tuple(described["shape"]) == (4, 6)


def test_a_producer_that_refuses_or_lies():
    with pytest.raises(ExchangeError, match="null"):
        to(pyarrow.array([1.0, None]), "torch")
    liar = type("Liar", (), {"__dlpack__": lambda self, **_: "capsule"})()
    with pytest.raises(ExchangeError, match="not an unused DLPack capsule"):
        to(liar, "torch")


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_the_source_lives_exactly_as_long_as_its_views(first, second, layout):
    if layout == "transposed" and "jax" in (first, second) and not arrays.jax_takes_transposes():
        pytest.skip("this JAX gets a copy")
    x = sample("float32")
    alive = weakref.ref(x.base)
    view = to(x.T if layout == "transposed" else x, first, readonly=True)
    view = to(view, second, readonly=True, copy=False)
    del x
    gc.collect()
    assert alive() is not None
    assert_same(view, sample("float32").T if layout == "transposed" else sample("float32"))
    del view
    assert eventually(lambda: alive() is None)


@pytest.mark.isolated
@pytest.mark.parametrize("through", ["numpy", "torch", "jax"])
def test_paddle_lets_go_after_any_number_of_round_trips(through):
    import signal

    signal.alarm(60)  # A deleter that is entered from itself would hang.
    for x in (sample("float32"), sample("float32").T, sample("uint16"), sample("bfloat16", ())):
        expected, alive = x.copy(), weakref.ref(x.base)
        p = to(to(x, "paddle"), copy=x.ndim == 0 or None)
        for _ in range(5):
            p = to(to(p, through), "paddle", readonly=True)
        assert_same(to(p, "numpy"), expected)
        del p
    del x
    assert eventually(lambda: alive() is None)


def resident_bytes():
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


@pytest.mark.isolated
def test_a_hundred_thousand_hand_overs_do_not_grow_memory():
    frameworks = arrays.INSTALLED_HOST_FRAMEWORKS
    sources = [make(name, sample("float32")) for name in frameworks]
    sources += [sample("float32")[::-1], sample("bfloat16"), Legacy(sample("int64"))]
    cases = list(itertools.product(sources, frameworks, (None, False, True)))

    def run(count):
        failures = 0
        for x, target, copy in cases * (count // len(cases) + 1):
            try:
                to(x, target, copy=copy)
            except ExchangeError:
                failures += 1
        gc.collect()
        return failures, resident_bytes(), list(map(sys.getrefcount, sources))

    _, before, references = run(4_000)
    failures, after, references_after = run(100_000)
    assert failures > 5000
    assert after - before < 2**20  # a leak of one capsule each would be ten times this
    assert references_after == references


@pytest.mark.isolated
@pytest.mark.parametrize("target", ["torch", "jax", "paddle"])
def test_sharing_a_gigabyte_touches_none_of_it(target):
    import mmap

    to(to(sample("float32").T, target), "numpy")
    untouched = mmap.mmap(-1, 2**30)
    x = numpy.frombuffer(untouched, "f").reshape(2**14, 2**14)
    before = resident_bytes()
    tracemalloc.start()
    for layout in (x, x.T) if arrays.jax_takes_transposes() else (x,):
        assert address(to(to(layout, target, copy=False), "numpy")) == address(x)
    assert tracemalloc.get_traced_memory()[1] < 2**16
    assert resident_bytes() - before < 2**22


@pytest.mark.parametrize("dtype", ["float32", "complex64", "uint16"])
@pytest.mark.parametrize(("source", "target"), [("numpy", "torch"), ("torch", "numpy")])
def test_every_argument_keeps_to_the_fast_path(source, target, dtype, monkeypatch):
    x, like = make(source, sample(dtype)), make(target, sample(dtype))
    monkeypatch.delattr(transfer, "current_for")
    same = [{"device": "cpu"}, {"copy": False}, {"dtype": dtype}, {"detach": True}]
    for options in [{}, *same, {"readonly": True}, {"non_blocking": True}]:
        assert address(to(x, target, **options)) == address(x)
    assert address(to(x, like=like)) == address(to({"a": [x]}, target)["a"][0]) == address(x)
    monkeypatch.undo()
    copied = to(x, target, copy=True)
    assert address(copied) != address(x)
    assert_same(copied, sample(dtype))


def test_a_route_that_is_known_still_checks_each_array():
    plain, like = sample("complex128"), torch.ones(1)
    odd = [arrays.aligned(plain, 8), plain[::-1], numpy.broadcast_to(plain, (4, 6))]
    for options in ({"like": like}, {"framework": "torch"}, {"framework": "torch", "copy": True}):
        for x in odd:
            to(plain, **options)
            y = to(x, **options)
            assert address(y) != address(x) and not y.data_ptr() % 16
            assert_same(y, x)
        with pytest.raises(ExchangeError, match="mask"):
            to(numpy.ma.array(plain), **options)


def test_a_buffer_keeps_read_only_memory_so():
    x = numpy.zeros(3)
    x.flags.writeable = False
    buffer = devctx.Buffer.from_dlpack(x)
    to(buffer, "torch")[0] = 9
    assert not x.any() and not numpy.from_dlpack(buffer).flags.writeable
    assert address(to(buffer, "torch", readonly=True)) == address(x)
    with pytest.raises(BufferError, match="read-only"):
        buffer.__dlpack__()
    assert torch.from_dlpack(buffer.__dlpack__(copy=True)).data_ptr() != address(x)


def test_a_buffer_honours_copy_stream_and_device():
    x = numpy.arange(3.0)
    buffer = devctx.Buffer(address(x), (3,), None, "float64", owner=x)
    copied = numpy.from_dlpack(buffer, copy=True)
    assert copied.tolist() == [0, 1, 2] and not numpy.shares_memory(copied, x)
    assert numpy.shares_memory(numpy.from_dlpack(buffer, device="cpu", copy=False), x)
    for options in ({"dl_device": (2, 0)}, {"dl_device": (2, 0), "copy": False}, {"stream": 5}):
        with pytest.raises(BufferError):
            buffer.__dlpack__(**options)


@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
def test_an_array_over_a_mesh_is_gathered(target):
    values, mesh = sample("float32"), jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu"))
    x = jax.device_put(values, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    arrays.assert_same(to(x, target, device="cpu"), values)
    with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh:
        arrays.assert_same(to(x, target), values)


def test_the_offset_of_a_metal_array_is_kept_apart_from_its_handle():
    from devctx._base import dlpack

    x = sample("float32")
    capsule, metal = x.__dlpack__(), 8
    described, _ = dlpack.read(capsule)
    described.device_type, described.data, described.byte_offset = metal, 4096, 16
    producer = type("Producer", (), {"__dlpack__": lambda self, **_: capsule})()
    passed_on = devctx.Buffer.from_dlpack(producer).capsule()
    found, _ = dlpack.read(passed_on)
    assert (found.device_type, found.data, found.byte_offset) == (metal, 4096, 16)


@pytest.mark.parametrize("source", ["torch", "paddle"])
@pytest.mark.parametrize("target", ["numpy", "jax", "xp"])
def test_with_gradient_mode_off_a_tensor_needs_no_detach(source, target):
    module, x = need(source), make(source, sample("float32"))
    x.requires_grad = True
    x.stop_gradient = False
    for _ in range(2):
        with module.no_grad():
            assert_same(to(x, target), sample("float32"))
        with pytest.raises(ExchangeError, match="detach=True"):
            to(x, target)


def test_a_tangent_is_not_dropped_with_gradient_mode_off():
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(ExchangeError, match="detach"):
        to(forward_ad.make_dual(torch.ones(1), torch.ones(1)), "numpy")


@pytest.mark.parametrize("numbers", [[1.0, 2.0], (1, 2), [[1, 2], [3, True]], [1j]])
def test_a_list_of_numbers_is_refused_by_itself_and_is_a_label_in_a_container(numbers):
    for options in ({"framework": "torch"}, {"dtype": "float32"}, {"like": torch.ones(1)}):
        with pytest.raises(TypeError, match=r"numpy\.asarray"):
            to(numbers, **options)
        assert to({"sizes": numbers}, **options)["sizes"] is numbers
    assert to(numbers, device="cpu") is numbers and to([], "torch") == []


def test_a_label_whose_look_ups_raise_passes():
    class Settings:
        def __getattr__(self, name):
            raise KeyError(name)

    label = Settings()
    for options in ({"framework": "numpy"}, {"device": "meta"}):
        assert to([torch.ones(1), label], **options)[1] is label
    assert devctx.device_of([torch.ones(1), label]) == "cpu"


def test_a_mapping_that_wraps_a_cycle_anew_at_each_look_up_is_refused():
    class View(collections.abc.Mapping):
        def __init__(self, data):
            self.data = data

        def __getitem__(self, key):
            return View(self.data[key])

        def __iter__(self):
            return iter(self.data)

        def __len__(self):
            return len(self.data)

    cycle = {}
    cycle["self"] = cycle
    with pytest.raises(ExchangeError, match="nested more than"):
        to({"settings": View(cycle)}, "numpy")


def test_an_image_stays_an_image_when_only_the_host_is_asked_for():
    image = need("PIL.Image").new("L", (2, 2))
    assert to({"image": image}, device="cpu")["image"] is image
    assert to({"image": image}, "torch")["image"].shape == (2, 2)


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_narrow_dtypes_are_copied_between_numpy_and_jax(dtype):
    if not hasattr(jax.numpy, dtype):
        pytest.skip(f"this JAX has no {dtype}")
    x = numpy.array([1, 2, 3]).astype(getattr(jax.numpy, dtype))
    there = to(x, "jax")
    back = to(there, "numpy")
    assert there.dtype == back.dtype == x.dtype and back.tolist() == [1, 2, 3]
    with pytest.raises(ExchangeError, match="DLPack"):
        to(there, "torch")
    for target, options in (("jax", {"copy": False}), ("torch", {})):
        with pytest.raises(ExchangeError, match=dtype):
            to(x, target, **options)


@pytest.mark.isolated
def test_a_module_with_from_dlpack_is_a_target_by_its_name_too():
    made = to(numpy.ones(2), "array_api_strict")
    strict = need("array_api_strict")
    assert made.__array_namespace__() is strict
    assert devctx.device("cpu").supports(strict) and not devctx.device("meta").supports(strict)
    other = strict.asarray([1], device=strict.Device("device1"))
    assert to(numpy.ones(2), like=other).device == other.device
