"""Running `to` with its direct routes and without them."""

from unittest import mock

from devctx import ExchangeError, to
from devctx._base.registry import registry
from devctx._exchange import routes, transfer

ARGUMENTS = [
    {},
    {"copy": True},
    {"copy": False},
    {"readonly": True},
    {"copy": False, "readonly": True},
    {"detach": True},
    {"non_blocking": True},
    {"dtype": "float16"},
    {"dtype": "complex128"},
    {"dtype": "int32"},
    {"dtype": {"int64": "int32"}},
]


def general_tier():
    """A block that counts the hand-overs that are made without a direct route."""
    return mock.patch.object(transfer, "current_for", wraps=transfer.current_for)


def only_direct_routes():
    """From now on, a hand-over by any other way fails."""
    del transfer.current_for


def compare_paths(sources, arguments, facts):
    """Assert that ``facts(result, source)`` agree. Returns how many calls took direct routes."""

    def outcomes():
        registry.note_change()  # This drops every route.
        found, fast_calls = [], 0
        for options in arguments:
            for x in sources:
                with general_tier() as general:
                    try:
                        result = to(x, **options)
                        fast_calls += not general.called
                        found.append(facts(result, x))
                    except ExchangeError as error:
                        found.append(str(error))
        return found, fast_calls

    def no_route(*_):
        return routes.decline

    ours, fast_calls = outcomes()
    with mock.patch.multiple(routes, sharing=no_route, copying=no_route):
        theirs, _ = outcomes()
    registry.note_change()
    calls = [(options, n) for options in arguments for n in range(len(sources))]
    for call, one, other in zip(calls, ours, theirs, strict=True):
        assert one == other, call
    return fast_calls
