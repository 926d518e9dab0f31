"""A Cython function can be hooked in place, though its metaclass may have no constructor."""

import numpy.random

from devctx._base.patches import InPlace, Patch


def test_every_reference_is_served_and_the_function_is_put_back():
    function, seen = numpy.random.default_rng, []
    plain, expected = type(function), function(7).random()
    assert plain.__name__ == "cython_function_or_method"

    def wrap(original):
        return lambda seed: seen.append(seed) or original(seed)

    patch = Patch(numpy.random, "default_rng", wrap)
    assert isinstance(patch.way, InPlace)
    try:
        patch.install()
        assert function(7).random() == expected and seen == [7]
    finally:
        patch.way.remove()
    assert type(function) is plain and function(7).random() == expected and seen == [7]
