"""Sparse matrices on the host."""

import numpy
import pytest

import devctx
from devctx import ExchangeError, to

from ..support import need
from ..support.arrays import address

torch, jax, sparse = need("torch"), need("jax"), need("scipy.sparse")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
DENSE = numpy.array([[0, 1.5, 0], [2, 0, 3]], "float32")
FORMATS = ["csr", "csc", "coo"]


def values(t):
    return t._values() if t.layout == torch.sparse_coo else t.values()


@pytest.mark.parametrize("sort", ["array", "matrix"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_crosses_in_its_format_and_shares_its_values(format, sort):
    x = getattr(sparse, f"{format}_{sort}")(DENSE)
    for t in (to(x, "torch"), to({"x": x}, "torch")["x"]):
        assert t.layout == getattr(torch, f"sparse_{format}") and address(values(t)) == address(
            x.data
        )
        assert (t @ torch.eye(3)).tolist() == DENSE.tolist()
    back = to(t, "numpy")
    assert back.format == format and back.toarray().tolist() == DENSE.tolist()
    assert address(back.data) == address(x.data)
    assert devctx.device_of(x) == devctx.device_of([x, t]) == "cpu" and to(x, "numpy") is x
    assert address(values(to(x, "torch", copy=True))) != address(x.data)
    assert type(copied := to(x, copy=True)) is type(x) and address(copied.data) != address(x.data)


@pytest.mark.parametrize(
    "dtype", ["float64", "int8", {"floating": "complex64", "integer": "int8"}], ids=str
)
@pytest.mark.parametrize("format", FORMATS)
def test_a_cast_leaves_the_indices_alone(format, dtype):
    x = sparse.coo_array(([2.0], ([0], [999])), (2, 1000), "float32").asformat(format)
    name = dtype if isinstance(dtype, str) else "complex64"
    t = to(x, "torch")
    for y in to([x, t], "numpy", dtype=dtype):
        assert y.dtype == name and y.tocoo().col.tolist() == [999]
    assert to(t, dtype=dtype).to_dense()[0, 999] == 2 and to(t, dtype=dtype).layout == t.layout


@pytest.mark.parametrize("format", FORMATS)
def test_no_dense_array_is_made(format):
    x = sparse.coo_array(([1.0], ([5], [7])), (10**6, 10**6)).asformat(format)
    assert (to(to(x, "torch", dtype="float32"), "numpy") != x).nnz == 0
    assert to(to(sparse.coo_array((2, 3)).asformat(format), "torch"), "numpy").nnz == 0


@pytest.mark.parametrize("format", FORMATS)
def test_a_matrix_that_has_come_from_torch_computes(format):
    t = torch.from_numpy(DENSE).to_sparse(layout=getattr(torch, f"sparse_{format}"))
    x = to(t, "numpy")
    assert x.nnz == 3 and (x @ x.T).toarray().tolist() == (DENSE @ DENSE.T).tolist()
    assert (x + x).tocsr()[1, 2] == 6 and x.tocoo().col.max() == 2


def test_indices_that_repeat_or_are_out_of_order():
    x = sparse.csr_array(([1.0, 2, 4], [2, 0, 2], [0, 3]), (1, 3))
    with pytest.raises(ExchangeError, match="out of order"):
        to(x, "torch", copy=False)
    t = to(x, "torch")
    assert (t.col_indices().tolist(), t.values().tolist()) == ([0, 2], [2, 5])
    assert x.indices.tolist() == [2, 0, 2]
    repeated = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2], (1, 2))
    assert to(to(repeated, "numpy"), "torch").to_dense().tolist() == [[0, 3]]


def test_scipy_finds_out_that_torchs_indices_are_out_of_order():
    t = torch.sparse_csr_tensor([0, 3], [2, 0, 2], [1.0, 2, 4], (1, 3))
    x = to(t, "numpy")
    assert x.power(2).toarray().tolist() == [[4, 0, 25]]


@pytest.mark.parametrize("format", FORMATS)
def test_gradients(format):
    t = to(sparse.coo_array(DENSE).asformat(format), "torch").requires_grad_()
    with pytest.raises(ExchangeError, match="detach=True"):
        to(t, "numpy")
    assert to(t, "numpy", detach=True).toarray().tolist() == DENSE.tolist()
    assert to(t, dtype="float64").grad_fn is not None


def test_what_cannot_cross_is_refused():
    x = sparse.csr_array(DENSE)
    for given, options, message in [
        (x.todok(), {"framework": "torch"}, "tocsr"),
        ([x.tolil()], {"framework": "torch"}, r"at \[0\].*tocsr"),
        (x, {"framework": "jax"}, "toarray"),
        (x, {"dtype": "float16"}, "no matrices of float16"),
    ]:
        with pytest.raises(ExchangeError, match=message):
            to(given, **options)


@pytest.mark.parametrize("name", ["BCOO", "BCSR"])
def test_jaxs_move_within_jax_and_are_refused_elsewhere(name):
    x = getattr(need("jax.experimental.sparse"), name).fromdense(DENSE)
    for moved in (to(x, device="cpu:1", dtype="float16"), to([x], dtype="float16")[0]):
        assert (moved.dtype, moved.indices.dtype) == ("float16", "int32")
        assert moved.todense().tolist() == DENSE.tolist()
    assert devctx.device_of(to(x, device="cpu:1")) == "cpu:1"
    for target in ("torch", "numpy"):
        with pytest.raises(ExchangeError, match="only jax can use"):
            to({"x": x}, target)


@pytest.mark.parametrize("target", ["numpy", "torch"])
def test_a_cast_shares_no_index_with_its_source(target):
    matrix = need("scipy.sparse").csr_array(numpy.array([[0, 1.0], [2, 3]]))
    cast = to(matrix, target, dtype="float32")
    matrix.data[0] = 0
    matrix.eliminate_zeros()
    assert to(cast, "numpy").toarray().tolist() == [[0, 1], [2, 3]]


def test_a_matrix_may_be_what_a_result_is_to_be_like():
    like = need("scipy.sparse").csr_array(numpy.eye(2))
    assert type(to(torch.ones(2), like=like)) is numpy.ndarray


@pytest.mark.parametrize("sort", ["csr_matrix", "csr_array"])
def test_like_gives_a_tensor_the_same_meaning_of_the_star(sort):
    like = getattr(need("scipy.sparse"), sort)([[1.0, 2], [3, 4]])
    back = to(to(like, "torch"), like=like)
    assert (back * back).toarray().tolist() == (like * like).toarray().tolist()
