"""The package stays small, and a program loads only the parts of it that it uses."""

import re
from pathlib import Path

import pytest

from ..support import ROOT, python
from .size import size_of

#: In nodes. Lower these as the package shrinks.
PACKAGE, ON_A_GPU, ON_THE_HOST = 67_050, 23_000, 11_100

LIST = """
import sys
print(*(x.__file__ for name, x in sys.modules.items() if name.partition(".")[0] == "devctx"))
"""


def loaded_by(program):
    return set(map(Path, python("-c", program + LIST).stdout.split()))


def names(paths):
    return {"/".join(path.with_suffix("").parts).rpartition("devctx/")[2] for path in paths}


def test_the_package():
    assert sum(map(size_of, (ROOT / "devctx").rglob("*.py"))) <= PACKAGE


@pytest.mark.gpu
def test_a_gpu_block_and_a_hand_over_between_torch_and_cupy():
    loaded = loaded_by(
        "import cupy, torch, devctx\n"
        "with devctx.device(0): devctx.to(devctx.to(torch.ones(2), 'cupy'), 'torch')"
    )
    assert sum(map(size_of, loaded)) <= ON_A_GPU
    assert not [x for x in names(loaded) if re.match("_bridge|_tools|testing|.*containers", x)]


@pytest.mark.parametrize("others", ["pass", "import jax"])
def test_a_tensor_to_numpy_on_the_host(others):
    loaded = loaded_by(f"{others}; import torch, devctx; devctx.to(torch.ones(2), 'numpy')")
    assert sum(map(size_of, loaded)) <= ON_THE_HOST
    needed = "__init__|_base/|_exchange/|_adapters/(__init__|numpy/|torch/)"
    unneeded = "cuda|gpu|containers|cast|sparse"
    assert not [x for x in names(loaded) if re.search(unneeded, x) or not re.match(needed, x)]


@pytest.mark.parametrize("name", ["jax", "paddle"])
def test_no_hand_over_on_the_host_loads_cuda(name):
    loaded = loaded_by(f"import numpy, devctx; devctx.to(numpy.ones(2, 'f'), {name!r})")
    assert not [x for x in names(loaded) if re.match("_cuda|cuda|_adapters/torch", x)]
