"""A module's public names and their arguments, in a form that two releases can compare."""

import inspect


def arguments(function):
    """Each parameter's name, kind and default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """What a class has from devctx, with the arguments of each method."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("devctx")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    found = {name: getattr(cls, name) for name in sorted(names)}
    return {name: arguments(x) if inspect.isfunction(x) else None for name, x in found.items()}


def describe(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            found[name] = {
                "bases": [base.__name__ for base in value.__mro__[1:-1]],
                "abstract": sorted(getattr(value, "__abstractmethods__", ())),
                "members": members(value),
            }
        else:
            found[name] = {"arguments": arguments(value)} if callable(value) else {"value": value}
    return found
