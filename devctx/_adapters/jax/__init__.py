"""JAX."""

from __future__ import annotations

from ..._base.library import Build, installed_version

_PLUGINS = {"xla_cuda": "cuda", "xla_rocm": "cuda", "metal": "mps", "intel": "xpu"}


def build() -> Build | None:
    """JAX's accelerators come from the packages in the namespace ``jax_plugins``."""
    import pkgutil
    from importlib.util import find_spec

    version = installed_version("jax")
    if version is None:
        return None
    spec = find_spec("jax_plugins")
    if spec:
        paths = list(spec.submodule_search_locations or ())
    else:
        paths = []
    found = [module.name for module in pkgutil.iter_modules(paths)]
    kinds = {kind for prefix, kind in _PLUGINS.items() for name in found if name.startswith(prefix)}
    cuda = [int(name[8:]) for name in found if name.startswith("xla_cuda") and name[8:].isdigit()]
    toolkits = {kind: min(cuda, default=None) if kind == "cuda" else None for kind in kinds}
    return Build(version, {"cpu": None} | toolkits)
