"""What shows only before a framework is imported or has started."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx
from devctx import device

from ..support import installs, need, python

pytestmark = pytest.mark.isolated


def jax_has_started():
    return sys.modules["jax"]._src.xla_bridge.backends_are_initialized()


def test_importing_and_naming_import_nothing_else():
    program = "import sys, devctx; devctx.device('cuda:1'); print(*sys.modules)"
    imported = set(python("-c", program).stdout.split())
    assert not imported & {"numpy", "torch", "cupy", "jax", "paddle", "wrapt", "pynvml", "cuda"}


def test_a_program_that_only_opens_blocks_loads_no_other_part():
    with device("cpu"), device("meta"):
        need("torch").ones(1), need("jax")
    parts = "_gradients", "_tools", "_exchange", "_sharing", "autodiff", "compiled", "testing"
    assert not [x for x in sys.modules if x.startswith("devctx.") and set(x.split(".")) & {*parts}]


def test_supports_imports_no_framework():
    names = ("numpy", "torch", "cupy", "jax", "paddle", "numba")
    program = f"""if True:
        import sys, devctx
        for name in ("cpu", "meta", "cuda:99", "ipu"):
            print(*filter(devctx.device(name).supports, {names}))
        print(*set({names}) & set(sys.modules))
    """
    assert python("-c", program).stdout == "numpy torch jax paddle\ntorch\n\n\n\n"
    assert device("meta").supports(need("torch")) and not device("meta").supports(need("numpy"))
    with pytest.raises(ValueError, match="Did you mean 'torch'"):
        device("cpu").supports("tortch")


def test_another_thread_imports_jax_while_this_one_is_in_a_block():
    with device("cpu:1"), ThreadPoolExecutor(1) as pool:
        jnp = pool.submit(need, "jax.numpy").result()
        assert devctx.device_of(jnp.ones(1)) is device("cpu:1")
    assert type(jnp) is type(sys.modules["jax"]) is type(sys)


@pytest.mark.parametrize("ends", ["before the import", "after it"])
def test_a_thread_that_has_ended_does_not_slow_a_framework_down(ends):
    ready, end = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (devctx.set_device("meta"), ready.set(), end.wait()))
    thread.start(), ready.wait()
    if ends == "after it":
        assert type(need("torch")) is not type(sys)
    end.set(), thread.join()
    assert need("torch").ones(1).is_cpu and type(need("torch").nn) is type(need("torch")) is type(
        sys
    )


def test_only_the_target_of_a_conversion_is_imported():
    numpy = need("numpy")
    with device("cpu"):
        devctx.to(numpy.ones(2), "torch")
    assert {"torch", "cupy", "jax", "paddle"} & set(sys.modules) == {"torch"}


def test_frameworks_first_imported_inside_nested_blocks():
    with device("cpu:1"):
        with device("meta"):
            torch, jax = need("torch"), need("jax")
            assert torch.ones(1).is_meta and not jax_has_started()
        assert torch.ones(1).is_cpu
        assert jax.numpy.ones(1).devices() == {jax.devices()[1]}
    assert jax.numpy.ones(1).devices() == {jax.devices()[0]}


def test_a_framework_imported_while_a_decorated_generator_is_suspended():
    @device("meta")
    def generator():
        yield
        yield sys.modules["torch"].ones(1).is_meta

    suspended = generator()
    next(suspended)
    assert need("torch").ones(1).is_cpu
    assert next(suspended)


FIRST_USES = """
jnp.ones(2); jnp.asarray([1.0]); jnp.array(numpy.ones(2, 'f')); jax.device_put(1.0); jnp.arange(3)
jax.random.key(0); jax.jit(lambda: 1.0)(); jax.jit(jnp.sin)(1.0); jax.devices() and jnp.ones(2)
"""


def test_jax_is_not_started_by_a_block_and_follows_it_once_it_starts():
    """Each first use in a fork of its own, since JAX starts only once."""
    import os

    jax, numpy = need("jax"), need("numpy")
    for first in FIRST_USES.strip().replace("\n", ";").split(";"):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, first
            continue
        with device("cpu:1"):
            with device("cpu"), device("cpu:1"):
                devctx.info(), devctx.devices(), devctx.synchronize()
            started = jax_has_started()
            inside = eval(first, {"jax": jax, "jnp": jax.numpy, "numpy": numpy})
        outside = eval(first, {"jax": jax, "jnp": jax.numpy, "numpy": numpy})
        found = started, inside.devices(), outside.devices()
        os._exit(found != (False, {jax.devices()[1]}, {jax.devices()[0]}))


def test_jax_started_by_one_thread_follows_anothers_block():
    jax = need("jax")
    inside, lookup = threading.Barrier(2), jax._src.interpreters.pxla.get_default_device

    def work(index):
        with device(f"cpu:{index}"):
            inside.wait()
            if index:
                inside.wait()
            result = jax.numpy.ones(2)
            if not index:
                inside.wait()
            return devctx.device_of(result).index

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (0, 1))) == [0, 1]
    assert jax._src.interpreters.pxla.get_default_device is lookup


def test_a_virtual_cpu_that_jax_turns_out_to_lack():
    jax = need("jax")
    with device("cpu:9"), pytest.raises(devctx.DeviceUnavailableError, match="cpu:9"):
        jax.numpy.ones(1)
    assert devctx.device_of(jax.numpy.ones(1)) is device("cpu")


def test_torchs_renamed_private_backend_needs_no_plug_in():
    torch = need("torch")
    with pytest.raises(devctx.InvalidDeviceError):
        device("npu:1")
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", type("Backend", (), {"device_count": lambda: 2}))
    assert device(torch.device("npu:1")) is device("NPU:1") in devctx.devices()
    with device("npu:1"):
        assert torch.get_default_device() == torch.device("npu:1")
    with pytest.raises(devctx.DeviceUnavailableError, match="2 npu devices"), device("npu:2"):
        pass


def test_a_bridge_made_before_torch_is_imported_can_be_compiled():
    negative = devctx.bridge(need("numpy").negative, "numpy", out_like=lambda x: x)
    torch = need("torch")
    assert torch.compile(negative, fullgraph=True, backend="eager")(torch.ones(1)).tolist() == [-1]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_very_first_block_is_inside_compiled_code(fullgraph):
    torch = need("torch")

    @torch.compile(backend="eager", fullgraph=fullgraph)
    def function(x):
        with device("meta"):
            return torch.ones(1), x + 1

    if fullgraph:
        with pytest.raises(torch._dynamo.exc.Unsupported, match="open the block around"):
            function(torch.ones(1))
    else:
        assert function(torch.ones(1))[0].is_meta
    assert torch.ones(1).is_cpu


def test_a_framework_that_is_not_installed():
    numpy = need("numpy")
    sys.modules["paddle"] = None
    with device("cpu"), pytest.raises(ImportError, match="paddle cannot be imported; install it"):
        devctx.to(numpy.ones(1), "paddle")


@pytest.mark.isolated(env=installs.public_only)
@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "paddle"])
def test_the_public_routes_conform_too(name):
    from devctx import testing

    module = need("jax.numpy" if name == "jax" else name)
    assert testing.check_framework(name, lambda: module.zeros([2]))
    with device("cpu:1"), device("meta"):
        expected = {"torch": "meta", "jax": "cpu:1"}.get(name, "cpu")
        assert devctx.device_of(module.zeros([2])) is device(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="CuPy is installed on Linux only")
def test_cupy_can_be_imported_and_hooked_without_a_gpu():
    from devctx.runtimes.cuda.roster import roster

    cupy = need("cupy")
    with device("cpu"):
        assert device(cupy.cuda.Device(3)) is device("cuda:3")
    roster.update(start=False)
    assert [each.name for each in roster.libraries] == ["cupy"]
    assert (roster.broken, roster.unhooked) == ({}, [])
