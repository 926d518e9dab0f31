"""What version 0.1.0 (commit 2904591) gave its users still works.

names.json is `interface.describe` of that commit, pickles.json holds the bytes that it wrote,
and custom_cpu/ is its example plug-in. None of the three may change.
"""

import importlib
import json
import pickle
from pathlib import Path

import pytest

import devctx

from ..support import installs, need, python
from . import interface

HERE = Path(__file__).parent
NAMES = json.loads((HERE / "names.json").read_text())
PICKLES = json.loads((HERE / "pickles.json").read_text())


def assert_takes(function, released):
    """Every call that was valid is valid, and means the same."""
    now = interface.arguments(function)
    by_name = {name: (kind, default) for name, kind, default in now}
    for position, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR"):
            assert kind in [each[1] for each in now]
            continue
        assert by_name[name][0] == kind
        assert default in (None, by_name[name][1])
        assert kind == "KEYWORD_ONLY" or now[position][0] == name
    added = [each for each in now if each[0] not in [name for name, _, _ in released]]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)


@pytest.mark.parametrize("path", NAMES)
def test_a_released_name_keeps_its_arguments_and_members(path):
    module, _, name = path.rpartition(".")
    module, released = importlib.import_module(module), NAMES[path]
    value = getattr(module, name)
    assert name in module.__all__
    if "value" in released:
        assert value == released["value"]
    elif "arguments" in released:
        assert_takes(value, released["arguments"])
    else:
        assert set(released["bases"]) <= {base.__name__ for base in value.__mro__}
        assert set(getattr(value, "__abstractmethods__", ())) <= set(released["abstract"])
        for member, arguments in released["members"].items():
            assert hasattr(value, member)
            if arguments is not None:
                assert_takes(getattr(value, member), arguments)


CHECKS = {
    "device": "assert x is devctx.device('cuda:1') and (x.kind, x.index) == ('cuda', 1)",
    "unresolved device": "assert x is devctx.device('auto')",
    "guard": "assert x is devctx.device_guard('cpu:1', lazy=False, frameworks=['jax', 'torch'])",
    "bridge": "import numpy, operator as o; assert x(numpy.ones(1)) == -1; "
    "assert (x.backward, x.out_like, x.readonly) == (o.mul, o.pos, True)",
}


@pytest.mark.parametrize("first", ["pass", "import devctx", "import devctx; devctx.to"])
@pytest.mark.parametrize("stored", PICKLES)
def test_a_released_pickle_loads_in_a_fresh_process(stored, first):
    for data in PICKLES[stored].values():
        load = f"import pickle; x = pickle.loads(bytes.fromhex({data!r}))"
        python("-c", f"{first}\n{load}\nimport devctx\n{CHECKS[stored]}")


@pytest.mark.parametrize("stored", ["device", "unresolved device", "guard"])
def test_devices_and_guards_are_written_as_they_were(stored):
    for protocol, data in PICKLES[stored].items():
        assert pickle.dumps(pickle.loads(bytes.fromhex(data)), int(protocol)).hex() == data


@pytest.mark.isolated(env=installs.released_custom_cpu)
def test_the_released_example_plug_in_passes_unchanged():
    import custom_cpu

    from devctx import testing

    assert testing.check_runtime("custom_cpu")
    assert testing.check_framework("custom_cpu", lambda: custom_cpu.full(2, 0))
    t = need("torch").ones(3)
    with devctx.device("custom_cpu:1") as entered:
        x = devctx.to(t, "custom_cpu")
    assert devctx.device_of(x) is entered and x.data.ctypes.data == t.data_ptr()
