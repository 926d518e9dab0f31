"""Finding a framework's part in a bridge."""

from __future__ import annotations

from functools import cache

from .._base.framework import Framework
from .._base.loading import part
from .interface import Autodiff

_BUILT_IN = {"jax": "JaxAutodiff", "paddle": "PaddleAutodiff", "torch": "TorchAutodiff"}


@cache
def autodiff_of(framework: Framework) -> Autodiff | None:
    """Return it, or None if the framework has no gradients. A plug-in brings its own."""
    if framework.name not in _BUILT_IN:
        return framework.autodiff()
    module = part(f"_bridge.{framework.name}.autodiff")
    own: Autodiff = getattr(module, _BUILT_IN[framework.name])()
    return own
