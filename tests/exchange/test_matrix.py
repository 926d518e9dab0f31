"""Every ordered pair of host frameworks, by dtype, layout and ``copy``."""

import itertools

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devctx

from ..support import arrays, need, paddle_or_none
from ..support.arrays import HOST_FRAMEWORKS, address, assert_same, make, sample

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
PAIRS = list(itertools.product(HOST_FRAMEWORKS, repeat=2))


class NumpySubclass(numpy.ndarray):
    pass


class TorchSubclass(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def layouts(source, dtype):
    """Each layout that the framework can have: its name, an array, and the right values."""
    values = sample(dtype)
    x = make(source, values.copy() if source == "jax" else sample(dtype))
    yield "contiguous", x, values
    yield "0-d", make(source, sample(dtype, ())), sample(dtype, ())
    yield "empty", make(source, sample(dtype, (0, 3))), values[:0, :3]
    if source == "jax":
        if dtype in arrays.STANDARD and arrays.jax_takes_transposes():
            yield "transposed", jax.numpy.from_dlpack(sample(dtype).T), values.T
        return
    if source == "paddle" and (
        dtype.startswith("float8") or dtype in ("uint16", "uint32", "uint64")
    ):
        return  # it has no kernels to make views of these with
    yield "transposed", x.T, values.T
    yield "stepped", x[:, ::2], values[:, ::2]
    yield "offset", x.reshape([24])[1:], values.reshape(24)[1:]
    repeated = numpy.broadcast_to(values[:1], (3, 6))
    if source == "numpy":
        yield "broadcast", numpy.broadcast_to(x[:1], (3, 6)), repeated
        yield "read-only", numpy.broadcast_to(x, x.shape), values
        yield "subclass", x.view(NumpySubclass), values
        yield "new axis", x[None, ::-1][:, ::-1], values[None]
        if values.itemsize > 1:
            yield "unaligned", arrays.aligned(values, 1), values
            record = numpy.zeros(24, [("a", dtype), ("b", "u1")])
            record["a"] = values.reshape(24)
            yield "field", record["a"], values.reshape(24)
            if dtype in arrays.STANDARD:
                yield "big-endian", values.astype(values.dtype.newbyteorder(">")), values
    else:
        yield "broadcast", x[:1].as_strided([3, 6], [0, 1]), repeated
    if source != "torch":
        yield "reversed", x[::-1], values[::-1]
        return
    yield "subclass", x.as_subclass(TorchSubclass), values
    if "float" in dtype:
        yield "parameter", torch.nn.Parameter(x, requires_grad=False), values
    if "complex" in dtype:
        yield "conjugate", x.conj(), values.conj()
        yield "negated", x.conj().imag, -values.imag
    if dtype == "float32":
        yield "negated", torch._neg_view(x), -values
        yield "zero", torch._efficientzerotensor((4, 6)), values * 0


def can_share(source, target, layout):
    """The specification, written from each framework's limits."""
    if source == target or layout == "empty":
        return True
    if layout in ("big-endian", "conjugate", "negated", "zero"):
        return False
    if target == "numpy":
        return True
    if layout in ("reversed", "unaligned", "field"):
        return False
    if (target, layout) == ("jax", "transposed"):
        return arrays.jax_takes_transposes()
    if target == "jax":
        return layout not in ("stepped", "broadcast", "offset")
    read_only = (
        source == "jax" or layout == "read-only" or (source, layout) == ("numpy", "broadcast")
    )
    return not read_only


@pytest.mark.parametrize("dtype", arrays.STANDARD + arrays.EXOTIC)
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_matrix(source, target, dtype):
    if not (arrays.has_dtype(source, dtype) and arrays.has_dtype(target, dtype)):
        if arrays.has_dtype(source, dtype):
            with pytest.raises(devctx.ExchangeError, match=f"no dtype {dtype}. Cast"):
                devctx.to(make(source, sample(dtype)), target)
        else:
            assert not hasattr(paddle, dtype)
        return
    for (layout, x, expected), copy in itertools.product(
        layouts(source, dtype), (None, False, True)
    ):
        print(layout, copy)
        shares = can_share(source, target, layout)
        if copy is False and not shares:
            with pytest.raises(devctx.ExchangeError, match=r"because .* Pass copy=None"):
                devctx.to(x, target, copy=False)
            continue
        y = devctx.to(x, target, copy=copy)
        if source == target and not copy:
            assert y is x
            continue
        assert arrays.framework_of(y) == target
        if (layout, target) == ("big-endian", "numpy"):
            y = y.astype(dtype)
        assert_same(y, expected)
        if expected.size and layout != "zero":
            is_shared = copy is False or (copy is None and target != "jax")
            assert (address(y) == address(x)) == (shares and is_shared)
        if target == "numpy" and expected.size and source != target:
            assert y.flags.writeable == (source != "jax" or bool(copy))


@pytest.mark.parametrize("source", ["numpy", "jax"])
@pytest.mark.parametrize("target", ["torch", "paddle"])
def test_read_only_memory_is_not_written_through(source, target):
    x = make(source, sample("float32"))
    if source == "numpy":
        x.flags.writeable = False
    devctx.to(x, target)[:] = 0
    assert_same(x, sample("float32"))
    assert address(devctx.to(x, target, readonly=True, copy=False)) == address(x)


@st.composite
def views(draw):
    """Any shape, with any strides, anywhere in a block of memory."""
    dtype = draw(st.sampled_from(["uint8", "int16", "float32", "float64", "complex64", "bfloat16"]))
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    block = sample(dtype if dtype != "uint8" else "int16", (1000,)).astype(dtype)
    steps = [draw(st.integers(-20, 20)) * block.itemsize for _ in shape]
    start = draw(st.sampled_from([320, 321, 384]))
    writable = draw(st.booleans())
    return numpy.lib.stride_tricks.as_strided(
        arrays.bits(arrays.aligned(block))[start:], shape, steps, writeable=writable
    ).view(dtype)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    views(), st.permutations(arrays.INSTALLED_HOST_FRAMEWORKS), st.sampled_from([None, False, True])
)
def test_any_strides_survive_any_chain_of_frameworks(x, chain, copy):
    expected, y = x.copy(), x
    for target in chain:
        try:
            earlier, y = y, devctx.to(y, target, copy=copy)
        except devctx.ExchangeError:
            assert copy is False
            continue
        assert_same(y, expected)
        if target != "numpy" and x.dtype.name == "float32":
            assert_same(y + 0, expected)  # its kernels read the layout as its copier does
        if x.size and copy is not None:
            assert (address(y) == address(earlier)) != copy
