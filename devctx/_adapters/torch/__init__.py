"""PyTorch."""

from __future__ import annotations

import os
import sys
from typing import Any

from ..._base.library import Build


def build() -> Build | None:
    """Read torch's ``version.py``, which says what it was built for, without importing torch."""
    import platform
    import runpy
    from importlib.util import find_spec

    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    facts = runpy.run_path(os.path.join(os.path.dirname(spec.origin), "version.py"))
    built = {
        "cuda": facts.get("cuda") or facts.get("hip"),
        "xpu": facts.get("xpu"),
        "mps": (sys.platform, platform.machine()) == ("darwin", "arm64"),
    }
    cuda = None
    if facts.get("cuda"):
        cuda = int(facts["cuda"].split(".")[0])
    kinds = {kind: cuda if kind == "cuda" else None for kind in built if built[kind]}
    return Build(facts["__version__"], {"cpu": None, "meta": None} | kinds)


def allow_in_checkpoints(function: Any) -> None:
    """If torch is imported, let ``torch.load`` call this function where a pickle names it.

    From torch 2.6, it calls only those that are on its list, unless ``weights_only=False``.
    """
    serialization = sys.modules.get("torch.serialization")
    if allow := getattr(serialization, "add_safe_globals", None):
        allow([function])


def keep_eager(function: Any, reason: str) -> None:
    """Set what torch's compiler looks for on a function that it must not trace."""
    function._torchdynamo_disable, function._torchdynamo_disable_msg = True, reason
