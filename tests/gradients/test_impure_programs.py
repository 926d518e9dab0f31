"""A sample of the generated programs. `python -m tests.gradients.impure` runs many more."""

import pytest

from . import impure


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_a_program_is_right_or_raises_and_ordinary_training_is_right(first):
    outcomes = []
    for program in map(impure.generate, range(first, first + 20)):
        outcomes.append(impure.check(program))
        assert not (program.is_ordinary and outcomes[-1] == "raises"), program
    assert outcomes.count("right") >= 10
