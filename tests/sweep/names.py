"""Lists the public names of torch and CuPy. Each name is an expression that looks it up."""

import functools
import importlib
import inspect
import pkgutil
import re
import warnings

import torch

from . import values

MODULES = """
torch.random torch torch.fft torch.linalg torch.special torch.signal.windows torch.sparse
torch.nested torch.jit torch.amp torch.backends.cuda torch.backends.cudnn torch.distributed
torch.distributed.device_mesh
cupy cupy.random cupy.fft cupy.fft.config cupy.linalg cupy.polynomial.polynomial cupy.cuda.driver
cupyx cupyx.linalg cupyx.profiler cupyx.signal
"""
#: These are listed with all their public submodules.
PACKAGES = "torch.cuda torch.accelerator cupy.cuda cupyx.scipy"
#: These objects hold no GPU memory, so one of their methods or properties can be a first use.
OBJECTS = """
tensor storage module torch.cuda.Event() torch.Event()
cupy.cuda.Device() cupy.cuda.Stream.null cupy.cuda.Stream.ptds
cupy.get_default_memory_pool() cupy.get_default_pinned_memory_pool() raw_kernel
"""


class Property:
    """Stands for an attribute that runs code when it is read."""


def look_up(name):
    return eval(name, values.shared())


def is_method(name):
    return name.rpartition(".")[0] in OBJECTS.split()


def can_be_bound(name):
    """Whether ``from module import name`` can give it. An operator is listed by its schema."""
    return name in public() and not is_method(name) and not name.startswith("torch.ops.")


def schemas(operator):
    """The schemas of all overloads of an operator, such as ``aten::ones``."""
    return torch._C._jit_get_schemas_for_operator(operator)


def takes_a_place(schema):
    return any("Device" in str(each.type) or each.name == "pin_memory" for each in schema.arguments)


@functools.cache
def public():
    """Maps each name to its object. Call it before the first block, which may patch some."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {}
        for module in [*MODULES.split(), *(m for p in PACKAGES.split() for m in _submodules(p))]:
            found |= _in_module(module)
        for expression in OBJECTS.split():
            found |= _on_object(expression)
        return found | dict(_operators())


def _load(name):
    """Some modules are only attributes of their parents, and some need a missing library."""
    try:
        return importlib.import_module(name)
    except ImportError:
        parent, _, child = name.rpartition(".")
        return vars(importlib.import_module(parent)).get(child)


def _submodules(name):
    if module := _load(name):
        yield name
        for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
            if not child.name.startswith("_"):
                yield from _submodules(f"{name}.{child.name}")


def _in_module(name):
    module = _load(name)
    members = {key: getattr(module, key, None) for key in dir(module) if not key.startswith("_")}
    return {f"{name}.{key}": value for key, value in members.items() if callable(value)}


def _on_object(expression):
    """Reads the class where making the object would start the driver."""
    maker = look_up(expression.removesuffix("()"))
    cls = maker if inspect.isclass(maker) else type(look_up(expression))
    members = {key: getattr(cls, key) for key in dir(cls) if not key.startswith("_")}
    return {
        f"{expression}.{key}": value if callable(value) else Property()
        for key, value in members.items()
        if callable(value) or inspect.isdatadescriptor(value)
    }


def _operators():
    """``torch.ops`` fills itself on demand, so the names come from the registry behind it."""
    for schema in sorted(torch._C._jit_get_all_schemas(), key=str):
        if takes_a_place(schema) or re.search(r"^cuda::|::cuda$|pin_memory", schema.name):
            name = f"torch.ops.{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
            yield name, schema
