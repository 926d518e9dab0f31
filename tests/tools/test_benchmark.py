"""`benchmark` on the host. Only lower bounds on time are tested, which no slow machine can miss."""

import itertools
import json
import time
import types

import pytest

import devctx
from devctx import benchmark

from ..support import need

torch, jax = need("torch"), need("jax")


@pytest.fixture
def clock(monkeypatch):
    """The timer's clock, which moves only when the test moves it."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr("devctx._tools.sampling.perf_counter", lambda: clock.now)
    return clock


def test_the_calls_and_the_result():
    seen = []

    def work():
        time.sleep(0.002 if seen else 0.02)
        seen.append(torch.ones(1).device.type)

    timing = benchmark(work, device="meta", warmup=2, repeat=5)
    assert seen == ["meta"] * 8 and devctx.current_device() == "cpu"
    assert timing.first >= 0.02 and len(timing.times) == 5 and min(timing.times) >= 0.002
    _, low, middle, high, _ = sorted(timing.times)
    assert (timing.median, timing.iqr, timing.peak_memory) == (
        middle,
        pytest.approx(high - low),
        None,
    )
    assert json.loads(json.dumps(timing.to_dict()))["times"] == timing.times
    assert " on meta (IQR " in str(timing)


@pytest.mark.parametrize("warmup", [0, 1, 3])
@pytest.mark.parametrize("stalled", [(), (0,), (1,), (2,), (3,), (1, 2), (50,), (1, 150)])
def test_a_quick_function_is_called_many_times_for_each_sample(clock, warmup, stalled):
    """The machine may stall the thread in any of the calls by which their number is chosen."""
    calls = itertools.count()

    def quick():
        clock.now += 0.004 if next(calls) in stalled else 1e-5

    timing = benchmark(quick, warmup=warmup)
    assert timing.median == pytest.approx(1e-5) and len(timing.times) == 200
    assert 99 <= next(calls) / len(timing.times) <= 210


@pytest.mark.parametrize(("warmup", "expected"), [(0, 1 + 5), (1, 1 + 1 + 5), (3, 1 + 3 + 5)])
def test_a_slow_function_is_called_no_more_than_it_must_be(clock, warmup, expected):
    def slow():
        clock.now += 1

    assert benchmark(slow, warmup=warmup).times == [1] * 5 and clock.now == expected


def test_a_dict_is_timed_in_rounds_and_shown_as_a_table():
    order = []
    slow = "<b>slow</b>"
    functions = {
        "a": lambda: order.append("a"),
        slow: lambda: (order.append("b"), time.sleep(0.01)),
    }
    found = benchmark(functions, warmup=0, repeat=4)
    assert "".join(order) == "ab" + "abba" * 2 and list(found) == list(found.to_dict()) == [
        "a",
        slow,
    ]
    header, *rows = (line.split() for line in str(found).splitlines())
    assert header[:4] == ["function", "device", "median", "ratio"]
    assert "1.00" in [row[4] for row in rows]
    html = found._repr_html_()
    assert "&lt;b&gt;slow" in html and "<b>" not in html and html.count("<div style") == 2


@pytest.mark.parametrize("returns", [True, False])
def test_it_waits_for_jax(returns):
    ended = []

    def slow(x):
        time.sleep(0.05)
        ended.append(1)
        return x

    def program(x):  # The product makes it large enough for JAX not to run it inline.
        return jax.pure_callback(slow, x, x @ x)

    f, x = jax.jit(program), jax.numpy.ones((256, 256))
    timing = benchmark(lambda: f(x) if returns else f(x) is None, warmup=0, repeat=3)
    assert min(timing.times) >= 0.04 and len(ended) == 4


def test_synchronize_waits_for_jaxs_work_whose_result_is_dropped():
    f, x = jax.jit(lambda x: x @ x @ x), jax.numpy.ones((1000, 1000))
    f(x).block_until_ready()
    earlier = f(x)
    live_arrays, jax.live_arrays = jax.live_arrays, lambda platform: []  # As if it were dropped.
    try:
        devctx.synchronize("cpu")
    finally:
        jax.live_arrays = live_arrays
    assert earlier.is_ready()


def test_bad_arguments_and_a_function_that_raises():
    import gc

    for fn, options, error in [
        (3, {}, TypeError),
        ({"a": None}, {}, TypeError),
        ({}, {}, ValueError),
        (list, {"repeat": 0}, ValueError),
        (list, {"warmup": 1.5}, ValueError),
        (list, {"device": "cuda:99"}, devctx.DeviceUnavailableError),
        (lambda: 1 / 0, {"device": "meta"}, ZeroDivisionError),
    ]:
        with pytest.raises(error):
            benchmark(fn, **options)
    assert gc.isenabled() and devctx.current_device() == "cpu"


def test_a_list_of_devices_compares_each_function_on_each():
    numpy = need("numpy")
    functions = {"torch": lambda: torch.ones(1), "numpy": lambda: numpy.ones(1)}
    found = benchmark(functions, device=["cpu", " META ", torch.device("cpu")], repeat=2)
    assert {key: timing.device for key, timing in found.items()} == {
        ("torch", "cpu"): "cpu",
        ("torch", "meta"): "meta",
        ("numpy", "cpu"): "cpu",
        ("numpy", "meta"): "cpu",
    }
    assert str(found).split()[:3] == ["function", "device", "median"]
    assert "meta (ran on cpu)" in str(found) and "meta (ran on cpu)" in found._repr_html_()
    assert json.loads(json.dumps(found.to_dict()))["torch on meta"]["device"] == "meta"
    alone = benchmark(functions["torch"], device=("meta", "cpu"), repeat=1)
    assert list(alone) == list(alone.to_dict()) == ["meta", "cpu"]
    assert devctx.current_device() == "cpu"


def test_a_bad_list_of_devices_is_refused_before_anything_runs():
    calls = []
    for devices, error in [([], ValueError), (["cpu", "cuda:99"], devctx.DeviceUnavailableError)]:
        with pytest.raises(error):
            benchmark(lambda: calls.append(1), device=devices)
    with pytest.raises(TypeError, match="setup"):
        benchmark(list, setup=3)
    assert not calls


def test_a_result_names_the_device_that_it_ran_on():
    on_meta = torch.ones(1, device="meta")
    functions = {"decorated": devctx.device("meta")(lambda: None), "data": lambda: [on_meta + 1]}
    found = benchmark(functions | {"plain": list}, repeat=1)
    assert [timing.device for timing in found.values()] == ["meta", "meta", "cpu"]
    assert "device" in str(found)


@pytest.mark.parametrize("repeat", [None, 3])
def test_setup_runs_in_the_block_before_each_call_and_is_not_timed(repeat, clock):
    events = []

    def takes(seconds, name):
        def function():
            clock.now += seconds
            events.append((name, devctx.current_device()))

        return function

    timing = benchmark(takes(1, "call"), device="meta", repeat=repeat, setup=takes(64, "setup"))
    assert events == [("setup", "meta"), ("call", "meta")] * (len(events) // 2)
    assert {timing.first, *timing.times} == {1}


def in_a_cycle(y):
    held = [y]
    held.append(held)
    return held


@pytest.mark.parametrize("hold", [dict, types.SimpleNamespace, in_a_cycle])
def test_a_lazy_result_is_evaluated(hold):
    mx = need("mlx.core")
    x, results = mx.ones((512, 512)), []
    mx.eval(x)

    def product():
        results.append(x @ x)
        return hold(y=results[-1])

    before = mx.get_active_memory()
    benchmark(product, warmup=1, repeat=2)
    assert len(results) == 4 and mx.get_active_memory() - before >= 4 * x.nbytes


@pytest.mark.filterwarnings("error")
def test_a_function_whose_call_runs_nothing_is_refused():
    async def coroutine():
        pass

    async def async_generator():
        yield

    for function in (coroutine, async_generator, lambda: (x for x in "ab")):
        with pytest.raises(TypeError, match="Pass one that runs it"):
            benchmark(function)


def test_a_graph_of_dasks_is_computed():
    calls = []
    benchmark(lambda: [need("dask").delayed(lambda: calls.append(1))()], warmup=1, repeat=2)
    assert len(calls) == 4


def test_a_result_is_found_by_any_spelling_of_its_device():
    found = benchmark({"a": list}, device=["CPU"], repeat=need("numpy").int64(2))
    assert found["a", "CPU"] is found["a", "cpu"] and len(found["a", "cpu"].times) == 2
    for absent in (("a", "meta"), "junk", ("a", "cpu", 1)):
        with pytest.raises(KeyError):
            found[absent]


def test_an_async_setup_is_refused():
    async def setup():
        pass

    with pytest.raises(TypeError, match="async function"):
        benchmark(list, setup=setup)
