"""Running `to` with its fast steps and without them."""

from unittest import mock

from devctx import ExchangeError, to
from devctx._base.registry import registry
from devctx._exchange import routes as fast, transfer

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


def compare_paths(sources, arguments, facts):
    """Assert that ``facts(result, source)`` agree. Returns how many calls needed no reference."""

    def outcomes():
        registry.note_change()  # This drops every plan.
        found, fast_calls = [], 0
        for options in arguments:
            for x in sources:
                with mock.patch.object(transfer, "take", wraps=transfer.take) as reference:
                    try:
                        result = to(x, **options)
                        fast_calls += not reference.called
                        found.append(facts(result, x))
                    except ExchangeError as error:
                        found.append(str(error))
        return found, fast_calls

    ours, fast_calls = outcomes()
    with mock.patch.multiple(fast, stand_ins=lambda _: [], whole_plan=lambda _: None):
        theirs, _ = outcomes()
    registry.note_change()
    calls = [(options, n) for options in arguments for n in range(len(sources))]
    for call, one, other in zip(calls, ours, theirs, strict=True):
        assert one == other, call
    return fast_calls
