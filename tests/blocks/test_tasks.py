"""A block belongs to its asyncio task, and a new task starts with the devices of its maker."""

import asyncio
import contextlib
import cProfile
import gc
import itertools
import sys
import warnings
import weakref

import pytest

import devctx
from devctx import device

from ..support import need, python

torch, jax = need("torch"), need("jax")
META, SECOND = device("meta"), device("cpu:1")
LOOPS = ["asyncio", "uvloop", "eager"]


def seen():
    """The device, once devctx and the frameworks are seen to agree on it."""
    named = devctx.current_device()
    assert torch.empty(1).is_meta == (named is META)
    assert named is META or devctx.device_of(jax.numpy.empty(1)) is named
    return named


def run_eagerly(main):
    async def eagerly():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        return await main

    return asyncio.run(eagerly())


@pytest.fixture(params=LOOPS)
def run(request):
    if request.param == "eager" and sys.version_info < (3, 12):
        pytest.skip("needs Python 3.12")

    runners = {"asyncio": asyncio.run, "eager": run_eagerly}
    yield runners.get(request.param) or need("uvloop").run
    assert seen() == "cpu"


async def looks(pauses=3):
    found = {seen()}
    for _ in range(pauses):
        await asyncio.sleep(0)
        found.add(seen())
    return found


async def in_a_block(guard, pauses=3):
    with guard:
        found = await looks(pauses)
    assert seen() == "cpu"
    return found


@pytest.mark.parametrize("pauses", list(itertools.permutations([1, 2, 3])))
def test_tasks_keep_their_own_blocks_and_a_third_has_none(run, pauses):
    async def main():
        holders = map(in_a_block, (META, SECOND, META), pauses)
        return await asyncio.gather(*holders, looks())

    assert run(main()) == [{META}, {SECOND}, {META}, {"cpu"}]


async def by_group():
    async with asyncio.TaskGroup() as group:
        child = group.create_task(looks())
    return child.result()


async def by_gather():
    return (await asyncio.gather(looks()))[0]


async def by_grandchild():
    return await asyncio.create_task(by_gather())


CHILDREN = {
    "wait_for": lambda: asyncio.wait_for(looks(), 600),
    "gather": by_gather,
    "shield": lambda: asyncio.shield(looks()),
    "grandchild": by_grandchild,
    **({"TaskGroup": by_group} if sys.version_info >= (3, 11) else {}),
}


@pytest.mark.parametrize("how", ["with", "decorator"])
@pytest.mark.parametrize("child", CHILDREN)
def test_a_child_starts_with_its_makers_device(run, child, how):
    async def plain():
        return await CHILDREN[child]()

    async def with_a_block():
        with META:
            return await plain()

    async def main():
        return await asyncio.gather(with_a_block() if how == "with" else META(plain)(), looks(9))

    assert run(main()) == [{META}, {"cpu"}]


def test_a_child_keeps_the_device_after_its_makers_block_and_may_open_its_own(run):
    async def child():
        await asyncio.sleep(0)
        with SECOND:
            inner = await looks()
        return inner, await looks()

    async def main():
        with META:
            task = asyncio.create_task(child())
        return await looks(), await task

    assert run(main()) == ({"cpu"}, ({SECOND}, {META}))


@pytest.mark.parametrize("when", ["before it starts", "in its block"])
def test_a_cancelled_task_cleans_up_on_its_device(run, when):
    log = []

    async def work():
        with META:
            try:
                await asyncio.sleep(60)
            finally:
                log.append(await looks())

    async def main():
        with SECOND:
            task = asyncio.create_task(work())
        if when == "in its block":
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(work(), 0.01)
        return seen()

    assert run(main()) == "cpu"
    assert log and all(each == {META} for each in log)


def test_an_async_generators_block_ends_whichever_task_closes_it(run):
    async def generator():
        with META:
            yield await looks()
            yield await looks()

    async def abandon():
        return await anext(steps := generator()), steps

    async def main():
        assert [each async for each in generator()] == [{META}] * 2
        first, left_open = await asyncio.create_task(abandon())
        with META:
            await left_open.aclose()
            assert await looks() == first == {META}
        return seen()

    assert run(main()) == "cpu"


def test_a_block_in_an_async_context_manager(run):
    @contextlib.asynccontextmanager
    async def made():
        with META:
            yield

    class Written:
        async def __aenter__(self):
            SECOND.__enter__()

        async def __aexit__(self, *error):
            SECOND.__exit__(*error)

    async def use(manager):
        async with manager:
            return await looks()

    async def main():
        return await asyncio.gather(use(made()), use(Written()), use(Written()), looks())

    assert run(main()) == [{META}, {SECOND}, {SECOND}, {"cpu"}]


def test_the_threads_block_is_every_tasks_and_a_new_thread_has_none(run):
    async def main():
        with SECOND:
            elsewhere = await asyncio.to_thread(seen)
        return elsewhere, await by_gather()

    with META:
        assert run(main()) == ("cpu", {META})


@pytest.mark.isolated
def test_set_device_stays_with_the_thread_unless_a_block_is_around_it():
    async def setter():
        with META:
            devctx.set_device(SECOND)
            assert await looks() == {SECOND}
        devctx.set_device(META)

    async def main():
        await asyncio.gather(setter(), in_a_block(SECOND, 1))
        return await by_gather()

    assert asyncio.run(main()) == {META} and seen() is META


@pytest.mark.isolated
def test_a_loop_without_a_block_in_a_task_is_left_alone():
    plain = asyncio.Handle._run
    with META:
        assert asyncio.run(looks()) == {META}
    assert asyncio.Handle._run is plain


def test_a_task_that_is_collected_takes_no_block_of_anothers():
    async def forever():
        with META:
            await asyncio.Future()

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    task = loop.create_task(forever())
    loop.run_until_complete(looks())
    loop.close()
    with META, warnings.catch_warnings():
        del task
        gc.collect()
        assert seen() is META
    assert seen() == "cpu"


@pytest.mark.isolated
@pytest.mark.parametrize("wait", [0, 0.001])
def test_the_first_blocks_of_a_process_are_kept_apart_too_and_no_profiler_is_needed(run, wait):
    async def holder(guard):
        with guard:
            await asyncio.sleep(wait)
            return await looks()

    async def main():
        return await asyncio.gather(holder(META), looks(), holder(SECOND), looks())

    with cProfile.Profile():
        assert run(main()) == [{META}, {"cpu"}, {SECOND}, {"cpu"}]


def test_a_task_that_is_made_by_its_class_inherits_too(run):
    async def main():
        with META:
            child = asyncio.Task(looks())
        return await child

    assert run(main()) == {META}


async def report_device(reader, writer):
    writer.write(" ".join(await looks()).encode())
    writer.close()


async def ask(server):
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    with contextlib.closing(writer):
        return (await reader.read()).decode()


@pytest.mark.parametrize("how", ["with", "decorator", "inherited"])
def test_a_servers_handlers_run_in_the_block_that_it_was_started_in(run, how):
    async def serve():
        async with await asyncio.start_server(report_device, "127.0.0.1") as server:
            with SECOND:  # A later block of the same task is none of the server's.
                return await ask(server)

    async def main():
        if how == "decorator":
            return await META(serve)()
        with META:
            if how == "with":
                return await serve()
            task = asyncio.create_task(serve())
        return await task

    assert run(main()) == "meta"


def test_a_server_keeps_its_device_as_a_child_does_and_another_gets_none(run):
    async def main():
        with META:
            first = await asyncio.start_server(report_device, "127.0.0.1")
        second = await asyncio.start_server(report_device, "127.0.0.1")
        async with first, second:
            with SECOND:
                return await ask(first), await ask(second)

    assert run(main()) == ("meta", "cpu")


def test_an_older_task_gets_no_block_through_a_callback(run):
    async def worker():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        return await looks()

    async def main():
        task = asyncio.create_task(worker())
        await asyncio.sleep(0)
        with META:
            asyncio.get_running_loop().call_soon(task.cancel)
            return await task

    assert run(main()) == {"cpu"}


def test_set_device_in_a_new_tasks_first_step_stays(run):
    async def setter():
        devctx.set_device(META)

    async def main():
        await in_a_block(SECOND)
        await asyncio.create_task(setter())
        return seen()

    with device("cpu"):
        assert run(main()) is META


def test_a_child_gets_no_block_of_a_decorated_generator_that_is_suspended(run):
    @META
    async def tokens():
        yield await looks()

    async def main():
        return [(inside, await by_gather()) async for inside in tokens()]

    assert run(main()) == [({META}, {"cpu"})]


def test_fastapi_handlers_on_different_devices(run):
    fastapi, httpx = need("fastapi"), need("httpx")
    app = fastapi.FastAPI()

    @app.middleware("http")  # It runs the handler in a task of its own.
    async def choose(request, call_next):
        with device(request.headers["device"]):
            return await call_next(request)

    @app.get("/chosen")
    async def chosen():
        return sorted(await looks())

    @app.get("/own")
    @SECOND
    async def own():
        return sorted(await by_gather())

    async def main():
        transport = httpx.ASGITransport(app=app)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            asked = itertools.product(["/chosen", "/own"], ["meta", "cpu"])
            calls = [client.get(path, headers={"device": name}) for path, name in asked]
            return [each.json() for each in await asyncio.gather(*calls)]

    assert run(main()) == [["meta"], ["cpu"], ["cpu:1"], ["cpu:1"]]


@contextlib.contextmanager
def by_a_generator(guard):
    with guard:
        yield


@contextlib.asynccontextmanager
async def by_an_async_generator(guard):
    with by_a_generator(guard):
        yield


class ByAClass:
    def __init__(self, guard):
        self.guard = guard

    def __enter__(self):
        self.guard.__enter__()

    def __exit__(self, *error):
        self.guard.__exit__(*error)


async def plain_tokens(guard):
    with guard:
        for _ in range(3):
            await asyncio.sleep(0)
            yield seen()
    yield seen()


async def managed_tokens(guard):
    async with by_an_async_generator(guard):
        for _ in range(3):
            await asyncio.sleep(0)
            yield seen()
    yield seen()


TOKENS = {
    "with": plain_tokens,
    "contextmanager": lambda guard: plain_tokens(by_a_generator(guard)),
    "asynccontextmanager": managed_tokens,
    "a class": lambda guard: plain_tokens(ByAClass(guard)),
}


@pytest.mark.parametrize("held_by", TOKENS)
@pytest.mark.parametrize("second_step", ["in a task", "in a coroutine in a task", "directly"])
def test_a_generator_keeps_its_block_when_each_step_is_a_task(run, second_step, held_by):
    tokens = TOKENS[held_by]

    async def wrapped(step):
        return await step

    async def consume(guard):
        steps = tokens(guard)
        found = [await asyncio.ensure_future(anext(steps))]
        while len(found) < 4:
            step = anext(steps)
            if second_step == "in a coroutine in a task":
                step = wrapped(step)
            found.append(await (step if second_step == "directly" else asyncio.ensure_future(step)))
        await steps.aclose()
        return [*found, seen()]

    async def main():
        return await asyncio.gather(consume(META), consume(SECOND), looks(20))

    earlier = set(devctx._blocks.stack.held)
    assert run(main()) == [[META] * 3 + ["cpu"] * 2, [SECOND] * 3 + ["cpu"] * 2, {"cpu"}]
    assert sys.getprofile() is None and devctx._blocks.stack.held.keys() <= earlier


@pytest.mark.isolated
@pytest.mark.parametrize("held_by", TOKENS)
def test_a_timeout_on_the_first_token_only(run, held_by):
    async def relay():
        first = await asyncio.wait_for(anext(steps := TOKENS[held_by](META)), 600)
        yield first
        async for each in steps:
            yield each

    async def consume():
        return [each async for each in relay()]

    async def main():
        return await asyncio.gather(consume(), looks(20))

    assert run(main()) == [[META] * 3 + ["cpu"], {"cpu"}]


def test_torchs_default_device_lasts_across_an_await_and_ends_with_the_block(run):
    async def main():
        others = asyncio.gather(looks())
        with SECOND:
            torch.set_default_device("meta")
            await asyncio.sleep(0)
            assert torch.empty(1).is_meta
            await others
            assert torch.empty(1).is_meta
        return await looks()

    assert run(main()) == {"cpu"}


def test_a_nested_loop_keeps_other_tasks_out_of_the_block_that_runs_it():
    async def main():
        loop = asyncio.get_running_loop()
        await in_a_block(META)
        other, task = asyncio.create_task(looks()), asyncio.current_task()
        with META:
            asyncio.tasks._leave_task(loop, task)  # This is what nest_asyncio does.
            while not other.done():
                loop._run_once()
            asyncio.tasks._enter_task(loop, task)
            return other.result(), seen()

    assert asyncio.run(main()) == ({"cpu"}, META)


def test_a_generator_that_another_task_has_stepped_is_closed_in_its_block(run):
    log = []

    async def tokens():
        with META:
            try:
                yield
            finally:
                log.append(seen())

    async def main():
        steps = tokens()
        await asyncio.ensure_future(anext(steps))
        with SECOND:
            await asyncio.ensure_future(steps.aclose())
            return await looks()

    assert run(main()) == {SECOND} and log == [META] and sys.getprofile() is None


def test_a_task_may_end_without_ever_being_suspended(run):
    async def main():
        return await asyncio.gather(in_a_block(META, 0), looks())

    assert run(main()) == [{META}, {"cpu"}]


def test_a_callback_runs_in_the_blocks_of_the_code_that_scheduled_it(run):
    log = []

    async def main():
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        with META:
            loop.call_soon(lambda: log.append(seen()))
            loop.call_later(0.001, lambda: log.append(seen()))
            future.add_done_callback(lambda _: log.append(seen()))
        loop.call_later(0.002, lambda: future.set_result(log.append(seen())))
        await future

    run(main())
    assert log == [META, META, "cpu", META]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
def test_an_eager_task_that_is_made_past_the_loop_keeps_its_makers_block():
    async def main():
        loop = asyncio.get_running_loop()
        with META:
            plain = asyncio.Task(looks(), loop=loop, eager_start=True)
        holder = asyncio.Task(in_a_block(SECOND), loop=loop, eager_start=True)
        return seen(), await plain, await holder

    assert asyncio.run(main()) == ("cpu", {META}, {SECOND})


def test_the_work_for_each_task_does_not_grow_with_their_number():
    class Written:
        async def __aenter__(self):
            META.__enter__()

        async def __aexit__(self, *error):
            META.__exit__(*error)

    async def one():
        async with Written():
            await asyncio.sleep(0)

    async def many(count):
        await asyncio.gather(*(one() for _ in range(count)))

    def calls_for_each(count):
        events = itertools.count()
        sys.setprofile(lambda *_: next(events))
        try:
            asyncio.run(many(count))
        finally:
            sys.setprofile(None)
        return next(events) / count

    calls_for_each(1)
    assert calls_for_each(1000) < 1.1 * calls_for_each(50)


def test_a_chain_of_tasks_does_not_pile_blocks_up():
    from devctx._blocks.stack import local

    async def link(left):
        with META:
            return await asyncio.create_task(link(left - 1)) if left else len(local.stack.blocks)

    assert asyncio.run(link(50)) == 2


@pytest.mark.isolated
def test_a_greenlet_in_a_task_may_begin_in_a_context_manager():
    greenlet = need("greenlet")

    async def main():
        return greenlet.greenlet(by_a_generator(META)(seen)).switch(), seen()

    assert asyncio.run(main()) == (META, "cpu")


@pytest.mark.parametrize("held_by", TOKENS)
@pytest.mark.parametrize("first_task", ["ends", "goes on"])
def test_a_generator_keeps_its_block_in_a_task_that_only_finds_it_later(run, held_by, first_task):
    streams, started, over = {}, asyncio.Event(), asyncio.Event()

    async def start():
        streams["a"] = TOKENS[held_by](META)
        await anext(streams["a"])
        started.set()
        if first_task == "goes on":
            await over.wait()

    async def finish():
        await started.wait()
        before = await looks()
        found = [await streams["a"].asend(None), await anext(streams["a"], None)]
        found += [each async for each in streams["a"]]
        over.set()
        return before, found, await looks()

    async def main():
        return await asyncio.gather(start(), finish(), looks(20))

    assert run(main()) == [None, ({"cpu"}, [META, META, "cpu"], {"cpu"}), {"cpu"}]


def test_a_task_that_only_refers_to_a_generator_is_not_in_its_block(run):
    async def main():
        await asyncio.ensure_future(anext(steps := plain_tokens(META)))
        found = await looks()
        await steps.aclose()
        return found

    assert run(main()) == {"cpu"}


def test_what_a_coroutine_has_scheduled_in_a_block_does_not_keep_its_variables(run):
    async def handler():
        with META:
            big = torch.empty(1)
            task = asyncio.create_task(asyncio.sleep(60))
            await asyncio.sleep(0)
            return weakref.ref(big), task, asyncio.get_running_loop().call_later(60, print)

    async def main():
        big, *pending = await handler()
        is_freed = big() is None
        for each in pending:
            each.cancel()
        return is_freed

    assert run(main())


def batches(guard, count=6):
    with guard:
        for _ in range(count):
            yield seen()


async def work_through(steps):
    found = []
    for each in steps:
        found.append(each)
        await asyncio.sleep(0)
    await asyncio.sleep(0)
    return found, seen()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
@pytest.mark.parametrize("first", [False, pytest.param(True, marks=pytest.mark.isolated)])
@pytest.mark.parametrize("through", [device, by_a_generator, ByAClass])
def test_workers_that_share_a_plain_generator_each_step_it_in_its_block(run, through, first):
    async def main():
        if not first:
            await in_a_block(SECOND)
        steps = batches(through(META))
        return await asyncio.gather(*(work_through(steps) for _ in range(3)), looks(20))

    assert run(main()) == [([META, META], "cpu")] * 3 + [{"cpu"}]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs Python 3.12")
def test_a_callback_steps_a_generator_in_its_block(run):
    async def first_step(steps):
        return next(steps)

    async def main():
        await in_a_block(SECOND)
        steps, loop = batches(META, 3), asyncio.get_running_loop()
        found = [await asyncio.ensure_future(first_step(steps))]
        for _ in range(3):
            loop.call_soon(lambda: found.append(next(steps, "ended")))
            loop.call_soon(lambda: found.append(seen()))
            found.extend(await looks(1))
        return found

    assert run(main()) == [META, *[META, "cpu", "cpu"] * 2, "ended", "cpu", "cpu"]


def test_workers_may_share_a_decorated_generator(run):
    async def main():
        steps = META(batches)(contextlib.nullcontext())
        return await asyncio.gather(*(work_through(steps) for _ in range(3)), looks(20))

    assert run(main()) == [([META, META], "cpu")] * 3 + [{"cpu"}]


def test_a_program_may_end_with_a_tasks_generator_in_its_block():
    program = """if True:
        import asyncio, devctx, torch
        def steps():
            with devctx.device("meta"):
                yield torch.empty(1).is_meta
        async def main():
            return next(kept)
        kept = steps()
        print(asyncio.run(main()), torch.empty(1).is_meta)
    """
    done = python("-c", program)
    assert (done.stdout, done.stderr) == ("True False\n", "")


@pytest.mark.parametrize("held_by", TOKENS)
def test_a_task_that_has_stepped_a_generator_leaves_its_block_when_the_first_ends_it(run, held_by):
    async def main():
        steps, turns = TOKENS[held_by](META), asyncio.Queue()

        async def step():
            await turns.get()
            found = await anext(steps)
            turns.task_done()
            await turns.get()
            return found, seen()

        other = asyncio.ensure_future(step())
        await anext(steps)
        turns.put_nowait("step")
        await turns.join()
        await steps.aclose()
        turns.put_nowait("look")
        return await other

    assert run(main()) == (META, "cpu")
