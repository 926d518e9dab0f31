"""Ownership, sparse matrices, and the fast steps beside the reference, on a GPU."""

import contextlib
import gc
import itertools
import weakref

import numpy
import pytest

import devctx
from devctx import ExchangeError, to

from ..support import driver, installs, need, streams
from ..support.arrays import assert_same, dtype_of, framework_of, sample
from ..support.driver import FAR, gpu_of, pointer
from ..support.paths import ARGUMENTS, compare_paths

torch, cupy, _ = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Sparse")]
VALUES = sample("float32")
DENSE = numpy.array([[0, 1.5, 0], [2, 0, 3]], "float32")


def facts(y, x):
    """The simulator leaves a kernel's output unwritten, so those values are compared elsewhere."""
    buffer, source = (devctx.Buffer.from_dlpack(to(a, "torch", readonly=True)) for a in (y, x))
    has_values = not driver.SIMULATED or (source.c_ordered and buffer.dtype == source.dtype)
    values = to(y, "numpy").tobytes() if has_values else None
    ordinary = y.untyped_storage().resizable() if torch.is_tensor(y) and y.is_cuda else None
    if isinstance(y, numpy.ndarray):
        ordinary = y.flags.writeable, y.flags.owndata
    is_shared = buffer.pointer == source.pointer
    if framework_of(y) == "jax" and not is_shared:  # It does not show the order of its memory.
        buffer.strides = None
    return (
        type(y),
        buffer.device,
        buffer.dtype,
        buffer.shape,
        buffer.strides,
        is_shared,
        values,
        ordinary,
    )


@pytest.mark.isolated(env=installs.jax_on_gpus)
@pytest.mark.parametrize("source", ["numpy", "torch", "cupy", "numba", "jax"])
def test_the_fast_and_the_reference_path_agree(source):
    need("tests.support.gpu_jax")
    places = {
        "numpy": ["cpu"],
        "torch": ["cpu", FAR],
        "jax": ["cpu", FAR],
        "cupy": [FAR],
        "numba": [FAR],
    }
    with devctx.device(FAR):
        sources = []
        for where in places[source]:
            x = to(VALUES, "torch", device=where, copy=True)
            sources += [to(each, source, readonly=True) for each in (x, x.T, x[:, ::2])]
        ends = [{"framework": name, "device": where} for name in places for where in places[name]]
        arguments = [end | each for end, each in itertools.product(ends, ARGUMENTS[:8])]
        assert compare_paths(sources, arguments, facts) > 40 or source in ("numba", "jax")


@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize("target", ["cupy", "numba"])
def test_a_view_holds_its_memory_and_the_source_is_resizable_again_afterwards(target, side):
    upsets = [
        lambda t: setattr(t, "data", torch.empty(1)),
        lambda t: t.set_(),
        lambda t: t.resize_(10**5),
        lambda t: t.untyped_storage().resize_(0),
    ]
    gc.disable()
    with devctx.device(FAR), streams.side("torch") if side else contextlib.nullcontext():
        for upset in upsets * 2:
            t = streams.upload("torch", VALUES)
            view, second = to(t, target), to(t, target)
            del second
            with contextlib.suppress(RuntimeError):
                upset(t)
            source = weakref.ref(t)
            del t
            others = [streams.upload("torch", VALUES * 0) for _ in range(4)]
            assert source() is None and pointer(view) not in map(pointer, others)
            assert_same(streams.download(view), VALUES)
        t = streams.upload("torch", VALUES)
        view = to(t, target)
        del view, others
        t.untyped_storage().resize_(0)
        assert torch.cuda.memory_allocated() == 0


@pytest.mark.isolated(env=installs.jax_on_gpus)
@pytest.mark.parametrize("target", ["torch", "cupy", "numba"])
def test_a_view_outlives_the_deletion_of_jaxs_array(target):
    put = need("tests.support.gpu_jax").put
    x = put(VALUES, FAR)
    view = to(x, target, readonly=True)
    x.delete()
    others = [put(VALUES * 0, FAR) for _ in range(4)]
    assert pointer(view) not in map(pointer, others)
    assert_same(streams.download(view), VALUES)


@pytest.mark.parametrize("source", ["torch", "cupy", "numba"])
def test_a_copy_is_an_ordinary_array(source):
    x = to(VALUES, source, device=FAR)
    for options in ({"device": "cpu"}, {"copy": True}, {"dtype": "float64"}, {"dtype": "int8"}):
        assert to(x, "torch", **options).untyped_storage().resizable()
    assert to(x, "numpy").flags.owndata


def test_a_subclass_of_cupys_is_kept():
    x = to(VALUES, "cupy", device=FAR).view(type=type("Mine", (cupy.ndarray,), {}))
    for options in ({"copy": True}, {"dtype": "float64"}, {"dtype": "int8"}):
        assert type(to(x, **options)) is type(x)


def test_tied_weights_are_moved_once():
    weight = torch.ones(2)
    first, second = to([weight, weight.detach()], device=FAR)
    assert first is second and gpu_of(first) == FAR


def test_array_api_compats_cupy_takes_a_host_array():
    with devctx.device(FAR):
        assert gpu_of(to(VALUES, need("array_api_compat.cupy"))) == FAR


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_a_sparse_matrix_goes_round_the_frameworks(format):
    x = getattr(need("scipy.sparse"), f"{format}_matrix")(DENSE)
    c = to({"x": x}, device=FAR)["x"]
    assert type(c) is getattr(need("cupyx.scipy.sparse"), f"{format}_matrix")
    assert gpu_of(c.data) == FAR and devctx.device_of(c) is devctx.device(FAR)
    back = to(c, device="cpu")
    assert type(back) is type(x) and back.toarray().tolist() == DENSE.tolist()
    t = to(x, "torch", device=FAR)
    assert t.layout == getattr(torch, f"sparse_{format}") and t.device.index == FAR
    from_torch = to(t, "cupy"), to(to(c, "torch", device="cpu"), "cupy", device=FAR)
    for y in from_torch if format != "coo" else ():
        assert "_has_canonical_format" not in vars(y)  # torch's indices may be out of order.
        y.has_canonical_format = True  # To find that out takes a kernel.
    for y in (t, *from_torch):
        assert to(y, "numpy").toarray().tolist() == DENSE.tolist()
    shared = to(c, "torch")
    assert pointer(shared._values() if format == "coo" else shared.values()) == pointer(c.data)
    assert dtype_of(to(x, device=FAR, dtype="float64")) == "float64"
    with pytest.raises(ExchangeError, match="no matrices of int32"):
        to(x, device=FAR, dtype="int32")
    assert driver.contexts() == [FAR]


@pytest.mark.gpu(3)
def test_a_sparse_matrix_moves_between_gpus():
    moved = to(to(need("scipy.sparse").csr_array(DENSE), device=1), device=2)
    assert gpu_of(moved.indices) == 2 and to(moved, "numpy").toarray().tolist() == DENSE.tolist()
    assert driver.contexts() == [1, 2]


@pytest.mark.gpu(2)
def test_a_copy_between_gpus_keeps_the_order_of_the_axes():
    host = torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    moved = to(to(host, device=0), device=1)
    assert moved.stride() == host.stride() and torch.equal(moved.cpu(), host)
