"""What real kernels compute across each hand-over, also while the other side's stream is busy."""

import contextlib
import importlib
import itertools

import numpy
import pytest

import devctx
from devctx import to

from ..support import ROOT, driver, installs, need, streams
from ..support.driver import FAR, gpu_of, pointer
from ..support.gpu_jax import jax, put
from ..support.streams import assert_computed

torch, cupy, numba = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.hardware, pytest.mark.isolated(env=installs.jax_on_gpus)]
VALUES = numpy.arange(64 * 64, dtype="float32").reshape(64, 64)
WITH_STREAMS = ("torch", "cupy", "jax")


@numba.jit
def numba_kernel(out, x):
    row, column = numba.blockIdx.x, numba.threadIdx.x
    out[row, column] = 2 * x[row, column] + 1


def compute(name, x):
    """``2 * x + 1``, by the framework's own kernels."""
    if name != "numba":
        return 2 * x + 1
    out = numba.device_array(x.shape, x.dtype)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    except AttributeError as error:  # numba-cuda 0.30 uses a name that NumPy 2.5 has removed.
        pytest.skip(f"this Numba cannot compile a kernel with this NumPy: {error}")
    numba_kernel[x.shape](out, x)
    return out


def upload(name, values):
    if name == "jax":
        return put(values, FAR)
    return numba.to_device(values) if name == "numba" else streams.upload(name, values)


def download(name, x):
    """By the framework's own means, and in the order of its own stream."""
    methods = {"torch": "cpu", "cupy": "get", "numba": "copy_to_host"}
    return numpy.asarray(getattr(x, methods[name])() if name in methods else x)


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations([*WITH_STREAMS, "numba"], 2))
)
def test_each_framework_computes_on_each_layout_of_the_others(source, target):
    layouts = {"whole": lambda x: x, "stepped": lambda x: x[1:, ::2]}
    if source != "numba":
        layouts["transposed"] = lambda x: x.T
    if source == "cupy":
        layouts["reversed"] = lambda x: x[::-1]
    with devctx.device(FAR):
        x = compute(source, upload(source, VALUES))
        for layout, copy in itertools.product(layouts.values(), (None, True)):
            y = compute(target, to(layout(x), target, copy=copy))
            assert gpu_of(y) == FAR
            assert_computed(download(target, y), layout(4 * VALUES + 3))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(WITH_STREAMS, repeat=2)))
def test_a_cast_on_the_gpu_gives_numpys_values(source, target):
    with devctx.device(FAR):
        x = upload(source, VALUES / 7)
        for dtype in ("float16", "complex64"):
            found = download(target, to(x, target, dtype=dtype))
            assert found.dtype == dtype
            assert_computed(found, (VALUES / 7).astype(dtype))


@pytest.mark.parametrize(("source", "target"), [("torch", "cupy"), ("cupy", "torch")])
def test_a_kernels_write_to_a_view_shows_in_its_source(source, target):
    with devctx.device(FAR):
        x = upload(source, VALUES)
        view = to(x.T, target, copy=False)
        view[0] += 1
        expected = VALUES.copy()
        expected[:, 0] += 1
        assert_computed(download(source, x), expected)


@jax.jit
def slowly_in_jax(x):
    """``2 * x + 1``, after hundreds of passes over 256 MB that XLA cannot leave out."""
    busy = jax.lax.fori_loop(0, 400, lambda _, y: jax.numpy.sin(y), jax.numpy.full(2**26, x[0, 1]))
    return jax.numpy.where(busy[: x.size].reshape(x.shape) <= busy[-1], 2 * x + 1, 0)


def slowly(name, x):
    """`compute`, behind a kernel that runs for a good part of a second."""
    if name == "jax":
        return slowly_in_jax(x)
    streams.delay(name)
    return compute(name, x)


def is_busy(name, result):
    return not (result.is_ready() if name == "jax" else streams.mark(name)())


@contextlib.contextmanager
def on_streams_of_their_own():
    with devctx.device(FAR), streams.side("torch"), streams.side("cupy"):
        yield


def race(run):
    """Run it twice. Compiling and allocating make the host wait, which would hide a race."""
    for step in (1, 2):
        was_busy, found, expected = run(VALUES * step)
        devctx.synchronize()
    if not (was_busy or driver.SIMULATED):
        pytest.skip("the long kernel had ended too soon for a race")
    return found, expected


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WITH_STREAMS, 2)))
def test_the_consumers_kernel_waits_for_the_producers(source, target):
    def run(values):
        x = slowly(source, upload(source, values))
        was_busy = is_busy(source, x)
        return was_busy, download(target, compute(target, to(x, target))), 4 * values + 3

    with on_streams_of_their_own():
        assert_computed(*race(run))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(WITH_STREAMS, 2)))
def test_the_producer_does_not_reuse_what_the_consumers_kernel_is_yet_to_read(source, target):
    def run(values):
        other, x = upload(source, -values), compute(source, upload(source, values))
        y = slowly(target, to(x, target, readonly=True))
        del x
        taken = [compute(source, other) for _ in range(4)]
        was_busy = is_busy(target, y)
        download(source, taken[-1])
        return was_busy, download(target, y), 4 * values + 3

    with on_streams_of_their_own():
        assert_computed(*race(run))


@pytest.mark.parametrize(("source", "target"), [("torch", "cupy"), ("cupy", "torch")])
def test_without_devctx_the_race_is_lost(source, target):
    def run(values):
        x = slowly(source, upload(source, values))
        unordered = need(target).from_dlpack(x.__dlpack__(stream=-1))
        assert pointer(unordered) == pointer(x)
        y = download(target, compute(target, unordered))
        return is_busy(source, x), y, 4 * values + 3

    with on_streams_of_their_own():
        found, right = race(run)
    assert driver.SIMULATED or not numpy.allclose(found, right)


@pytest.mark.parametrize("target", WITH_STREAMS)
def test_a_pinned_batch_that_is_dropped_at_once_arrives_whole(target):
    with on_streams_of_their_own():
        results = []
        for step in range(4):
            if target != "jax":
                streams.delay(target)
            pinned = torch.from_numpy(VALUES + step).pin_memory()
            results.append(compute(target, to(pinned, target, device=FAR, non_blocking=True)))
            del pinned
        for step, result in enumerate(results):
            assert_computed(download(target, result), 2 * (VALUES + step) + 1)


def test_the_first_example_in_the_readme():
    code, names = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0], {}
    exec(code.replace("cuda:1", f"cuda:{driver.FAR}"), names)
    assert driver.gpu_of(names["y"]) == driver.FAR and driver.contexts() == [driver.FAR]
    assert_computed(download("torch", names["y"]), numpy.arange(3.0))
