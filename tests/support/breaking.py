"""Making a library look like a release in which a private API has gone or has changed."""

import contextlib
import functools
import importlib
from unittest import mock

import devctx

GONE = object()


def fallbacks():
    return [problem for problem in devctx.info()["problems"] if " is not used (" in problem]


@contextlib.contextmanager
def broken(path, replacement):
    """As in a release where ``module:name.name`` is gone, or is ``replacement(the original)``."""
    module, _, attributes = path.partition(":")
    *owners, name = attributes.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original = getattr(owner, name)
    with mock.patch.object(owner, name, None if replacement is GONE else replacement(original)):
        if replacement is GONE and name in vars(owner):
            delattr(owner, name)
        try:
            yield
        finally:
            setattr(owner, name, None)  # So that mock finds something to take away.


def gives(value):
    return lambda _: lambda *args, **kwargs: value


#: The private APIs that need a GPU. Each has a name of it, and a changed meaning of that name.
GPU_APIS = {
    "torch's accessors of the current GPU": (
        "torch._C:_accelerator_maybeExchangeDevice",
        gives(0),
    ),
    "torch's raw handle of a stream": ("torch._C:_cuda_getCurrentRawStream", gives(0)),
}
#: Those that need other libraries, or cannot be broken by a name. Each has a test of its own.
OTHER_APIS = {
    "torch's state for its threads",
    "torch's exchange of two storages' memory",
    "torch's flag for a resizable storage",
    "Warp's default device",
}
