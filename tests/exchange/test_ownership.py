"""Who owns memory after a hand-over, and that a fast step gives what the reference gives."""

import contextlib
import gc
import itertools
import mmap
import random
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest

import devctx
from devctx import ExchangeError, to

from ..support import arrays, need, paddle_or_none
from ..support.arrays import HOST_FRAMEWORKS, address, assert_same, make, read, sample
from ..support.paths import ARGUMENTS, compare_paths
from .test_matrix import layouts, x64  # noqa: F401
from .test_on_the_host import Legacy

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
PAIRS = list(itertools.product(HOST_FRAMEWORKS, repeat=2))
CROSSINGS = list(itertools.permutations(HOST_FRAMEWORKS, 2))


def facts(y, x):
    values = read(y)
    if isinstance(y, numpy.ndarray):
        own = y.strides, y.flags.writeable, y.flags.owndata
    elif torch.is_tensor(y):
        own = y.stride(), y.untyped_storage().resizable()
    else:
        own = getattr(y, "strides", None)
    if min(values.shape, default=2) < 2:  # The stride of such an axis means nothing.
        own = None
    is_shared = values.size and address(y) == address(x)
    return type(y), values.dtype, values.shape, values.tobytes(), is_shared, own


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_the_fast_and_the_reference_path_agree(source, target):
    cases = []
    for dtype in ("float32", "int16", "complex64", "bfloat16", "float64"):
        cases += [x for name, x, _ in layouts(source, dtype) if name != "zero"]
    fast_calls = compare_paths(cases, [{"framework": target, **each} for each in ARGUMENTS], facts)
    # An earlier JAX cannot be told not to copy, so nothing stands in for the steps into it.
    assert fast_calls > 20 or {source, target} - {"numpy", "torch"}


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_no_call_keeps_a_source_or_a_result_even_when_it_raises(source, target):
    choose, outcomes = random.Random(0).choice, set()
    gc.disable()
    try:
        for options in ARGUMENTS * 2:
            x = make(source, sample(choose(["float32", "int32", "complex64"])))
            x = choose([x, x, x[:, ::2]])
            given = choose([x, [x], {"a": (x, "label")}, [x, numpy.ma.array([1.0])]])
            references = [weakref.ref(x)]
            try:
                result = to(given, target, **options)
                references.append(weakref.ref(jax.tree.leaves(result)[0]))
                outcomes.add("returns")
                del result
            except ExchangeError:
                outcomes.add("raises")
            del x, given
            jax.numpy.zeros(1).block_until_ready()  # JAX lets go of a source at its next call.
            assert not any(each() is not None for each in references), options
    finally:
        gc.enable()
    assert outcomes == {"returns", "raises"}


def halve(t):
    module = torch.nn.Module()
    module.register_parameter("weight", t)
    module.half()


CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # An older torch has to refuse.
FIXED, UNSHARED = "not resizable", None if CAN_SWAP else "would free"
#: What frees or replaces an array's memory, with the words of its refusal if it has to refuse.
UPSETS = {
    "torch": [
        (lambda t: setattr(t, "data", torch.zeros(1)), None),
        (lambda t: t.set_(), None),
        (lambda t: t.resize_(10 * t.numel()), FIXED),
        (lambda t: t.untyped_storage().resize_(0), FIXED),
        (
            lambda t: torch.add(t.repeat(10), 1, out=t.resize_(0)),
            FIXED,
        ),
        (lambda t: torch.utils.swap_tensors(t, torch.nn.Parameter(torch.zeros(1), False)), None),
        (halve, None),
        (lambda t: t.share_memory_(), UNSHARED),
        (lambda t: ForkingPickler.dumps(t), UNSHARED),
    ],
    "numpy": [(id, None)],  # A call would add a reference, at which `resize` always refuses.
    "jax": [
        (lambda x: x.delete(), None),
        (lambda x: jax.jit(lambda x: x * 0, donate_argnums=0)(x), None),
    ],
    "paddle": [
        (lambda p: p._clear_data(), None),
        (lambda p: setattr(p, "data", paddle.zeros([1])), None),
        (lambda p: p.resize_([10 * p.size]), None),
    ],
}


@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
@pytest.mark.isolated
def test_the_memory_from_before_share_memory_lives_as_long_as_its_views(strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    block = numpy.arange(4.0)
    t, old = torch.from_numpy(block), weakref.ref(block)
    del block
    views = [to(t, "numpy"), to(t[1:], "numpy")]
    if CAN_SWAP:
        t.share_memory_()[0] = 7
        assert t.is_shared() and t.tolist() == [7, 1, 2, 3] and views[0][0] == 0
        assert to(t, "numpy").ctypes.data == t.share_memory_().data_ptr()
    else:
        with pytest.raises(devctx.ExchangeError, match="shared memory"):
            t.share_memory_()
    del views[0]
    assert old() is not None and views[0].tolist() == [1, 2, 3]
    del views
    assert t.share_memory_().is_shared() and old() is None


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.isolated
def test_a_view_of_shared_memory_outlives_a_move_by_the_other_strategy(order):
    first, *others = sorted(torch.multiprocessing.get_all_sharing_strategies())[::order]
    torch.multiprocessing.set_sharing_strategy(first)
    t = torch.ones(1 << 18).share_memory_()
    view = to(t, "numpy")
    assert t.share_memory_().data_ptr() == view.ctypes.data
    for other in others:
        torch.multiprocessing.set_sharing_strategy(other)
        if CAN_SWAP:
            assert t.share_memory_().data_ptr() != view.ctypes.data
        else:
            with pytest.raises(ExchangeError, match="would free"):
                t.share_memory_()
    others = [torch.zeros(1 << 18).share_memory_() for _ in range(4)]
    assert view.all() and t.all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.isolated
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("source", "target"), CROSSINGS)
def test_a_view_outlives_whatever_frees_or_replaces_its_sources_memory(source, target, dtype):
    values = (numpy.arange(2**18) % 100).astype(dtype)
    for upset, refusal in UPSETS[source] * 2:
        x = to(values, source, copy=True)
        if source == "paddle":
            x = x.clone()
        elif source == "torch":
            x = torch.nn.Parameter(x, requires_grad=False)
        view = to(x, target, readonly=True)
        assert address(view) == address(x) or (source, target) == ("numpy", "jax")
        is_refused = refusal and address(view) == address(x)
        with pytest.raises(Exception, match=refusal) if is_refused else contextlib.nullcontext():
            upset(x)
        del x
        others = [to(numpy.full_like(values, 7), source, copy=True) for _ in range(4)]
        assert_same(view, values)
        del others


@pytest.mark.parametrize("source", ["numpy", "torch", "paddle"])
def test_jax_never_sees_a_later_write(source):
    x, total = make(source, sample("float32", (512, 512))), jax.jit(lambda x: (x @ x.T)[0, 0])
    found = []
    for k in range(5):
        x[:] = k
        found.append(total(to(x, "jax")))
    assert [float(each) for each in found] == [512 * k * k for k in range(5)]


def test_read_only_memory_is_copied_for_jax_since_it_may_have_a_writable_view():
    block = numpy.zeros(1 << 10, "u1")
    writable = block[-block.ctypes.data % 64 :]
    block.flags.writeable = False
    x = block[-block.ctypes.data % 64 :]
    found = to(x, "jax")
    writable[:] = 7
    assert not found.any() and address(to(x, "jax", readonly=True)) == address(x)


@pytest.mark.isolated
@pytest.mark.parametrize("target", ["torch", "paddle"])
def test_memory_of_unknown_writability_is_copied_for_a_writer(target):
    pages = mmap.mmap(-1, 4096, access=mmap.ACCESS_READ)
    start = address(numpy.frombuffer(pages, "f"))
    buffer = devctx.Buffer(start, (8,), None, "float32", owner=pages)
    y = to(Legacy(buffer), target)
    y[0] = 1
    assert address(y) != start
    for promise in ({"copy": False}, {"readonly": True}):
        assert address(to(Legacy(buffer), target, **promise)) == start


@pytest.mark.parametrize("source", HOST_FRAMEWORKS)
def test_a_copy_is_an_ordinary_array(source):
    cases = itertools.product(layouts(source, "float32"), ARGUMENTS)
    for (name, x, _), options in cases:
        if name in ("empty", "zero", "subclass") or options.get("copy") is False:
            continue
        t, n = (to(x, target, **options) for target in ("torch", "numpy"))
        if address(t) != address(x):
            assert t.untyped_storage().nbytes() == t.nbytes
            torch.ones(100, dtype=t.dtype, out=t.resize_(0))
        if address(n) != address(x):
            assert n.flags.forc and n.flags.owndata and n.flags.writeable, (name, options)


def test_a_copy_leaves_its_source_as_it_was():
    t = torch.ones(2)
    for target in arrays.INSTALLED_HOST_FRAMEWORKS:
        to(t, target, copy=True), to(t, target, dtype="float16"), to(t, target, dtype="int8")
    to(t, "jax")
    assert t.resize_(100).shape == (100,)


def test_a_foreign_source_with_gradients_is_refused():
    class Tracked(Legacy):
        requires_grad = True

    class Column:
        requires_grad = True
        __array__ = staticmethod(lambda **_: numpy.ones(2, "f"))

    for x in (Tracked(numpy.ones(2, "f")), Column()):
        for given, options in itertools.product((x, [x]), ({}, {"dtype": "float16"})):
            with pytest.raises(ExchangeError, match="detach=True"):
                to(given, "torch", **options)
        assert to(x, "torch", detach=True).tolist() == [1, 1]


@pytest.mark.parametrize("target", [x for x in HOST_FRAMEWORKS if x != "numpy"])
def test_numpys_resize_refuses_only_while_a_view_lives(target):
    x = numpy.zeros(1 << 18, "f")
    view = to(x[-x.ctypes.data % 64 // 4 :], target, copy=False)
    with pytest.raises(ValueError, match="cannot resize"):
        x.resize(1 << 20)
    del view
    gc.collect()
    x.resize(1 << 20)
