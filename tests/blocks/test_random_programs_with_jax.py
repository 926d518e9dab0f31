"""Random programs in which JAX takes part too, and leaves other GPUs current."""

import numpy
import pytest

import devctx

from ..support import driver, installs
from ..support.gpu_jax import jax, put
from ..support.model import Program

pytestmark = [
    pytest.mark.gpu(4),
    pytest.mark.usefixtures("forgetful"),
    pytest.mark.isolated(env=installs.jax_on_gpus),
]
HOST = numpy.ones(2, "f")


class WithJax(Program):
    """Outside every GPU block, JAX takes the others along, as it does without devctx."""

    MOVES = [*Program.MOVES, "with_jax", "with_jax"]

    def sees_unseen_code_right(self, place):
        """Once JAX has run, unseen code follows it, as it does under the native guards."""
        return not self.has_run and super().sees_unseen_code_right(place)

    async def with_jax(self, place):
        if not place.in_gpu_block or place.in_native_guard:
            return
        self.has_run, self.used = True, {0, 1, 2, 3}  # JAX starts on every GPU.
        assert devctx.device_of(jax.device_put(HOST)) is devctx.current_device()
        elsewhere = put(HOST, self.random.randrange(4))
        there = self.random.choice([jax.numpy.negative, lambda x: x.__dlpack__(stream=1) and x])
        self.arrays.append(there(elsewhere))
        assert driver.gpu_of(devctx.to(elsewhere, "cupy")) == driver.gpu_of(elsewhere)


@pytest.mark.parametrize("seed", range(15))
def test_placement_and_contexts_match_the_model(seed):
    WithJax(seed).run()
