"""The built-in frameworks, one folder each, named for the module that it adapts.

A folder's ``__init__`` has ``build()``, which must not import the framework. Its ``adapter``
module has the `Framework` subclass ``Adapter``, and is imported only after the framework is.
"""

from __future__ import annotations

import os
from functools import reduce
from importlib import import_module
from typing import Any


def names() -> list[str]:
    import pkgutil

    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


def installed_version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def private(path: str) -> Any:
    """A framework's private ``module:name.name``, or None, and then the public route is taken.

    ``DEVCTX_PUBLIC_ONLY=1`` turns all of them off, in case one misbehaves in a new release.
    """
    module, _, attributes = path.partition(":")
    if os.environ.get("DEVCTX_PUBLIC_ONLY") == "1":
        return None
    try:
        return reduce(getattr, filter(None, attributes.split(".")), import_module(module))
    except (ImportError, AttributeError):
        return None
