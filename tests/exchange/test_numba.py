"""Numba's arrays as a source and as a target."""

import numpy
import pytest

import devctx
from devctx import testing, to

from ..support import driver, need, streams
from ..support.arrays import STANDARD, assert_same, sample
from ..support.driver import FAR, pointer

torch, cupy, numba = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = pytest.mark.gpu


def test_numba_conforms_as_a_framework():
    passed = testing.check_framework("numba", lambda: numba.device_array(2))
    assert "check_a_consumer_waits_for_it" in passed
    assert ("check_it_comes_back_from_a_block" in passed) == (FAR > 0)


@pytest.mark.parametrize("other", ["torch", "cupy"])
def test_numba_shares_both_ways(other):
    for dtype in STANDARD:
        values = sample(dtype)
        with devctx.device(FAR):
            x, n = streams.upload(other, values), numba.to_device(values)
            stepped, empty = n[1:, ::2], n[:0]
        for view, expected in ((x, values), (x.T, values.T), (x[:, ::2], values[:, ::2])):
            shared = to(view, "numba", copy=False)
            assert pointer(shared) == pointer(view) and numba.is_cuda_array(shared)
            assert_same(to(shared, "numpy"), expected)
            assert_same(to(to(shared, copy=True), "numpy"), expected)
        assert pointer(to(n, other)) == pointer(n)
        assert_same(streams.download(to(stepped, other)), values[1:, ::2])
        assert to(empty, other).shape == (0, 6) == to(x[:0], "numba").shape
    assert devctx.device_of(n) is devctx.device(FAR) and driver.contexts() == [FAR]
    with pytest.raises(devctx.ExchangeError, match="no dtype bfloat16"):
        to(torch.empty(1, dtype=torch.bfloat16, device=FAR), "numba")


@pytest.mark.parametrize("target", ["torch", "cupy"])
def test_a_hand_over_orders_the_stream_that_numbas_array_names(target):
    with devctx.device(FAR), streams.side(target):
        own = numba.stream()
        x, out = numba.to_device(numpy.zeros(streams.SIZE, "u1"), own), streams.empty(target)
        own.synchronize()
        streams.runtime.memsetAsync(pointer(x), 7, streams.SIZE, int(own))
        streams.copy(out, to(x, target))
        assert (streams.finish(out) == 7).all()
