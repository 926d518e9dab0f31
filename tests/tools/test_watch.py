"""`watch` names the line that made each context."""

import asyncio
import bdb
import contextlib
import ctypes
import inspect
import linecache
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx
from devctx import DevctxError, watch

from ..support import driver, installs, need, python
from ..support.driver import FAR

torch, cupy, numba = need("torch"), need("cupy"), need("numba.cuda")
pytestmark = pytest.mark.gpu
GPU = f"cuda:{FAR}"
MONITORS = sys.version_info >= (3, 12)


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


def assert_unknown(seen):
    assert seen.contexts == {GPU: []} and "cannot tell" in str(seen)


def assert_nothing_is_left():
    assert sys.gettrace() is threading.gettrace() is inspect.currentframe().f_back.f_trace is None
    assert not (MONITORS and any(map(sys.monitoring.get_tool, range(6))))


@pytest.mark.parametrize("maker", MAKERS)
def test_the_line_is_named(maker):
    with watch() as seen:
        globals()[maker]()
    assert_found(seen, maker)
    assert_nothing_is_left()


def test_a_tasks_first_block_leaves_the_watch_its_monitoring():
    async def main():
        with devctx.device("cpu"):
            await asyncio.sleep(0)

    with watch() as seen:
        asyncio.run(main())
        by_torch()
    assert_found(seen, "by_torch")


def once_the_main_thread_waits(maker):
    """That is for the result. Its wait for a thread's start ends too soon."""
    while True:
        frame = sys._current_frames()[threading.main_thread().ident]
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if line.strip() == "waiter.acquire()" and frame.f_back.f_code.co_name == "result":
            break
        time.sleep(0.001)
    time.sleep(0.01)  # That line comes twice, and the first does not block.
    globals()[maker]()


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("maker", MAKERS)
def test_the_line_of_another_thread_is_named(maker, is_running):
    with ThreadPoolExecutor(1) as pool:
        if is_running:
            pool.submit(list).result()
        with watch() as seen:
            pool.submit(time.sleep, 0.01)
            pool.submit(once_the_main_thread_waits, maker).result()
        assert pool.submit(lambda: sys.gettrace()).result() is None
    if MONITORS or not is_running:
        assert_found(seen, maker)
    elif maker != "by_own_context":  # That kind can be seen only from its own thread.
        assert_unknown(seen)
    assert_nothing_is_left()


@pytest.mark.parametrize("maker", MAKERS)
def test_a_busy_thread_is_never_blamed(maker):
    with watch() as seen, ThreadPoolExecutor(1) as pool:
        future = pool.submit(globals()[maker])
        while not future.done():
            sum(range(10_000))
    # That context is current in no thread, so its line is known only if the main one was waiting.
    if maker == "by_ctypes" and not seen.contexts[GPU]:
        assert_unknown(seen)
    else:
        assert_found(seen, maker)


@pytest.mark.parametrize("daemon", [False, True])
def test_a_sleeping_line_is_not_blamed_for_a_thread_of_a_library(daemon):
    timer = threading.Timer(0.05, torch.empty, [1], {"device": GPU})
    timer.daemon = daemon
    with watch() as seen:
        timer.start()
        while timer.is_alive():
            time.sleep(0.5)
        by_cupy()
    assert_unknown(seen)


def size():
    return 1


def fails():
    raise KeyError


def after_a_call():
    torch.empty(size(), device=GPU)  # here


def after_an_error():
    with contextlib.suppress(KeyError):
        fails()
    torch.empty(1, device=GPU)  # here


def in_a_generator():
    torch.empty((yield), device=GPU)  # here
    yield


@pytest.mark.parametrize("name", ["after_a_call", "after_an_error", "in_a_generator"])
def test_a_line_that_is_left_and_entered_again(name):
    with watch() as seen:
        if started := globals()[name]():
            next(started)
            started.send(1)
    assert_found(seen, name)


@pytest.mark.gpu(3)
def test_each_of_several_raw_calls_is_named():
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.byref(ctypes.c_void_p())
    cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(context, 0)
    with watch() as seen:
        cuda.cuDevicePrimaryCtxRetain(context, 1)
        cuda.cuDevicePrimaryCtxRetain(context, 2)
        time.sleep(0.01)
    assert [stack[-1].line[-2] for stack in seen.contexts.values()] == ["1", "2"]


def test_a_block_on_one_line():
    scope = {"watch": watch, "torch": torch}
    exec(f"\nwith watch() as seen: torch.empty(1, device={GPU!r})", scope)
    assert str(scope["seen"]) == f"{GPU} got a context at <string>:2, in <module>"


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
def test_only_raises_before_the_next_line_and_skips_no_exit():
    reached, lock = [], threading.Lock()
    with watch(only=[1, "cpu"]) as seen:
        torch.empty(1, device="cuda:1")
        with pytest.raises(DevctxError, match=r"(?s)only cpu, cuda:1 .* but cuda:2 .*# here"):
            with lock, devctx.device("meta"):
                torch.empty(1, device=2)  # here
                try:  # noqa: SIM105
                    pass
                except KeyError:
                    pass
            reached.append(True)
        assert not reached and not lock.locked() and devctx.current_device() == "cpu"
    assert list(seen.contexts) == ["cuda:1", "cuda:2"]
    assert_nothing_is_left()


@pytest.mark.gpu(4)
def test_a_context_after_a_caught_error_is_still_refused():
    with pytest.raises(DevctxError, match="but cuda:3"), watch(only=[]) as seen:
        with contextlib.suppress(DevctxError):
            torch.empty(1, device=2)
            pytest.fail("it went on")
        torch.empty(1, device=3)  # here
    assert bool(lines_here(seen.contexts["cuda:3"])) == bool(seen.contexts["cuda:3"]) == MONITORS


def test_only_raises_at_the_end_for_a_thread_that_runs_no_code_of_the_users():
    with pytest.raises(DevctxError, match=GPU), watch(only="cpu"), ThreadPoolExecutor(1) as pool:
        pool.submit(torch.empty, 1, device=GPU).result()
    with pytest.raises(devctx.InvalidDeviceError):
        watch(only="cdua")


def test_watches_nest_beyond_the_numbers_that_python_has_for_tools():
    with contextlib.ExitStack() as stack:
        outer = [stack.enter_context(watch()) for _ in range(7)]
        with watch() as first:
            pass
        with watch() as second:
            by_torch()
    for seen in (*outer, second):
        assert_found(seen, "by_torch")
    assert not first.contexts
    assert_nothing_is_left()


def test_assert_no_new_contexts_names_the_line():
    asserting = devctx.testing.assert_no_new_contexts()
    with pytest.raises(AssertionError, match=r"test_watch.py:\d+, in by_cupy"), asserting:
        by_cupy()


def test_the_driver_is_not_asked_after_a_quick_line_that_has_run_before():
    looks, module = [], sys.modules[watch.__module__]
    module.perf_counter, module._is_current = (1.0).__float__, looks.append  # The clock stands.
    with watch():
        for _ in range(1000):
            pass
    assert 0 < len(looks) < 100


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
    assert len(seen.contexts) == 1 + bool(FAR)
    for stack in seen.contexts.values():  # Before Python 3.12, the debugger has displaced it.
        assert lines_here(stack) if MONITORS else not stack


@pytest.mark.parametrize("pure_python", [False, True])
def test_beside_coverage(pure_python):
    measure = need("coverage").Coverage(data_file=None, include=[__file__], timid=pure_python)

    def program():
        with watch() as seen, ThreadPoolExecutor(1) as pool:
            pool.submit(once_the_main_thread_waits, "by_ctypes").result()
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
    assert "but cuda:1 got a context at program.py:4" in done.stderr


@pytest.mark.gpu(2)
def test_the_command_fails_though_the_program_catches_the_error(tmp_path):
    probe = "import torch\ntry:\n torch.empty(1, device=1)\n print()\nexcept Exception:\n exit()"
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


def test_a_thread_that_makes_a_context_while_the_driver_is_asked_keeps_its_line():
    """Asking the driver lets other threads run, for as long as a whole job takes."""
    module, jobs = sys.modules[devctx.Watch.__module__], []
    is_used, main = module._is_used, threading.main_thread()

    def slowly(where):
        if jobs and where == ("cuda", FAR) and threading.current_thread() is main:
            pool.submit(jobs.pop()).result()
            time.sleep(0.05)
        return is_used(where)

    module._is_used = slowly
    with watch() as seen, ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        jobs.append(by_cupy)
        time.sleep(0.01)
    assert_found(seen, "by_cupy")
