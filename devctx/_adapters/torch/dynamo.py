"""Keeping devctx's own functions out of the reach of torch's compiler.

``torch.compiler.disable`` would import the compiler, which takes seconds, and its wrapper costs
more than a block or a hand-over does. So each function gets the marks that the compiler looks for,
once somebody else has imported it.
"""

from __future__ import annotations

from typing import Any

import wrapt

from ..._base.loading import part


def keep_eager(function: Any) -> None:
    """Have the compiler call a function without tracing it, from the compiler's import on."""
    wrapt.register_post_import_hook(
        lambda _: part("_adapters.torch.marks").mark(function), "torch._dynamo"
    )
