"""Random programs of torch, CuPy, Numba and cuda.core."""

import pytest

from ..support.model import Program

pytestmark = [pytest.mark.gpu(4), pytest.mark.usefixtures("forgetful")]


@pytest.mark.parametrize("seed", range(60))
def test_placement_and_contexts_match_the_model(seed):
    Program(seed).run()


@pytest.mark.parametrize("seed", range(1, 11))
def test_the_native_guards_follow_the_same_model(seed):
    Program(seed, native=True).run()
