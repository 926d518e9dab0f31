"""Calling and differentiating a function of one framework from another."""

from .._base.loading import part


def __getattr__(name: str) -> type:
    """The pickles that devctx 0.1 wrote look for a bridge's class here."""
    if name != "Bridge":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return part("_bridge.bridge").Bridge  # type: ignore[no-any-return]
