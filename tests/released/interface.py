"""A public name with its arguments or members, in a form that two releases can compare."""

import inspect


def arguments(function):
    """Each parameter's name, kind and default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(cls, shown):
    """Those of a class's own members that the manual shows, with the arguments of each method."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("devctx")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    found = {name: getattr(cls, name) for name in sorted(names & shown)}
    return {name: arguments(x) if inspect.isfunction(x) else None for name, x in found.items()}


def describe(value, shown):
    if inspect.isclass(value):
        bases = [base for base in value.__mro__[1:-1] if base.__name__ in shown]
        return {
            "bases": [base.__name__ for base in bases],
            "abstract": sorted(getattr(value, "__abstractmethods__", ())),
            "members": members(value, shown),
        }
    if inspect.isfunction(value):
        return {"arguments": arguments(value)}
    return {"value": value} if isinstance(value, int) else {}
