"""A user's functions, which the stored pickles refer to by name."""

import devctx


def plain():
    return devctx.current_device()


@devctx.device("meta")
def decorated():
    return devctx.current_device()


def rebound():
    return devctx.current_device()


rebound = devctx.device("meta")(rebound)
