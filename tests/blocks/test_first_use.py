"""Blocks that are opened before a framework is imported or has started."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx
from devctx import device

from ..support import need
from ..support.races import once_at

pytestmark = pytest.mark.isolated


def jax_has_started():
    return sys.modules["jax"]._src.xla_bridge.backends_are_initialized()


def test_another_thread_imports_jax_while_this_one_is_in_a_block():
    with device("cpu:1"), ThreadPoolExecutor(1) as pool:
        jnp = pool.submit(need, "jax.numpy").result()
        assert devctx.device_of(jnp.ones(1)) is device("cpu:1")
    assert type(jnp) is type(sys.modules["jax"]) is type(sys)


@pytest.mark.parametrize("form", ["with", "a decorated generator"])
def test_another_threads_import_ends_just_as_a_block_opens(form):
    from devctx._blocks.stack import Stack

    def steps():
        yield sys.modules["torch"].ones(1).is_meta

    async def main():
        # By then the plan is made, and the block is yet to be seen.
        once_at(Stack.running, "call", lambda: pool.submit(need, "torch").result())
        if form == "with":
            with device("meta"):
                return next(steps())
        return next(device("meta")(steps)())

    with ThreadPoolExecutor(1) as pool:
        assert asyncio.run(main())
    assert need("torch").ones(1).is_cpu


CALLS = {
    "ones": lambda ones: ones(1),
    "tensor": lambda tensor: tensor([1]),
    "asarray": lambda asarray: asarray([1]),
    "randn": lambda randn: randn(1),
    "arange": lambda arange: arange(1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_factory_that_another_thread_has_imported_follows_this_ones_block(name):
    with device("meta"), ThreadPoolExecutor(1) as pool:
        factory = pool.submit(lambda: getattr(need("torch"), name)).result()
        assert CALLS[name](factory).is_meta
    assert type(factory) is type(len)


def test_torch_compiles_while_an_idle_worker_is_yet_to_catch_up():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(devctx.set_device, "meta").result()
        torch = need("torch")
        add = torch.compile(lambda x: x + torch.ones(2), backend="aot_eager", fullgraph=True)
        assert add(torch.arange(2)).tolist() == [1, 2]
        assert pool.submit(torch.ones, 1).result().is_meta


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


def test_a_block_sets_the_current_device_of_one_of_torchs_accelerators():
    torch = need("torch")
    backends = torch.utils.backend_registration
    if not hasattr(backends, "_setup_privateuseone_for_python_backend"):
        pytest.skip("needs a torch with backends in Python")
    members = {"device_count": lambda: 2, "current_device": lambda: 0, "is_available": lambda: True}
    backends._setup_privateuseone_for_python_backend("npu", type("Backend", (), members))
    calls = []
    # Such a backend has no current device of its own, so torch's calls to set it are what shows.
    sys.setprofile(
        lambda frame, event, _: (
            event == "call"
            and frame.f_code is torch.accelerator.set_device_index.__code__
            and calls.append(frame.f_locals["device"])
        )
    )
    with device("npu:1") as entered:
        assert calls == [1] and entered.xp is torch
    sys.setprofile(None)
    assert calls == [1, 0]
