"""The part of ``python -m tests.sweep`` that is quick enough to run on every change."""

import os
import warnings

import pytest

from ..support import need

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu(3), pytest.mark.simulator]

from ..sweep import cases, classify, compare, names, program, report, rules  # noqa: E402

SAMPLE, SEED = 60, 0


def differences(chosen):
    batches = list(compare.sweep(chosen, jobs=min(4, os.cpu_count())))
    assert not chosen or sum(count for count, _ in batches)
    return [each for _, found in batches for each in found]


def check(chosen):
    found = differences(chosen)
    assert not found, report.differences(found)


def test_every_public_name_has_a_class_and_the_new_ones_behave():
    verdicts = classify.classify()
    assert not classify.unclassified(verdicts)
    known = classify.recorded().keys() | rules.RECIPES.keys()
    check(cases.everything({name: verdicts[name] for name in verdicts.keys() - known}))


def test_a_new_name_is_tried_and_fails_the_check_if_nothing_fits():
    def mystery(riddle):
        raise ValueError("no guess will do")

    torch.cuda.mystery = torch.mystery_too = mystery
    cupy.mystery = lambda riddle: mystery(riddle)
    cupy.new_factory = lambda shape: cupy.empty(shape)
    cupy.download_data = lambda: pytest.fail("it was called")
    verdicts = classify.classify()
    assert {"torch.mystery_too", "cupy.mystery"} <= set(classify.unclassified(verdicts))
    assert verdicts["torch.cuda.mystery"].kind == rules.SAME
    assert verdicts["cupy.new_factory"].kind == rules.CALLED
    assert verdicts["cupy.download_data"].kind == rules.UNSAFE


@pytest.mark.parametrize("warns", [False, True])
def test_the_sweep_notices_a_block_that_does_not_switch(warns):
    from devctx import DevctxWarning

    def broken_block(gpu):
        if warns:
            warnings.warn("overtaken", DevctxWarning, stacklevel=1)
        return torch.device("cuda")

    warnings.simplefilter("ignore", DevctxWarning)
    program.devctx_block = broken_block
    found = differences({program.Call("cupy.empty", "(3)"): ["first"]})
    assert [(each.variant, each.warned) for each in found] == [
        ("remembers", warns),
        ("forgets", warns),
    ]
    assert "GPUs that gave memory: [0], not [2]" in found[0].details
    assert "stray contexts after the call: [0]" in found[0].details


def test_a_seeded_sample_behaves_as_with_the_native_guards():
    check(cases.sample(cases.everything(classify.classify()), SAMPLE, SEED))


def test_every_case_that_ever_failed_behaves_as_with_the_native_guards():
    failed = cases.ever_failed()  # A later release may have dropped some of the names.
    check({call: failed[call] for call in failed if call.name in names.public()})
