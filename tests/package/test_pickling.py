"""What is sent to another process works there, with nothing imported beforehand."""

import functools
import inspect
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

import devctx

from ..support import need, python

META = devctx.device("meta")


def work():
    return devctx.current_device()


@META
def decorated():
    return devctx.current_device()


async def coroutine():
    pass


class Model:
    def where(self):
        return devctx.current_device()


def rebound():
    return devctx.current_device()


rebound = META(rebound)
Model.rebound = META(Model.where)


def test_decorated_functions_run_in_a_process_pool():
    functions = [META(work), decorated, rebound, META(Model().where), META(functools.partial(work))]
    functions.append(devctx.device("cpu:1")(META(work)))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert [pool.submit(each).result() for each in functions] == [META] * len(functions)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_each_protocol_takes_them(protocol):
    for function in (META(work), decorated, rebound):
        assert pickle.loads(pickle.dumps(function, protocol))() is META


def test_they_keep_their_nature():
    assert inspect.iscoroutinefunction(META(coroutine))
    assert (META(work).__name__, inspect.signature(META(work))) == ("work", inspect.signature(work))
    assert Model().rebound() is META and inspect.isfunction(META(work))


def test_a_scripts_own_functions_go_by_value():
    program = """if True:
        import sys, cloudpickle, jax, devctx
        def work(): return devctx.current_device()
        work = devctx.device("meta")(work)
        @devctx.device("cpu:1")
        @jax.jit
        def jitted(): return 1
        print(cloudpickle.dumps((work, jitted)))
    """
    load = f"import pickle; work, jitted = pickle.loads({python('-c', program).stdout})"
    python("-c", f"{load}; assert (work(), jitted().device.id) == ('meta', 1)")


@pytest.mark.parametrize(
    ("sent", "check"),
    [
        (devctx.set_device, "x('meta') == 'meta'"),
        (devctx.to, "x({}) == {}"),
        (devctx.info, "x()['current_device'] == 'cpu'"),
        (devctx.stream, "x.__name__ == 'stream'"),
        (devctx.ExchangeError("why"), "isinstance(x, BufferError) and str(x) == 'why'"),
        (devctx.bridge(abs, "numpy"), "x.fn is abs"),
        (META(lambda: devctx.current_device()), "x() == 'meta'"),
    ],
    ids=["set_device", "to", "info", "stream", "error", "bridge", "decorated lambda"],
)
def test_loading_in_a_fresh_process(sent, check):
    data = (need("cloudpickle") if "x()" in check else pickle).dumps(sent)
    python("-c", f"import pickle; x = pickle.loads({data!r}); assert {check}")


@pytest.mark.parametrize(
    "start",
    [
        "import devctx, torch; devctx.device('cpu')",
        "import devctx; devctx.set_device('cpu'); import torch",
    ],
)
def test_torch_loads_a_checkpoint_with_a_device_in_it(start, tmp_path):
    need("torch").save({"args": {"device": META}}, tmp_path / "checkpoint.pt")
    loading = f"print(repr(torch.load({str(tmp_path / 'checkpoint.pt')!r})['args']['device']))"
    assert python("-c", f"{start}; {loading}").stdout == "devctx.device('meta')\n"
