"""A bridge that is made before its caller is imported."""

import pytest

import devctx

from ..support import need

pytestmark = pytest.mark.isolated


def test_a_bridge_made_before_torch_is_imported_can_be_compiled():
    negative = devctx.bridge(need("numpy").negative, "numpy", out_like=lambda x: x)
    torch = need("torch")
    assert torch.compile(negative, fullgraph=True, backend="eager")(torch.ones(1)).tolist() == [-1]
