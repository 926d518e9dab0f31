"""What each released version showed its users, and what they stored with it, still works.

record.py wrote each version's names.json and pickles.json. Beside them are its example plug-ins.
None of these files may change.
"""

import importlib
import json
import sys
from pathlib import Path

import pytest

import devctx

from ..support import installs, need, python
from . import interface

HERE = Path(__file__).parent


def records(kind):
    for path in sorted(HERE.glob(f"*/{kind}.json")):
        for name, value in json.loads(path.read_text()).items():
            yield pytest.param(name, value, id=f"{path.parent.name}-{name}")


#: The defaults that have changed on purpose. The changelog has the upgrade step for each.
NEW_DEFAULTS = {("device_guard", "lazy"): "None"}


def assert_takes(function, released):
    """Every call that was valid is valid, and means the same."""
    now = interface.arguments(function)
    by_name = {name: (kind, default) for name, kind, default in now}
    for position, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR"):
            assert kind in [each[1] for each in now]
            continue
        assert by_name[name][0] == kind
        assert NEW_DEFAULTS.get((function.__name__, name), default) in (None, by_name[name][1])
        assert kind == "KEYWORD_ONLY" or now[position][0] == name
    added = [each for each in now if each[0] not in [name for name, _, _ in released]]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)


@pytest.mark.parametrize(("path", "released"), list(records("names")))
def test_a_released_name_keeps_its_arguments_and_members(path, released):
    if path.endswith("DaskPlugin"):
        need("distributed")
    module, _, name = path.rpartition(".")
    module = importlib.import_module(module)
    value = getattr(module, name)
    assert name in module.__all__
    if "value" in released:
        assert value == released["value"]
    elif "arguments" in released:
        assert_takes(value, released["arguments"])
    elif "members" in released:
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
    "lazy guard": "assert x is devctx.device_guard('meta', lazy=True, frameworks=['torch'])",
    "decorated function": "assert x() == 'meta' and x.__name__ == 'decorated'",
    "wrapped function": "assert x() == 'meta' and x.__name__ == 'plain'",
    "rebound function": "assert x() == 'meta' and x.__name__ == 'rebound'",
    "timing": "assert x == devctx.Timing('cuda:1', 0.5, [0.25, 0.125, 0.5], 1024); "
    "assert x.to_dict()['median'] == 0.25 and '1' in repr(x)",
    "comparison": "assert type(x) is devctx.Comparison and x['first'].peak_memory == 1024",
}


@pytest.mark.parametrize("first", ["pass", "import devctx", "import devctx; devctx.to"])
@pytest.mark.parametrize(("stored", "by_protocol"), list(records("pickles")))
def test_a_released_pickle_loads_in_a_fresh_process(stored, by_protocol, first):
    for data in by_protocol.values():
        load = f"import pickle; x = pickle.loads(bytes.fromhex({data!r}))"
        python("-c", f"{first}\n{load}\nimport devctx\n{CHECKS[stored]}")


@pytest.mark.gpu
def test_the_released_cuda_plug_in_passes_unchanged():
    from devctx import cuda, testing

    sys.path.insert(0, str(HERE / "0.2.0"))
    import raw_cuda

    assert testing.check_cuda_library("raw_cuda", lambda: cuda.gpu_of_pointer(raw_cuda.zeros(16)))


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


@pytest.mark.parametrize("part", ["autodiff import Autodiff, Tape", "sparse import SparseFormats"])
def test_the_modules_within_devctx_plugin_can_be_imported(part):
    python("-c", f"from devctx.plugin.{part}")
