"""`watch` names the line that made each context."""

import bdb
import contextlib
import ctypes
import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx
from devctx import DevctxError, watch

from ..support import driver, installs, need, python
from ..support.driver import FAR

torch, cupy, numba = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = pytest.mark.gpu
GPU = f"cuda:{FAR}"


def by_torch():
    x = torch.empty(1, device=GPU)  # here
    return x is None


def by_cupy():
    cupy.cuda.Device(FAR).use()  # here
    return None


def by_numba():
    numba.select_device(FAR)  # here
    return None


def by_ctypes():
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuInit(0)
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), FAR)  # here
    return None


def by_own_context():
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuInit(0)
    cuda.cuCtxCreate_v2(ctypes.byref(context), 0, FAR)  # here
    return None


def by_block():
    with devctx.device(GPU):
        x = cupy.empty(4)  # here
    return x is None


def by_hot_loop():
    for step in range(200):
        x = torch.empty(1, device=GPU if step == 150 else "cpu")  # here
        del x


MAKERS = [name for name in list(globals()) if name.startswith("by_")]


def lines_here(stack):
    return [each.name for each in stack if each.line.endswith("# here")]


def assert_found(seen, maker):
    assert list(seen.contexts) == [GPU] and lines_here(seen.contexts[GPU]) == [maker]
    assert f"{GPU} got a context at tests/tools/test_watch.py:" in str(seen) and "# here" in str(
        seen
    )


@pytest.mark.parametrize("thread", ["main", "new", "running", "beside a busy one"])
@pytest.mark.parametrize("maker", MAKERS)
def test_the_line_is_named(maker, thread):
    with ThreadPoolExecutor(1) as pool:
        if thread == "running":
            pool.submit(list).result()
        with watch() as seen:
            if thread == "main":
                globals()[maker]()
            else:
                future = pool.submit(globals()[maker])
                while thread == "beside a busy one" and not future.done():
                    pass
                future.result()
        assert_found(seen, maker)
        assert pool.submit(sys.gettrace).result() is None and sys.gettrace() is None
    assert inspect.currentframe().f_trace is None and threading.getprofile() is None
    assert inspect.isbuiltin(sys.settrace) and sys.getprofile() is None


def test_it_starts_nothing_and_ignores_earlier_contexts():
    with watch(only=[]) as seen:
        torch.ones(2) + 1
    assert not driver.started() and str(seen) == "No context was created."
    by_torch()
    with watch(only="cpu") as seen:
        by_torch(), by_cupy()
    assert not seen.contexts


@pytest.mark.gpu(2)
def test_a_checkpoint_of_gpu_0(tmp_path):
    path = tmp_path / "model.pt"
    python("-c", f"import torch; torch.save(torch.empty(2, device='cuda:0'), {str(path)!r})")
    with devctx.device(1), watch() as seen:
        torch.load(path)  # here
    assert list(seen.contexts) == ["cuda:0", "cuda:1"] and lines_here(seen.contexts["cuda:0"])


@pytest.mark.isolated(env=installs.jax_on_gpus)
def test_jax_starts_on_every_gpu():
    jax = need("tests.support.gpu_jax").jax
    with watch() as seen:
        jax.devices()  # here
    assert sorted(seen.contexts) == devctx.devices("cuda")
    assert all(map(lines_here, seen.contexts.values()))


@pytest.mark.gpu(4)
def test_only_raises_from_the_line_and_goes_on_watching():
    with watch(only=[1, "cpu"]) as seen:
        torch.empty(1, device="cuda:1")
        for gpu in (2, 3):
            with pytest.raises(DevctxError, match=f"only cpu, cuda:1 .* but cuda:{gpu}") as caught:
                torch.empty(1, device=gpu)  # here
            assert str(caught.traceback[0].statement).endswith("# here")
        with ThreadPoolExecutor(1) as pool, pytest.raises(DevctxError, match="cuda:0"):
            pool.submit(lambda: torch.empty(1, device=0)).result()
    assert len(seen.contexts) == 4


def test_only_raises_at_the_end_for_a_thread_that_runs_no_code_of_the_users():
    with pytest.raises(DevctxError, match=GPU), watch(only="cpu"), ThreadPoolExecutor(1) as pool:
        pool.submit(torch.empty, 1, device=GPU).result()
    with pytest.raises(devctx.InvalidDeviceError):
        watch(only="cdua")


def test_watches_nest():
    with watch() as outer:
        with watch() as first:
            pass
        with watch() as second:
            by_torch()
    assert_found(outer, "by_torch"), assert_found(second, "by_torch")
    assert not first.contexts


def test_assert_no_new_contexts_names_the_line():
    asserting = devctx.testing.assert_no_new_contexts()
    with pytest.raises(AssertionError, match=r"test_watch.py:\d+, in by_cupy"), asserting:
        by_cupy()


def test_a_hot_loop_seldom_asks_the_driver():
    from devctx._tools.tracing import tracing

    looks = []
    with watch():
        tracing.observers += (lambda *_: looks.append(1),)
        for _ in range(20_000):
            pass
        tracing.observers = tracing.observers[:1]
    assert 0 < len(looks) < 10_000


class Stepper(bdb.Bdb):
    def __init__(self, leave_after=None):
        super().__init__()
        self.lines, self.leave_after = [], leave_after

    def user_line(self, frame):
        if frame.f_code.co_filename == __file__:
            self.lines.append(frame.f_code.co_name)
        self.set_continue() if len(self.lines) == self.leave_after else self.set_step()


def test_beside_a_debugger():
    def program():
        with watch() as seen:
            by_ctypes()
        by_ctypes()
        return seen

    debugger = Stepper()
    assert_found(debugger.runcall(program), "by_ctypes")
    assert debugger.lines.count("by_ctypes") == 8


@pytest.mark.parametrize("leave_after", [1, 3])
def test_a_debugger_may_come_and_go_inside(leave_after):
    debugger = Stepper(leave_after)
    with watch() as seen:
        debugger.set_trace()
        by_ctypes()
        torch.empty(1, device="cuda:0")  # here
    assert len(debugger.lines) == leave_after and sys.gettrace() is None
    assert len(seen.contexts) == 1 + bool(FAR) and all(map(lines_here, seen.contexts.values()))


@pytest.mark.parametrize("pure_python", [False, True])
def test_beside_coverage(pure_python):
    measure = need("coverage").Coverage(data_file=None, include=[__file__], timid=pure_python)

    def program():
        with watch() as seen, ThreadPoolExecutor(1) as pool:
            pool.submit(by_ctypes).result()
            by_torch()
        by_cupy()
        return seen

    with contextlib.ExitStack() as stack:
        measure.start()
        stack.callback(measure.stop)
        seen = program()
    assert_found(seen, "by_ctypes")
    covered = set(measure.get_data().lines(__file__))
    for function in (program, by_ctypes, by_torch, by_cupy):
        source, first = inspect.getsourcelines(function)
        assert set(range(first + 1, first + len(source))) <= covered


@pytest.mark.gpu(2)  # Some releases give GPU 0 a context as they compile.
def test_compiled_code_is_not_disturbed():
    with watch() as seen:
        double = torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)
        assert double(torch.ones(1)) == 2
        by_torch()
    assert lines_here(seen.contexts[GPU])


SCRIPT = """\
import os, sys, torch
print(sys.argv[1:], torch.ones(1).device)
torch.empty(1, device=int(os.environ.get("LOCAL_RANK", 0)))
torch.empty(1, device="cuda:1")
print("the end")
"""


@pytest.mark.gpu(2)
def test_the_command(tmp_path):
    (tmp_path / "program.py").write_text(SCRIPT)
    done = python("-m", "devctx", "watch", "-m", "program", "--only", cwd=tmp_path)
    assert "Traceback" not in done.stderr
    assert done.stdout == "['--only'] cpu\nthe end\n"
    assert "cuda:0 got a context at program.py:3" in done.stderr
    assert "cuda:1 got a context at program.py:4, in <module>\n    torch.empty(1, d" in done.stderr
    done = python("-m", "devctx", "watch", "--only", "0", "program.py", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "the end" not in done.stdout
    assert 'program.py", line 4' in done.stderr and "only cuda:0 may get" in done.stderr


@pytest.mark.gpu(2)
def test_the_command_fails_though_the_program_catches_the_error(tmp_path):
    probe = "import torch\ntry:\n    torch.empty(1, device=1)\nexcept Exception:\n    exit()"
    (tmp_path / "program.py").write_text(probe)
    done = python("-m", "devctx", "watch", "--only=0", "program.py", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "does not allow a context on cuda:1" in done.stderr


@pytest.mark.gpu(2)
def test_each_rank_under_torchrun(tmp_path):
    (tmp_path / "program.py").write_text(SCRIPT)
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    said = python(*launch.split(), "-m", "devctx", "watch", "program.py", cwd=tmp_path).stderr
    reports = [line for line in said.splitlines() if line.startswith("devctx (rank ")]
    found = sorted((x[13], x.split(": ")[1].split(",")[0]) for x in reports)
    assert found == [
        ("0", "cuda:0 got a context at program.py:3"),
        ("0", "cuda:1 got a context at program.py:4"),
        ("1", "cuda:1 got a context at program.py:3"),
    ]


def test_in_a_notebook():
    nbformat, nbclient = need("nbformat"), need("nbclient")
    cell = f"with devctx.watch() as seen:\n    x = cupy.cuda.Device({FAR}).use()\n    y = 1\nseen"
    cells = map(nbformat.v4.new_code_cell, ["import cupy, devctx", cell])
    notebook = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=list(cells))).execute()
    assert ".py:2, in <module>\n    x = cupy" in notebook.cells[1].outputs[0].data["text/plain"]
