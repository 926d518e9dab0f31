"""A program loads only the frameworks, and the parts of devctx, that it uses."""

import sys

import pytest

import devctx
from devctx import device

from ..support import installed, need, python


@pytest.mark.isolated
def test_importing_and_naming_import_nothing_else():
    program = "import sys, devctx; devctx.device('cuda:1'); print(*sys.modules)"
    imported = set(python("-c", program).stdout.split())
    imported -= set(python("-c", "import sys; print(*sys.modules)").stdout.split())  # By .pth files
    assert not imported & {"numpy", "torch", "cupy", "jax", "paddle", "wrapt", "pynvml", "cuda"}


@pytest.mark.isolated
def test_a_program_that_only_opens_blocks_loads_no_other_part():
    with device("cpu"), device("meta"):
        need("torch").ones(1), need("jax")
    parts = "_bridge", "_tools", "_exchange", "sharing", "testing"
    assert not [x for x in sys.modules if x.startswith("devctx.") and set(x.split(".")) & {*parts}]


@pytest.mark.isolated
def test_supports_imports_no_framework():
    names = ("numpy", "torch", "cupy", "jax", "paddle", "numba")
    program = f"""if True:
        import sys, devctx
        for name in ("cpu", "meta", "cuda:99", "ipu"):
            print(*filter(devctx.device(name).supports, {names}))
        print(*set({names}) & set(sys.modules))
    """
    on_the_host = " ".join(filter(installed, ("numpy", "torch", "jax", "paddle")))
    assert python("-c", program).stdout == f"{on_the_host}\ntorch\n\n\n\n"
    assert device("meta").supports(need("torch")) and not device("meta").supports(need("numpy"))
    with pytest.raises(ValueError, match="Did you mean 'torch'"):
        device("cpu").supports("tortch")


@pytest.mark.isolated
def test_only_the_target_of_a_conversion_is_imported():
    numpy = need("numpy")
    with device("cpu"):
        devctx.to(numpy.ones(2), "torch")
    assert {"torch", "cupy", "jax", "paddle"} & set(sys.modules) == {"torch"}


@pytest.mark.isolated
def test_a_framework_that_is_not_installed():
    numpy = need("numpy")
    sys.modules["paddle"] = None
    with device("cpu"), pytest.raises(ImportError, match="paddle cannot be imported; install it"):
        devctx.to(numpy.ones(1), "paddle")


def test_torch_without_numpy():
    program = """if True:
        import sys; sys.modules["numpy"] = None
        import devctx, torch
        x = torch.arange(6.0)[::2]
        producer = type("Producer", (), {"__dlpack__": lambda self, **k: x.__dlpack__(**k)})()
        with devctx.device("cpu"):
            assert devctx.to(producer, "torch", copy=False).data_ptr() == x.data_ptr()
            print(devctx.to(producer, "torch", copy=True).tolist())
    """
    assert python("-c", program).stdout == "[0.0, 2.0, 4.0]\n"


def test_torchs_compiler_stays_out_of_a_first_hand_over_that_was_named_before_torchs_import():
    program = """
from devctx import to
import torch
compiled = []
function = torch.compile(lambda x: to(to(x + 1, "numpy"), "torch") * 2, backend="eager")
torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: compiled.append(code))
print(function(torch.ones(1)).item(), {code.co_filename for code in compiled})
"""
    need("torch")
    assert python("-W", "error::UserWarning", "-c", program).stdout == "4.0 {'<string>'}\n"
