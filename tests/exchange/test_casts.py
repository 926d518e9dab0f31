"""``dtype=`` between every pair of host frameworks."""

import itertools

import numpy
import pytest

from devctx import ExchangeError, to

from ..support import arrays, need, paddle_or_none
from ..support.arrays import HOST_FRAMEWORKS, address, assert_same, make, sample

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
PAIRS = list(itertools.product(HOST_FRAMEWORKS, repeat=2))
DTYPES = (*arrays.STANDARD, "bfloat16", "float8_e4m3fn", "float8_e5m2")


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_dtype_to_every_other(source, target):
    values = numpy.array([[0, 1, 2], [3, 4, 112]], "f")
    for old, new in itertools.permutations(DTYPES, 2):
        print(old, new)
        given = values.astype(old)
        y = to(x := make(source, arrays.aligned(given)), target, dtype=new)
        assert arrays.framework_of(y) == target and address(y) != address(x)
        assert_same(y, given.real.astype("f").astype(new))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_value_that_does_not_fit_raises(source, target):
    for value, old, new in [
        (2**31, "int64", "int32"),
        (-(2**31) - 1, "int64", "int32"),
        (-1, "int8", "uint64"),
        (2**63, "uint64", "int64"),
        (128, "uint8", "int8"),
        (70000, "int32", "float16"),
        (2**63, "float32", "int64"),
        (numpy.nan, "float32", "int32"),
        (256, "bfloat16", "uint8"),
        (1j, "complex64", "float32"),
    ]:
        with pytest.raises(ExchangeError, match=r"does not fit|imaginary"):
            to(make(source, numpy.array([0, value], old)), target, dtype=new)
    ends = numpy.array([-(2**31), 2**31 - 1])
    assert_same(to(make(source, ends), target, dtype="int32"), ends.astype("int32"))


@pytest.mark.parametrize("source", ["numpy", "torch", "paddle"])
def test_a_mapping_casts_only_what_it_names_and_serves_jax_without_x64(source):
    tokens, mask = make(source, numpy.array([5, 7])), make(source, sample("float32"))
    result = to(
        [tokens, mask], "jax", dtype={"int64": "int32", torch.float64: numpy.float32}, readonly=True
    )
    assert_same(result[0], numpy.array([5, 7], "int32"))
    assert address(result[1]) == address(mask)
    with pytest.raises(ExchangeError, match="jax_enable_x64"):
        to(mask, "jax", dtype="float64")


def test_any_frameworks_dtype_will_do_and_like_implies_none():
    x = numpy.ones(2)
    for dtype in (numpy.float16, numpy.dtype("e"), torch.half, jax.numpy.float16):
        assert to(x, dtype=dtype).dtype == "float16"
    assert [to(x, dtype=each).dtype for each in (int, float, bool)] == ["int64", "float64", "bool"]
    assert to(x, like=torch.ones(1)).dtype == torch.float64 and to(x, dtype=x.dtype) is x
    assert to(jax.numpy.ones(2), "numpy", dtype="float64", copy=True).flags.writeable


def test_paddles_dtypes_will_do_and_its_cast_keeps_gradients():
    assert to(numpy.ones(2), dtype=paddle.float16).dtype == "float16"
    assert not to(paddle.to_tensor([1.0], stop_gradient=False), dtype="float64").stop_gradient


def test_a_cast_within_a_framework_keeps_gradients_shards_and_meta():
    x = torch.ones(2, requires_grad=True)
    to(x, dtype="float64").sum().backward()
    assert x.grad.tolist() == [1, 1] and not to(x, dtype="float64", detach=True).requires_grad
    with pytest.raises(ExchangeError, match="requires gradients"):
        to(x, "numpy", dtype="float64")
    assert to(torch.ones(2, device="meta"), dtype="int8").is_meta
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
    rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("i"))
    spread = jax.device_put(sample("float32"), rows)
    assert to(spread, dtype="int8").sharding.is_equivalent_to(rows, 2)
    assert_same(to(spread, "torch", dtype="int8"), sample("float32").astype("int8"))
