"""Where the pickles that devctx 0.1 wrote look for a bridge's class."""

from ._gradients.bridge import Bridge

__all__ = ["Bridge"]
