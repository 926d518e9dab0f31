"""Blocks and decorators, on torch's meta device and JAX's virtual CPUs."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx
from devctx import current_device, device

from ..support import installed, interrupts, need, paddle_or_none, python

torch, jax, paddle = need("torch"), need("jax"), paddle_or_none()
NAMES = ["cpu", "cpu:1", "meta"]


def seen():
    """The device, after checking that the frameworks which have it put new arrays there."""
    name = str(current_device())
    assert torch.empty(1).device.type == torch.get_default_device().type == name.split(":")[0]
    if name != "meta":
        assert devctx.device_of(jax.numpy.zeros(1)) is device(name)
    return name


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    yield
    assert (seen(), jax.config.jax_default_device) == ("cpu", None)
    assert torch._C._len_torch_function_stack() == 0


def test_nesting_re_entry_and_errors():
    for names in itertools.product(NAMES, repeat=3):
        with device(names[0]) as entered:
            assert entered is device(names[0])
            with pytest.raises(KeyError), device(names[1]):
                with device(names[2]):
                    assert seen() == names[2]
                assert seen() == names[1]
                raise KeyError
            assert seen() == names[0]


def test_a_framework_without_the_device_is_left_alone():
    with device("cpu:1"), device("meta"):
        assert devctx.device_of(jax.numpy.zeros(1)) is device("cpu:1")


def test_a_half_failed_entry_changes_nothing():
    with device("meta"):
        with (
            pytest.raises(devctx.DeviceUnavailableError, match="jax_num_cpu_devices"),
            device("cpu:9"),
        ):
            pass
        with pytest.raises(devctx.DeviceUnavailableError):
            devctx.set_device("cpu:9")
        assert seen() == "meta"


def test_frameworks_leaves_the_others_alone():
    with device("meta"), devctx.device_guard("cpu:1", frameworks=[jax]) as entered:
        assert entered is device("cpu:1") is devctx.device_of(jax.numpy.zeros(1))
        assert torch.empty(1).is_meta
    with pytest.raises(ValueError, match="Did you mean 'torch'"):
        devctx.device_guard("cpu", frameworks=["tortch"])


def test_set_device_lasts_until_the_block_around_it_ends():
    with device("cpu:1"):
        for name in NAMES * 100:
            assert devctx.set_device(name) is device(seen())
        assert len(devctx._blocks.stack.local.stack.blocks) <= 3
    assert seen() == "cpu"


@pytest.mark.parametrize("outer", ["cpu:1", "meta"])
@pytest.mark.parametrize("inner", NAMES)
def test_an_interrupt_at_any_line_leaves_the_outer_block_as_it_was(inner, outer):
    def block():
        with device(inner):
            pass

    with device(outer), torch.overrides.BaseTorchFunctionMode():
        modes = torch.overrides._get_current_function_mode_stack()
        for line in itertools.count(1):
            if not (interrupted := interrupts.at_line(line, block)):
                break
            if interrupted.before_exit_began:
                device(inner).__exit__(None, None, None)
            assert seen() == outer, interrupted
            assert torch.overrides._get_current_function_mode_stack() == modes, interrupted
    assert line > 30


@pytest.mark.isolated
def test_an_undo_that_fails_keeps_no_other_from_running():
    members = {"api_version": 1, "name": "failing", "module": "os", "kinds": {"meta": "meta"}}
    members |= dict.fromkeys(devctx.Framework.__abstractmethods__, lambda *_: None)
    members["guard"] = lambda self, where: lambda: lambda: 1 / 0
    devctx.register(type("Failing", (devctx.Framework,), members))
    with pytest.raises(ZeroDivisionError), device("meta"):
        pass
    assert seen() == "cpu"


def test_what_was_set_natively_is_overridden_and_restored():
    with jax.default_device(jax.devices("cpu")[1]), torch.device("cpu"), torch.device("meta"):
        with device("cpu"):
            assert seen() == "cpu"
        assert torch.empty(1).is_meta and torch._C._len_torch_function_stack() == 2
        assert devctx.device_of(jax.numpy.zeros(1)) is device("cpu:1")


def test_a_thousand_blocks_use_one_mode_and_the_cpu_none():
    with contextlib.ExitStack() as stack:
        for name in itertools.islice(itertools.cycle(["cpu", "meta"]), 1000):
            stack.enter_context(device(name))
            assert torch._C._len_torch_function_stack() == (name == "meta")
        assert seen() == "meta"


@pytest.mark.parametrize("seed", range(30))
def test_torchs_own_guards_corrupt_nothing(seed):
    choose = random.Random(seed).choice

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def run(expected, depth, may_set):
        for _ in range(3 if depth < 4 else 0):
            name, action = choose(["cpu", "meta"]), choose(["devctx", "torch", "set", "mode"])
            before = torch.overrides._get_current_function_mode_stack()
            if action == "set" and may_set:  # torch itself cannot take this inside its own block
                torch.set_default_device(expected := name)
            elif action != "set":
                with {"devctx": device, "torch": torch.device, "mode": lambda _: Counting()}[
                    action
                ](name):
                    run(expected if action == "mode" else name, depth + 1, action == "devctx")
                assert torch.overrides._get_current_function_mode_stack() == before
            assert torch.empty(1).device.type == torch.get_default_device().type == expected

    with device("cpu"):  # which undoes set_default_device
        run("cpu", 0, True)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.overrides.BaseTorchFunctionMode])
def test_a_factory_follows_its_generator_and_a_data_loader_works(mode):
    data = torch.utils.data.TensorDataset(torch.arange(6))
    with device("meta"), mode():
        assert torch.randperm(3, generator=torch.Generator()).is_cpu
        weighted = torch.utils.data.WeightedRandomSampler([1] * 6, 6, replacement=False)
        for options in ({"shuffle": True}, {"sampler": weighted}):
            batches = torch.utils.data.DataLoader(data, 2, **options)
            assert sorted(torch.cat([x for (x,) in batches]).tolist()) == list(range(6))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.isolated
def test_a_data_loader_loads_on_the_host_with_or_without_workers(workers):
    rows = [(torch.ones(1), 7)] * 2
    with device("meta"):
        for batch in torch.utils.data.DataLoader(rows, num_workers=workers):
            assert [x.device.type for x in (*batch, torch.ones(1))] == ["cpu", "cpu", "meta"]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_fullgraph_function_is_compiled_and_follows_the_block(backend):
    @torch.compile(fullgraph=True, backend=backend)
    def function():
        return torch.ones(2) + torch.compiler.is_compiling(), torch.compiler.is_compiling()

    for name in ("meta", "cpu", "meta"):
        with device(name):
            result, was_compiled = function()
        assert (result.device.type, was_compiled) == (name, True)


META = device("meta")


def by_name(x):
    with devctx.device("meta"):
        return torch.ones(2), x + 1


def by_object(x):
    with META:
        return torch.ones(2), x + 1


@META
def by_decorator(x):
    return torch.ones(2), x + 1


@pytest.mark.parametrize("function", [by_name, by_object, by_decorator])
def test_a_block_inside_compiled_code_works_or_says_why_not(function):
    torch.compiler.reset()
    for _ in range(2):
        made, moved = torch.compile(lambda x: function(x), backend="eager")(torch.zeros(1))
        assert made.is_meta and moved.tolist() == [1]
    torch.compiler.reset()
    with pytest.raises(
        torch._dynamo.exc.Unsupported, match=r"open the block around the compiled|enter a `Device`"
    ):
        torch.compile(lambda x: function(x), backend="eager", fullgraph=True)(torch.zeros(1))


def test_blocks_belong_to_their_thread():
    with device("meta"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(seen).result() == "cpu"
        assert pool.submit(current_device()(seen)).result() == "meta"
        with pytest.raises(devctx.DevctxError, match="not in a block"):
            pool.submit(device("meta").__exit__, None, None, None).result()


def test_one_guard_in_many_threads():
    guard, together = devctx.device_guard("meta", frameworks=["torch"]), threading.Barrier(8)

    def work(_):
        with guard, guard:
            together.wait()
            inside = seen()
        return inside, seen()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(8))) == {("meta", "cpu")}


def test_a_decorated_function_keeps_its_nature():
    def plain(a, *, function=1):
        "Words."

    def generator():
        yield

    async def coroutine():
        pass

    async def async_generator():
        yield

    checks = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    for each in (plain, generator, coroutine, async_generator):
        for ask in (*checks, inspect.signature, inspect.getdoc):
            assert ask(META(each)) == ask(each)
    assert META(plain)(1, function=2) is None
    with pytest.raises(TypeError, match="decorates a function"):
        META(3)


def test_a_generator_has_its_device_only_while_it_runs():
    log = []

    @META
    def generator():
        try:
            log.append((yield seen()))
            with device("cpu:1"):
                yield seen()
                yield seen()
        except KeyError:
            yield seen()
        finally:
            log.append(seen())
        return "done"

    first, second = generator(), generator()
    assert [next(first), seen(), first.send("sent"), seen()] == ["meta", "cpu", "cpu:1", "cpu"]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(next, first).result() == "cpu:1"
    assert [first.throw(KeyError()), seen()] == ["meta", "cpu"]
    with pytest.raises(StopIteration, match="done"):
        next(first)
    next(second), second.close()
    assert log == ["sent", "meta", "meta"]


def test_torchs_own_block_may_be_held_across_a_yield():
    @device("cpu")
    def generator():
        with torch.device("meta"):
            yield torch.empty(1).is_meta
            yield torch.empty(1).is_meta
        yield torch.empty(1).is_meta

    assert [(meta, seen()) for meta in generator()] == [
        (True, "cpu"),
        (True, "cpu"),
        (False, "cpu"),
    ]


def behind_another_decorator(function):
    return functools.wraps(function)(lambda *args: function(*args))


@pytest.mark.parametrize("disguise", [lambda f: f, behind_another_decorator])
def test_a_hundred_interleaved_tasks_some_cancelled(disguise):
    wrong, ended = [], []

    async def work(name):
        try:
            for _ in range(5):
                wrong.append(seen() != name)
                await asyncio.sleep(0)
        finally:
            await asyncio.sleep(0)
            ended.append(seen() == name)

    async def main():
        names = itertools.islice(itertools.cycle(NAMES), 100)
        tasks = [asyncio.create_task(device(name)(disguise(work))(name)) for name in names]
        for task in tasks[::40]:
            await asyncio.sleep(0)
            task.cancel()
            assert seen() == "cpu"
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert sum(isinstance(each, asyncio.CancelledError) for each in asyncio.run(main())) == 3
    assert len(wrong) > 480 and not any(wrong) and ended == [True] * 100


def test_an_async_generator_sent_to_thrown_into_closed_and_abandoned():
    log = []

    @META
    async def generator():
        try:
            log.append((yield seen()))
            await asyncio.sleep(0)
            yield seen()
        except KeyError:
            yield seen()
        finally:
            await asyncio.sleep(0)
            log.append(seen())

    async def main():
        assert [(name, seen()) async for name in generator()] == [("meta", "cpu")] * 2
        thrown, abandoned = generator(), generator()
        await anext(thrown), await anext(abandoned)
        assert await thrown.asend("sent") == await thrown.athrow(KeyError()) == "meta"
        await thrown.aclose()
        return abandoned

    asyncio.run(main())
    assert log == [None, "meta", "sent", "meta", "meta"]


def test_paddles_static_mode_is_named():
    paddle.enable_static()
    try:
        with pytest.warns(devctx.DevctxWarning, match="static graph"), device("cpu"):
            pass
        with pytest.raises(devctx.ExchangeError, match="static graph"):
            devctx.to(torch.ones(1), "paddle")
    finally:
        paddle.disable_static()


def test_synchronize_waits_for_jax_on_the_cpu():
    x = jax.numpy.ones((600, 600))
    result = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: y @ x / 600, x))(x)
    devctx.synchronize("cpu")
    assert result.is_ready()


def test_a_decorated_function_may_step_a_generator_that_holds_a_block():
    def generator():
        with META:
            yield seen()
            yield seen()

    stepped = generator()
    assert [device("cpu")(next)(stepped), *stepped] == ["meta", "meta"]


def test_a_decorated_task_may_abandon_a_generator_that_holds_a_block():
    async def generator():
        with META:
            yield

    @device("cpu")
    async def main():
        async for _ in generator():
            break
        for _ in range(3):  # the loop closes it in a task of its own
            await asyncio.sleep(0)
        return seen()

    assert asyncio.run(main()) == "cpu"


@pytest.mark.parametrize("by", ["with", "an ExitStack"])
def test_a_generators_block_ends_inside_later_ones_on_the_same_device(by):
    def plain():
        with META:
            yield

    def stacked():
        with contextlib.ExitStack() as stack:
            stack.enter_context(META)
            yield

    next(steps := plain() if by == "with" else stacked())
    with device("cpu:1"):
        with META:
            next(steps, None)
            assert seen() == "meta"
        assert seen() == "cpu:1"
    assert seen() == "cpu"


@pytest.mark.isolated
@pytest.mark.parametrize(("outer", "chosen"), [("meta", "cpu"), ("cpu", "meta")])
def test_set_device_outlasts_torchs_own_block_around_it(outer, chosen):
    with torch.device(outer):
        devctx.set_device(chosen)
        assert seen() == chosen
    assert seen() == chosen


@pytest.mark.parametrize("outer", [contextlib.nullcontext(), device("cpu:1"), META])
def test_a_dataset_may_hold_a_block_across_its_yields(outer):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield torch.empty(1).device.type
            with META:
                for _ in range(3):
                    yield torch.empty(1).device.type
            yield torch.empty(1).device.type

    META(seen)()
    loader = torch.utils.data.DataLoader(Rows(), batch_size=None)
    with outer:
        here = seen()
        for _ in range(2):
            assert [(x, seen()) for x in loader] == [
                (x, here) for x in ["cpu", *["meta"] * 3, "cpu"]
            ]
        assert list(itertools.islice(loader, 2)) == ["cpu", "meta"] and seen() == here


@pytest.mark.parametrize("compiled", [False, True])
def test_normal_is_a_factory_only_when_it_is_given_a_size(compiled):
    if compiled and torch.__version__ >= (2, 16):
        pytest.skip("this torch's compiler does not show the call to a mode")
    host = torch.ones(2)

    def make():
        by_size = torch.normal(0.0, 1.0, size=(2,)), torch.normal(0.0, 1.0, (2,))
        return *by_size, torch.normal(host, 1.0), torch.normal(mean=0.0, std=host)

    with META:
        made = (torch.compile(make, backend="eager", fullgraph=True) if compiled else make)()
    assert [x.device.type for x in made] == ["meta", "meta", "cpu", "cpu"]


GREENLETS = """
from gevent import monkey
if {patched}:
    monkey.patch_all()
import gevent, torch, devctx

def job(name, pause):
    seen = set()
    with devctx.device(name):
        for _ in range(3):
            gevent.sleep(pause)
            seen |= {{torch.empty(1).device.type, str(devctx.current_device())}}
    return seen, torch.empty(1).device.type

jobs = [gevent.spawn(job, *each) for each in [("meta", 0.001), ("meta", 0.002), ("cpu", 0.001)]]
assert [each.get() for each in jobs] == [({{"meta"}}, "cpu")] * 2 + [({{"cpu"}}, "cpu")]
assert torch.empty(1).is_cpu and devctx.current_device() == "cpu"
with devctx.device("meta"):
    assert gevent.spawn(torch.empty, 1).get().is_meta
"""


@pytest.mark.parametrize("patched", [False, True])
def test_each_greenlet_keeps_its_own_blocks(patched):
    assert installed("gevent") or need("gevent")
    assert not python("-c", GREENLETS.format(patched=patched)).stderr
