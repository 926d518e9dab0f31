"""The private APIs of the frameworks, and what devctx does when one of them fails its trial."""

import contextlib
import importlib
import itertools
import operator
import os
import pkgutil
import re
import threading
from unittest import mock

import pytest

import devctx
from devctx import device
from devctx._base import private
from devctx._base.hooks import Hooks
from devctx.plugin import Hook

from ..support import ROOT, installed, need, paddle_or_none
from ..support.breaking import GONE, GPU_APIS, OTHER_APIS, broken, fallbacks, gives

pytestmark = pytest.mark.isolated
numpy, torch, jax, paddle = need("numpy"), need("torch"), need("jax"), paddle_or_none()
need("torch._dynamo"), need("jax.extend.core")  # They use some of the names as they are imported.
#: Only the newer releases of torch have these.
NEWER = {
    "torch's exchange of two storages' memory": hasattr(torch.UntypedStorage, "_swap_data_ptr_"),
    "torch's state for its threads": hasattr(torch._C, "_remove_obj_from_tls"),
}
ABSENT = {name for name, is_there in NEWER.items() if not is_there}


def load_adapters():
    names = filter(installed, ("torch", "jax", "paddle"))
    for name, folder in itertools.product(names, ("_adapters", "_bridge")):
        package = importlib.import_module(f"devctx.{folder}.{name}")
        for module in pkgutil.iter_modules(package.__path__):
            # Their trials import these.
            if module.name not in ("mode_stack", "direct_entry", "dispatch_modes"):
                importlib.import_module(f"{package.__name__}.{module.name}")


def blocks_place_tensors():
    with device("meta"):
        with device("cpu"):
            assert torch.ones(1).is_cpu
        assert torch.ones(1).is_meta
        assert next(iter(torch.utils.data.DataLoader([1], shuffle=True))).is_cpu
    assert torch.ones(1).is_cpu


def compiled_code_calls_devctx_eagerly():
    negative = devctx.bridge(numpy.negative, "numpy")

    @torch.compile(backend="eager")
    def function(x):
        with device("meta"):
            made = torch.ones(1)
        return made, negative(x) + 1, devctx.to(x, "numpy").ctypes.data

    x = torch.ones(1)
    made, y, address = function(x)
    assert (made.is_meta, y.tolist(), address) == (True, [0], x.data_ptr())


def pytrees_are_converted_or_reported():
    class Box:
        def __init__(self, x):
            self.x = x

    torch.utils._pytree.register_pytree_node(Box, lambda b: ([b.x], None), lambda xs, _: Box(*xs))
    with pytest.warns(devctx.DevctxWarning, match="register_container"):
        assert isinstance(devctx.to([torch.ones(1), Box(torch.ones(1))], "numpy")[0], numpy.ndarray)


def tangents_are_not_dropped():
    x = torch.ones(2)
    assert devctx.to(x, "numpy").ctypes.data == x.data_ptr()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(devctx.ExchangeError):
        devctx.to(torch.autograd.forward_ad.make_dual(x, x), "numpy")


def torch_gets_its_gradients():
    square = devctx.bridge(numpy.square, "numpy", backward=lambda g, x: 2 * g * x, out_like=abs)
    x = torch.full([1], 3.0, requires_grad=True)
    y = square(x)
    y.backward(retain_graph=True)
    y.backward()
    gradient = torch.func.grad(lambda x: square(x).sum())
    assert x.grad == 12
    assert gradient(x.detach()) == torch.compile(gradient, backend="aot_eager")(x.detach()) == 6


def a_second_run_is_right_or_refused():
    ones = numpy.ones((4, 16), "float32")

    def gradient(function, transform):
        bridged = transform(devctx.bridge(function, "torch", out_like=lambda x: x))
        return jax.grad(lambda x: (bridged(x) ** 2).sum())(ones)

    for transform in (jax.jit, jax.checkpoint):
        assert (gradient(lambda x: 3 * x, transform) == 18).all()
    norm = torch.nn.BatchNorm1d(16)
    for impure, right in ((torch.nn.Dropout(), {0, 8}), (norm, {0})):
        try:
            found = set(gradient(impure, jax.checkpoint).ravel().round(3).tolist())
        except Exception as error:
            assert "run a second time" in str(error) and fallbacks()
        else:
            assert found == right and norm.num_batches_tracked == (impure is norm)
    assert set(gradient(torch.nn.Dropout(), lambda f: f).ravel().tolist()) == {0, 8}


def blocks_place_jaxs_arrays():
    with device("cpu:1"):
        with device("cpu"):
            assert jax.numpy.ones(1).devices() == {jax.devices()[0]}
        assert jax.numpy.ones(1).devices() == {jax.devices()[1]}
    assert jax.numpy.ones(1).devices() == {jax.devices()[0]}


def conforms(name):
    return lambda: devctx.testing.check_framework(name)


#: For each API: a name of it, a changed meaning of that name, and what must be right all the same.
APIS = {
    "torch's stack of function modes": (
        "torch._C:_len_torch_function_stack",
        gives(0),
        blocks_place_tensors,
    ),
    "torch's marks for a function that is not to be compiled": (
        "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
        gives(None),
        compiled_code_calls_devctx_eagerly,
    ),
    "torch's switch for function modes": (
        "torch._C:DisableTorchFunction",
        lambda _: contextlib.nullcontext,
        conforms("torch"),
    ),
    "torch's registry of pytrees": (
        "torch.utils._pytree:SUPPORTED_NODES",
        lambda nodes: {**nodes, dict: nodes[list]},
        pytrees_are_converted_or_reported,
    ),
    "torch's level of forward-mode AD": (
        "torch.autograd.forward_ad:dual_level",
        gives(contextlib.nullcontext()),
        tangents_are_not_dropped,
    ),
    "torch's test for a torch.func transform": (
        "torch._C:_are_functorch_transforms_active",
        gives(False),
        torch_gets_its_gradients,
    ),
    "torch's flags of a backward pass": (
        "torch._C:_autograd._get_current_graph_task_keep_graph",
        gives(False),
        torch_gets_its_gradients,
    ),
    "torch's dispatch modes": (
        "torch.utils._python_dispatch:TorchDispatchMode",
        lambda _: contextlib.nullcontext,
        a_second_run_is_right_or_refused,
    ),
    "JAX's setting of the default device": (
        "jax._src.interpreters.pxla:get_default_device",
        gives(None),
        blocks_place_jaxs_arrays,
    ),
    "JAX's record of its start": (
        "jax._src.xla_bridge:backends_are_initialized",
        gives(False),
        blocks_place_jaxs_arrays,
    ),
    "JAX's rules for checkpoints and loops": (
        "jax.interpreters.partial_eval:partial_eval_jaxpr_custom_rules",
        lambda _: {},
        a_second_run_is_right_or_refused,
    ),
    "JAX's callback with buffers": (
        "jax.experimental.buffer_callback:buffer_callback",
        gives(lambda x: x),
        a_second_run_is_right_or_refused,
    ),
}


def cases():
    for name in APIS:
        yield pytest.param(name, id=re.sub(r"\W+", "-", name.lower()))


def test_each_is_used_in_the_installed_releases():
    load_adapters()
    for name in private.apis.keys() - GPU_APIS.keys() - ABSENT:
        private.apis[name]()
    assert fallbacks() == []


def test_each_is_tested_here_and_listed_in_the_manual():
    source = "".join(path.read_text() for path in (ROOT / "devctx").rglob("*.py"))
    declared = set(re.findall(r'@private_api\(\s*"(.*?)",', source))
    manual = (ROOT / "docs" / "internals.md").read_text()
    assert declared == APIS.keys() | GPU_APIS.keys() | OTHER_APIS
    assert len(declared) <= 18
    assert [name for name in declared if f"| {name} |" not in manual] == []


@pytest.mark.parametrize("how", ["gone", "changed"])
@pytest.mark.parametrize("name", list(cases()))
def test_one_that_is_broken_is_named_and_costs_no_result(name, how):
    path, changed, stays_right = APIS[name]
    with broken(path, GONE if how == "gone" else changed):
        load_adapters()
        private.apis[name]()
    stays_right()
    (said,) = [x for x in fallbacks() if not x.startswith(tuple(ABSENT))]
    assert said.startswith(name)


def test_warp_follows_blocks_without_its_private_attribute():
    warp = need("warp")
    with broken("warp._src.context:Runtime.get_device", gives(None)):
        devctx.device("cpu").native("numpy"), devctx.info()
        private.apis["Warp's default device"]()
    warp.set_device("cpu")  # It started while broken, and so found no default.
    assert devctx.testing.check_framework("warp", lambda: warp.zeros(2))
    assert fallbacks()[0].startswith("Warp's default device")


def test_share_memory_raises_where_a_view_cannot_be_left_the_old_memory():
    x = torch.ones(1 << 18)
    view = devctx.to(x, "numpy")
    with mock.patch.object(torch.UntypedStorage, "_swap_data_ptr_", create=True):
        for _ in range(2):
            with pytest.raises(devctx.ExchangeError, match="Share a clone"):
                x.share_memory_()
    assert view.ctypes.data == x.data_ptr() and view.all()
    assert fallbacks()[0].startswith("torch's exchange of two storages' memory")
    del view
    assert x.share_memory_().is_shared()


def test_a_trial_runs_once_and_an_interrupt_is_no_verdict():
    outcomes = [KeyboardInterrupt(), TypeError("takes 3 arguments\nand more")]

    @private.private_api("an API", fallback="it is slower")
    def api():
        raise outcomes.pop(0)

    with pytest.raises(KeyboardInterrupt):
        api()
    assert fallbacks() == [] and api() is api() is None
    assert fallbacks() == ["an API is not used (TypeError: takes 3 arguments), so it is slower."]


@pytest.mark.parametrize(
    "stays_right",
    sorted({each.__name__ for _, _, each in APIS.values()} - {"<lambda>"}),
)
def test_with_all_of_them_turned_off(stays_right):
    os.environ["DEVCTX_PUBLIC_ONLY"] = "1"
    globals()[stays_right]()
    assert fallbacks() and all("DEVCTX_PUBLIC_ONLY" in said for said in fallbacks())


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "paddle"])
def test_the_public_routes_conform_too(name):
    os.environ["DEVCTX_PUBLIC_ONLY"] = "1"
    module = need("jax.numpy" if name == "jax" else name)
    assert devctx.testing.check_framework(name, lambda: module.zeros([2]))
    with device("cpu:1"), device("meta"):
        expected = {"torch": "meta", "jax": "cpu:1"}.get(name, "cpu")
        assert devctx.device_of(module.zeros([2])) is device(expected)


@pytest.mark.parametrize(("cls", "name"), [(list, "__init__"), (range, "__new__")])
def test_a_hook_on_a_constructor_that_a_vectorcall_bypasses_is_refused(cls, name):
    with pytest.raises(AttributeError, match="vectorcall"):
        Hooks().add([Hook(cls, name, lambda original: original)])


def test_a_hook_serves_other_threads_during_a_second_trial():
    hooks, found = Hooks(), []

    def trial():
        thread = threading.Thread(target=lambda: found.append(operator.neg(1)))
        thread.start(), thread.join()
        operator.neg(1)

    hooks.add([Hook(operator, "neg", lambda original: lambda x: "hooked")])
    try:
        hooks.install()
        hooks.add([Hook(operator, "neg", gives(0), reached_by=trial)])
    finally:
        hooks.reduce(lambda: 0)
    assert found == ["hooked"] and operator.neg(1) == -1


def test_a_hook_that_its_trial_call_does_not_reach_is_refused():
    hooks = Hooks()
    hooks.add([Hook(operator, "neg", gives(0), reached_by=lambda: operator.neg("not called"))])
    with pytest.raises(RuntimeError, match=r"got past the hook on operator\.neg"):
        hooks.add([Hook(operator, "neg", gives(0), reached_by=lambda: -1)])
    assert operator.neg(1) == -1 and type(operator.neg) is type(len)
