"""Whether a tensor carries a forward-mode gradient, which DLPack would drop in silence."""

from __future__ import annotations

from typing import Any

from torch.autograd import forward_ad

from ..._base.private import confirm, private_api


@private_api(
    "torch's level of forward-mode AD",
    fallback="hand-overs are slower, and a bridge breaks torch.compile's graph",
)
def levels() -> Any:
    """The module whose ``_current_level`` is negative while no tensor can have a tangent."""
    was_off = forward_ad._current_level < 0
    try:
        with forward_ad.dual_level():
            is_right = was_off and forward_ad._current_level >= 0
    except RuntimeError:  # torch allows one level at a time, so one is open already.
        is_right = not was_off
    confirm(is_right, "it does not follow dual_level")
    return forward_ad


def may_be_on() -> bool:
    """Whether a level of forward-mode AD is open, or there is no way to tell."""
    module = levels()
    return module is None or module._current_level >= 0


def has_tangent(tensor: Any) -> bool:
    """Unpacking is slow, so it is done only while a tensor could have a tangent."""
    return may_be_on() and forward_ad.unpack_dual(tensor).tangent is not None
