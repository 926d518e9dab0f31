"""`benchmark` with ``over`` and ``inputs``, and its records, Markdown, plot and progress."""

import contextlib
import csv
import io
import itertools
import json
import math
import pickle
import sys
import time
import types
import weakref

import pytest

import devctx
from devctx import Comparison, Timing, benchmark

from ..support import driver, need

numpy, torch = need("numpy"), need("torch")
ONCE = {"warmup": 0, "repeat": 1}
#: Each is markup in HTML, in Markdown or in matplotlib.
AWKWARD = ["_a | b", "$x^$ & $y$", "<b>*c*</b> [d](e) `f` \\ ~~g~~ &amp;"]


def ones(n):
    return numpy.ones(n, "float32")


def columns(found, *names):
    return [tuple(row[name] for name in names) for row in found.records()]


@pytest.fixture
def clock(monkeypatch):
    """The timer's clock, which moves only when the test moves it."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr("devctx._tools.sampling.perf_counter", lambda: clock.now)
    clock.spend = lambda seconds: setattr(clock, "now", clock.now + seconds)
    return clock


def test_each_combination_is_a_case_with_its_own_ratios(clock):
    functions = {"a": lambda n, k: clock.spend(n * k), "b": lambda n, k: clock.spend(4)}
    found = benchmark(functions, over={"n": [1, 8], "k": (1, 2)}, **ONCE)
    assert columns(found, "function", "n", "k", "median", "ratio") == [
        *[("a", 1, 1, 1, 1), ("b", 1, 1, 4, 4), ("a", 1, 2, 2, 1), ("b", 1, 2, 4, 2)],
        *[("a", 8, 1, 8, 2), ("b", 8, 1, 4, 1), ("a", 8, 2, 16, 4), ("b", 8, 2, 4, 1)],
    ]
    assert found["a", 8, 2].median == found.to_dict()["a, n=8, k=2"]["median"] == 16
    restored = pickle.loads(pickle.dumps(found))
    assert restored.records() == found.records() and restored.to_markdown() == found.to_markdown()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (range(1, 3), [1, 2]),
        (numpy.array([1, 2]), [1, 2]),
        (torch.tensor([0.5]), [0.5]),
        (iter([2, 2, 1]), [2, 1]),
        (numpy.int64(7), [7]),
        ("float32", ["float32"]),
        (None, [None]),
        ([[2, 3], [4, 5]], [[2, 3], [4, 5]]),
        ([numpy.float32, numpy.dtype("i1")], [numpy.float32, numpy.dtype("i1")]),
    ],
)
def test_values_as_people_write_them(values, expected):
    seen = []
    found = benchmark(lambda n: seen.append(n), over={"n": values}, **ONCE)
    assert [row["n"] for row in found.records()] == expected
    assert {*map(type, seen)} == {*map(type, expected)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": [1, 2]}, "over is a dict"),
        ({"over": {}}, "over is a dict"),
        ({"over": {1: [2]}}, "over is a dict"),
        ({"over": {"n": []}}, "no value for 'n'"),
        ({"over": {"device": ["cpu"]}}, "cannot have the name 'device'"),
        ({"inputs": [1]}, "takes functions as fn, inputs and setup"),
        ({"over": {"n": 1}, "device": "meta"}, "no function of .*numpy.* can use"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        benchmark({"numpy": pytest.fail}, **options)


def test_each_row_gets_its_frameworks_arrays_on_its_device():
    jax, seen = need("jax"), {}
    keys = ["NumPy", "PyTorch (eager)", "torch.compile", jax, "cupy", "mine"]

    def note(key):
        return lambda x, n: seen.update({(key, devctx.device_of(x)): (type(x), n)})

    found = benchmark(
        {key: note(key) for key in keys},
        device=["cpu", "META"],
        over={"n": 2},
        inputs=lambda n: (torch.ones(n), n),
        **ONCE,
    )
    in_torch = itertools.product(["PyTorch (eager)", "torch.compile", "mine"], ["cpu", "meta"])
    assert seen == dict.fromkeys(in_torch, (torch.Tensor, 2)) | {
        ("NumPy", "cpu"): (numpy.ndarray, 2),
        (jax, "cpu"): (type(jax.numpy.ones(1)), 2),
    }
    assert len(found) == len(seen) and found["mine", "META", 2].device == "meta"


def test_inputs_are_made_once_untimed_and_no_row_sees_anothers_writes(clock):
    made, seen = [], []

    def inputs(n):
        assert all(earlier() is None for earlier in made)
        clock.spend(100)
        made.append(weakref.ref(x := ones(n)))
        return x

    def doubles(x):
        clock.spend(1)
        seen.append(float(x[0]))
        x *= 2

    functions = {"numpy": doubles, "torch": doubles}
    found = benchmark(functions, over={"n": [1, 2]}, inputs=inputs, **ONCE)
    assert len(made) == 2 and seen == [1, 1, 2, 2] * 2
    assert set(columns(found, "first", "median")) == {(1, 1)}


def test_inputs_without_over_and_a_backward_pass():
    def inputs():
        return torch.ones(2, requires_grad=True)

    assert isinstance(benchmark(torch.sin, inputs=inputs, **ONCE), Timing)
    functions = {"torch": lambda x: torch.autograd.grad(x.sum(), x), "numpy": numpy.sin}
    assert list(benchmark(functions, inputs=inputs, **ONCE)) == ["torch", "numpy"]
    with pytest.raises(ZeroDivisionError):
        benchmark(lambda x: 1 / 0, inputs=inputs)


@pytest.mark.parametrize("repeat", [None, 3])
def test_a_row_that_fails_has_its_error_and_the_others_go_on(repeat, clock):
    calls = itertools.count()

    def tires(x):
        clock.spend(0.5)
        if next(calls) == 5:
            raise RuntimeError("too\ntired")

    functions = {"tires": tires, "steady": lambda x: clock.spend(1)}
    found = benchmark(functions, over={"n": [1, 10**15, 2]}, inputs=ones, repeat=repeat)
    errors = [error and error.split(":")[0] for (error,) in columns(found, "error")]
    assert errors == ["RuntimeError", None, "MemoryError", "MemoryError", None, None]
    assert columns(found, "ratio") == [(None,), (1,), (None,), (None,), (1,), (2,)]
    assert math.isnan(found["tires", 1].median) and "RuntimeError: too tired" in str(found)
    assert len(str(found).splitlines()) == 7 and len(found.to_markdown().splitlines()[0]) < 80
    json.dumps([found.records(), found.to_dict()], allow_nan=False)
    csv.DictWriter(io.StringIO(), found.records()[0]).writerows(found.records())


def test_ctrl_c_is_not_a_rows_error():
    def interrupted(n):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        benchmark(interrupted, over={"n": 1}, device="meta")
    assert devctx.current_device() == "cpu"


def test_a_noisy_row_is_marked(clock):
    uneven = itertools.cycle([1, 2])
    functions = {"even": lambda: clock.spend(1), "uneven": lambda: clock.spend(next(uneven))}
    found = benchmark(functions, repeat=8)
    assert columns(found, "noisy") == [(False,), (True,)]
    assert ["noisy" in line for line in str(found).splitlines()] == [False, False, True]


def test_host_is_the_time_until_the_call_returned(clock, monkeypatch):
    queue = []

    def launch():
        clock.spend(1)
        queue.append(4)

    def wait():
        while queue:
            clock.spend(queue.pop())

    monkeypatch.setattr("devctx._tools.sampling.synchronize", wait)
    found = benchmark({"queued": launch, "direct": lambda: clock.spend(2)}, repeat=3)
    assert columns(found, "median", "host") == [(5, 1), (2, 2)] and " host " in str(found)


def test_names_stay_text_in_markdown_and_html():
    functions = dict.fromkeys(AWKWARD, lambda **_: None)
    found = benchmark(functions, over={AWKWARD[0]: AWKWARD[1]}, **ONCE)
    markdown = need("markdown_it").MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for page in markdown.render(found.to_markdown()), found._repr_html_():
        page = need("xml.etree.ElementTree").fromstring(f"<div>{page}</div>")
        rows = [["".join(cell.itertext()) for cell in row[:2]] for row in page.iter("tr")]
        assert rows == [[AWKWARD[0], "function"], *([AWKWARD[1], name] for name in AWKWARD)]
    assert "$" not in found.to_markdown()
    under = found.to_markdown().rpartition("|")[2]
    assert devctx.info()["processor"] in under and f"numpy {numpy.__version__}" in under


def test_a_comparison_made_by_hand_has_records_too():
    found = Comparison(a=Timing("cpu", 1.0, [2.0], None), b=Timing("cuda:0", 1.0, [1.0], 8))
    assert columns(found, "function", "device", "ratio", "host") == [
        ("a", "cpu", 2, None),
        ("b", "cuda:0", 1, None),
    ]
    assert found.to_markdown().count("\n") == 3 and repr(Comparison()) == ""


@pytest.fixture
def pyplot():
    need("matplotlib").use("agg")
    yield need("matplotlib.pyplot")
    sys.modules["matplotlib.pyplot"].close("all")


def test_the_plot_has_a_line_and_a_band_for_each_function_and_device(pyplot, clock):
    factors = itertools.cycle([1, 2, 3])

    def work(n):
        clock.spend(n * next(factors) / (n != 100))

    found = benchmark(work, device=["cpu", "meta"], over={"n": [1000, 10, 100]}, repeat=6)
    ax = found.plot()
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_xlabel()) == ("log", "log", "n")
    for line, band, device in zip(ax.lines, ax.collections, ["cpu", "meta"], strict=True):
        assert line.get_label() == f"work on {device}"
        medians = [found[device, n].median for n in (10, 100, 1000)]
        numpy.testing.assert_equal(line.get_data(), [[10, 100, 1000], medians])
        heights = band.get_paths()[0].vertices[:, 1]
        assert numpy.ptp(heights) == found[device, 10].iqr > 0


@pytest.mark.parametrize(("values", "scale"), [([0, 1], "linear"), (AWKWARD, "linear"), (2, "log")])
def test_the_plot_takes_any_values_and_names(pyplot, values, scale):
    over = {AWKWARD[1]: values, "k": [1, 2]}
    _, given = pyplot.subplots()
    ax = benchmark(dict.fromkeys(AWKWARD, lambda **_: None), over=over, **ONCE).plot(given)
    ax.figure.savefig(io.BytesIO())  # A bad formula would raise here.
    labels = [each.get_text().replace(r"\$", "$") for each in ax.get_legend().get_texts()]
    assert labels == [f"{name}, k={k}" for k in (1, 2) for name in AWKWARD]
    assert ax is given and ax.get_xscale() == scale


def test_a_plot_needs_a_name_to_draw_against():
    with pytest.raises(ValueError, match="over="):
        benchmark(list, device=["cpu"], **ONCE).plot()


@pytest.mark.parametrize("is_a_terminal", [True, False])
@pytest.mark.isolated
def test_a_long_run_shows_its_progress_to_a_terminal(is_a_terminal):
    need("tqdm")
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: is_a_terminal})()
    with contextlib.redirect_stderr(screen):
        benchmark(lambda n: time.sleep(0.6), over={"n": [1, 2]}, **ONCE)
    assert ("benchmark:" in screen.getvalue()) == is_a_terminal


@pytest.mark.gpu
def test_the_cpu_beside_a_gpu_over_sizes():
    cupy, gpu = need("cupy"), f"cuda:{driver.FAR}"
    functions = {"numpy": numpy.tanh, "torch": torch.tanh, "cupy": cupy.tanh}
    found = benchmark(functions, device=["cpu", gpu], over={"n": [128, 256]}, inputs=ones, repeat=2)
    rows = [("numpy", "cpu"), ("torch", "cpu"), ("torch", gpu), ("cupy", gpu)]
    assert columns(found, "function", "ran_on") == columns(found, "function", "device") == rows * 2
    assert found["cupy", driver.FAR, 256].peak_memory == 1024 and driver.contexts() == [driver.FAR]
    assert f"driver {devctx.info()['driver']}" in found.to_markdown()


@pytest.mark.gpu
def test_without_a_device_each_framework_has_its_inputs_where_it_would():
    functions = {"numpy": numpy.tanh, "cupy": need("cupy").tanh}
    found = benchmark(functions, over={"n": 8}, inputs=ones, **ONCE)
    assert columns(found, "device", "error") == [("cpu", None), ("cuda:0", None)]


@pytest.mark.parametrize("values", [[1, True], [0, 0.0], [numpy.zeros(2000), numpy.zeros(2000)]])
def test_values_that_would_share_a_row_are_refused(values):
    with pytest.raises(ValueError, match="two values of 'n'"):
        devctx.benchmark(lambda n: n, over={"n": values}, repeat=1)


def test_a_repeated_value_is_timed_once():
    sizes = numpy.array([1000, 1000, 2000])
    assert list(devctx.benchmark(lambda n: n, over={"n": sizes}, repeat=1)) == [1000, 2000]


def test_a_backward_pass_stops_at_the_copy_of_an_input():
    torch, seen = need("torch"), []
    x = torch.ones(2, requires_grad=True)

    def step(batch):
        (batch["x"] * batch["y"]).sum().backward()
        seen.append((batch["x"].grad is not None, batch["y"].requires_grad))

    devctx.benchmark(step, inputs=lambda: {"x": x, "y": torch.ones(2)}, repeat=1)
    assert x.grad is None and set(seen) == {(True, False)}


@pytest.mark.parametrize("column", [[1.0], ["text"]])
def test_inputs_that_are_no_arrays_stay_what_they_are_and_are_each_rows_own(column):
    table, seen = need("pandas").DataFrame({"a": column}), []

    def work(frame, numbers):
        seen.append((type(frame), frame is table, len(numbers)))
        numbers.clear()

    benchmark({"one": work, "other": work}, inputs=lambda: (table, [1, 2]), **ONCE)
    assert seen[:2] == [(type(table), False, 2)] * 2


def test_a_row_of_numbas_gets_numpys_arrays_on_the_host():
    seen = []
    found = benchmark({"numba": seen.append, "numpy": len}, over={"n": [2]}, inputs=ones, **ONCE)
    assert list(found) == [("numba", 2), ("numpy", 2)]
    assert type(seen[0]) is numpy.ndarray
