"""The adapters for Warp and MLX, and what they needed of the interface."""

import gc
import pathlib
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import devctx
from devctx import ExchangeError, plugin, testing, to

from ..support import driver, need
from ..support.arrays import address, assert_same, make, sample

torch = need("torch")
pytestmark = pytest.mark.isolated


def test_warp_conforms_and_a_block_does_not_start_it():
    warp = need("warp")
    with devctx.device("cpu"):
        assert warp._src.context.runtime is None
    assert testing.check_framework("warp", lambda: warp.zeros(2))


def test_warps_arrays():
    warp, x = need("warp"), sample("float32", (4, 3))
    w = to(x, "warp")
    assert isinstance(w, warp.array) and w.ptr == address(x) == address(to(w, "torch"))
    points = warp.array(x, dtype=warp.vec3, device="cpu")
    assert_same(to({"p": points}, "torch", dtype="float64")["p"], x.astype("float64"))
    assert (
        to(points, copy=True).dtype is warp.vec3
        and to(x, like=w, dtype=warp.int8).dtype is warp.int8
    )
    tracked = warp.ones(2, device="cpu", requires_grad=True)
    with pytest.raises(ExchangeError, match="detach=True"):
        to([tracked], "torch")
    assert address(to(tracked, "torch", detach=True)) == tracked.ptr
    for y, message in [(x[0, 0], "0-d"), (x + 1j, "no dtype"), (x[None, None, None], "refused")]:
        with pytest.raises(ExchangeError, match=message):
            to(y, "warp")


@pytest.mark.gpu(3)
def test_warp_follows_each_threads_gpu_block_which_starts_nothing():
    warp = need("warp")
    with devctx.device(2):
        assert not driver.started()
        assert warp.get_device() == "cuda:2"
        with ThreadPoolExecutor() as pool:
            assert pool.submit(warp.get_device).result() == "cuda:0"
        with devctx.device("cpu"):
            assert warp.zeros(2).device == "cpu"
        with warp.ScopedDevice("cpu"):
            assert warp.get_device() == "cpu"
        assert warp.get_device() == "cuda:2"
    assert warp.get_device() == "cuda:0"


def test_mlx_conforms():
    mx = need("mlx.core")
    assert testing.check_framework(mx, lambda: mx.zeros(2))


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32", "float64", "bfloat16", "complex64"])
def test_mlxs_arrays_keep_their_values(dtype):
    mx = need("mlx.core")
    for x in (sample(dtype), sample(dtype)[::-1, ::2], sample(dtype, ())):
        m = to(x, "mlx")
        assert isinstance(m, mx.array)
        assert_same(to(m.T, "torch"), x.T)
    with pytest.raises(ExchangeError, match="can only copy"):
        to(x, "mlx", copy=False)


def test_a_view_of_mlxs_is_evaluated_and_outlives_any_change():
    mx = need("mlx.core")
    m = mx.ones(2**16) * 3
    view = to(m, "numpy", copy=False)
    m += 1
    m[0] = 9
    mx.eval(m)
    del m
    gc.collect()
    mx.eval([mx.zeros(2**16) for _ in range(4)])
    assert (view == 3).all() and not view.flags.writeable
    assert to(mx.ones(2), dtype=mx.bfloat16).dtype == mx.bfloat16


def careless(**members):
    """A plug-in whose library narrows float64, and whose `wrap` does not check."""

    class Array:
        def __init__(self, data):
            self.data = data.astype("float32") if data.dtype == "float64" else data
            self.__dlpack__ = self.data.__dlpack__

    class Careless(devctx.Framework):
        api_version, name, module, kinds = 1, "careless", "json", {"cpu": "cpu"}
        owns = staticmethod(lambda cls: cls is Array)
        locate = staticmethod(lambda _: devctx.Location("cpu", 0))
        native = staticmethod(lambda _: None)
        wrap = staticmethod(lambda buffer, _: Array(numpy.from_dlpack(buffer)))
        copy = staticmethod(lambda array, _: Array(array.data.copy()))

    devctx.register(type("Careless", (Careless,), members))
    return Array


def test_a_plug_in_that_forgets_a_dtype_check_is_caught():
    careless()
    for options in ({}, {"copy": True}, {"dtype": "float64"}):
        with pytest.raises(ExchangeError, match="would turn float64"):
            to(sample("float32" if "dtype" in options else "float64"), "careless", **options)
    assert_same(
        to(to(sample("float32"), "careless"), "numpy", dtype="int8"), sample("float32").astype("i1")
    )


def test_a_cast_that_a_plug_in_leaves_to_numpy_drops_no_gradient():
    x = careless(requires_grad=lambda self, array: True)(sample("float32"))
    for dtype in ("float16", "int8"):
        with pytest.raises(ExchangeError, match="gradient"):
            to(x, dtype=dtype)


@pytest.mark.parametrize("source", ["numpy", "torch"])
@pytest.mark.parametrize("by_capsule", [False, True])
def test_the_shortcuts_of_a_plug_in_are_taken_and_may_decline(source, by_capsule):
    taken = []

    def shortcut(name, function):
        return lambda x: taken.append(name) or function(x)

    def importer(self, form):
        if form != (plugin.CAPSULE if by_capsule else source):
            return None
        return shortcut("in", lambda x: array(torch.from_dlpack(x).numpy()))

    def exporter(self, form):
        return shortcut("out", lambda x: x.data if x.data.ndim == 2 else None)

    array = careless(
        importer=importer,
        exporter=lambda self, form: exporter(self, form) if form == "numpy" else None,
        copier=lambda *_: shortcut("copy", lambda x: array(x.data.copy())),
    )
    values = sample("float32")
    there = to(make(source, values), "careless")
    assert address(to(there, "numpy")) == address(there.data) and taken == ["in", "out"]
    assert address(to(there, copy=True).data) != address(there.data) and taken[2:] == ["copy"]
    assert_same(to(array(values[0]), "numpy"), values[0])


def test_the_suite_says_how_to_declare_what_a_library_lacks():
    def wrap(buffer, _):
        buffer.shape[0]
        return array(numpy.from_dlpack(buffer).copy())

    array = careless(wrap=staticmethod(wrap))
    with pytest.raises(AssertionError, match=r"(?s)has_0d = False.*can_share = False"):
        testing.check_framework("careless")
    adapter = devctx._base.registry.registry.framework("careless")
    adapter.has_0d = adapter.can_share = False
    devctx._base.registry.registry.note_change()
    assert testing.check_framework("careless")


@pytest.mark.gpu
def test_warps_arrays_cross_on_a_gpu_in_stream_order():
    warp, streams = need("warp"), need("tests.support.streams")
    library = pathlib.Path(warp.__file__).with_name("bin") / "warp.so"
    if driver.SIMULATED and b"libcudart.so.12" not in library.read_bytes():
        pytest.skip("the simulator needs a Warp that links the CUDA runtime dynamically")
    warp.config.quiet = True  # Its greeting gives every GPU a context.
    with devctx.device(driver.FAR), streams.side("torch"):
        t = streams.late("torch", 7)
        w = devctx.to(t, "warp")
        assert w.ptr == t.data_ptr() == devctx.to(w, "cupy").data.ptr and (w.numpy() == 7).all()
        w.fill_(5)
        assert (devctx.to(w, "torch").cpu() == 5).all()
        assert devctx.to(w, copy=True).ptr != w.ptr and (devctx.to(w, "numpy") == 5).all()
        with devctx.stream() as shared:
            assert warp.get_stream().cuda_stream == shared.handle
        assert warp.get_stream().cuda_stream != shared.handle
    assert driver.contexts() == [driver.FAR]
    assert not devctx.testing.check_framework("warp", lambda: warp.zeros(2)).skipped
