"""Nobody can notice the hooks, and each state has only those that it needs."""

import inspect
import pickle
import sys
import types
from unittest import mock

import pytest

import devctx
from devctx import device
from devctx._base import patches

from ..support import driver, need
from ..support.driver import gpu_of

torch, cupy = need("torch"), need("cupy")
pytestmark = pytest.mark.gpu(3)
FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, type(cupy.cuda.runtime.malloc)


def use(gpu):
    with device(gpu):
        torch.empty(1), cupy.empty(1)


def functions():
    """Each function of the modules that have hooks, by its full name."""
    prefixes = "torch.cuda", "torch.jit", "torch.distributed", "cupy.cuda", "cupy_backends"
    found = {}
    for name, module in list(sys.modules.items()):
        if name in ("torch", "torch._C", "cupy") or name.startswith(prefixes):
            for key, value in list(vars(module).items()):
                if issubclass(type(value), FUNCTIONS):
                    found[name, key] = value
    return found


def attempt(function, argument):
    try:
        return function(argument)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("state", ["waiting", "returning"])
def test_every_function_pickles_and_has_its_signature_as_without_devctx(state):
    before = functions()
    expected = {
        name: (isinstance(attempt(pickle.dumps, each), bytes), attempt(inspect.signature, each))
        for name, each in before.items()
    }
    if state == "returning":
        use(1)
    with device(1):
        for (module, key), earlier in before.items():
            now = vars(sys.modules[module])[key]
            pickles, signature = expected[module, key]
            assert str(attempt(inspect.signature, now)) == str(signature), key
            assert now is earlier, key
            assert not pickles or pickle.loads(pickle.dumps(now)) is now, key
        assert type(cupy.cuda.runtime.malloc) is not types.BuiltinFunctionType  # It has its hook.
        assert pickle.loads(pickle.dumps(cupy.ndarray.get)) is cupy.ndarray.get


def test_a_stream_is_of_torchs_own_class():
    before = torch.Stream
    with device(2):
        assert type(torch.Stream("cpu")) is torch.Stream is before and not driver.started()
        assert torch.Stream("cuda").device.index == 2
    assert type(torch.Stream("cuda:2")) is before and driver.contexts() == [2]


@pytest.mark.parametrize("named", [-1, None, "cuda"])
def test_a_first_stream_for_the_current_gpu(named):
    with device(2):
        assert torch.cuda.Stream(named).device.index == 2
    assert driver.contexts() == [2]


@pytest.mark.parametrize("patch", ["a mock", "a function"])
@pytest.mark.parametrize("name", ["getDevice", "malloc"])
@pytest.mark.parametrize("around", ["the first block", "a later one"])
def test_a_patch_around_a_block_leaves_the_hook_in_force(around, name, patch):
    if around == "a later one":
        with device(1):
            pass
    replacement = mock.Mock(return_value=7) if patch == "a mock" else lambda *_: 7
    with mock.patch(f"cupy.cuda.runtime.{name}", replacement), device(1):
        assert patch != "a mock" or getattr(cupy.cuda.runtime, name)(8) == 7
    with device(2):
        assert cupy.cuda.runtime.getDevice() == gpu_of(cupy.cuda.runtime.malloc(8)) == 2
    assert driver.contexts() == [2]


def test_a_patch_with_the_original_itself_leaves_the_hook_in_force():
    with mock.patch("cupy.cuda.runtime.getDevice", cupy.cuda.runtime.getDevice):
        use(1)
    assert cupy.cuda.runtime.getDevice() == 0


def test_a_mock_of_torchs_current_device_leaves_no_context_elsewhere():
    with device(1), mock.patch("torch.cuda.current_device", return_value=3):
        assert gpu_of(torch.empty(1)) == 1
    assert driver.contexts() == [1]


def count_changes():
    changes = []
    for way in (patches.InPlace, patches.Replacement):
        for name in ("install", "remove"):
            original = getattr(way, name)
            setattr(way, name, lambda self, f=original: changes.append(self) or f(self))
    return changes


@pytest.mark.parametrize("state", ["cold", "GPU 0 unused", "all live", "promised"])
def test_repeated_blocks_change_no_attribute(state):
    def blocks():
        with devctx.device_guard(2, lazy=True) if state == "promised" else device(1), device(1):
            if state != "cold":
                with devctx.stream():
                    pass

    for gpu in {"cold": [], "all live": [0, 1]}.get(state, [1]):
        use(gpu)
    blocks()
    changes = count_changes()
    blocks()
    assert changes == []
    use(2), use(0)
    assert bool(changes) == (state != "all live")


def test_a_function_that_a_new_release_adds_counts_as_a_use():
    torch._C._cuda_getSomethingNew = driver.contexts
    cupy.cuda.runtime.freeSomethingNew = lambda: driver.contexts()
    with device(2):
        assert torch._C._cuda_getSomethingNew() == [2]
    assert cupy.cuda.runtime.freeSomethingNew() == [0, 2]


@pytest.mark.parametrize("state", ["waiting", "returning"])
def test_torchs_compiler_gets_past_hooked_functions(state):
    def function(x):
        torch.cuda.init()
        asked = cupy.cuda.runtime.getDevice(), torch._C._cuda_getDevice(), cupy.cuda.Device().id
        with cupy.cuda.Device(2), torch.cuda.device(2):
            x = x + 1
        return x, {*asked, gpu_of(cupy.asarray([1])), gpu_of(cupy.empty(1))}

    compiled = torch.compile(function, backend="eager")
    if state == "returning":
        use(1)
        assert compiled(torch.ones(1))[1] == {0}
    else:
        with device(1):
            assert compiled(torch.ones(1, device="cpu"))[1] == {1}
