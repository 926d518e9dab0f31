"""A fork while another thread is in devctx leaves a child that can use devctx."""

import ast
import os
import signal
import sys
import threading
import time

import pytest

import devctx

from ..support import ROOT, need, python

TENSOR = "import numpy, torch; x = torch.ones(1)"
FIRST_CALLS = {
    "a block": ("pass", "with devctx.device('cpu'): pass"),
    "to": (TENSOR, "devctx.to({'x': x}, 'numpy', dtype='float16')"),
    "a bridge": (TENSOR, "devctx.bridge(numpy.negative, 'numpy')(x)"),
}


@pytest.mark.isolated
@pytest.mark.parametrize("call", FIRST_CALLS)
def test_a_fork_during_any_import_of_another_threads_first_call(call):
    """The thread pauses in each import, and the main one forks then.

    Each fork pauses too, after devctx's handler, so that the thread gets as far as it is let.
    """
    before, code = FIRST_CALLS[call]
    program = f"""if True:
        import os, queue, signal, sys, threading, time
        os.register_at_fork(before=lambda: time.sleep(0.05))
        import devctx
        {before}
        def first():
            {code}
        class Pausing:
            def find_spec(self, name, *_):
                if threading.current_thread() is thread and name.startswith("devctx"):
                    importing.put(name)
                    time.sleep(0.05)
        importing, ends = queue.SimpleQueue(), []
        thread = threading.Thread(target=lambda: (first(), importing.put(None)))
        sys.meta_path.insert(0, Pausing())
        thread.start()
        while importing.get():
            if importing.empty() or not ends:
                if not (child := os.fork()):
                    signal.alarm(20)
                    first()
                    os._exit(0)
                ends.append(child)
        print({{os.waitpid(child, 0)[1] for child in ends}})
    """
    done = python("-c", program)
    assert done.stdout == "{0}\n" and "Exception ignored" not in done.stderr


@pytest.mark.isolated
def test_an_import_that_would_start_after_the_fork_has_waited():
    """This handler runs after devctx's, and gives the thread time to get into an import."""
    program = """if True:
        import os, signal, sys, threading, time
        os.register_at_fork(before=lambda: (go.set(), time.sleep(0.2)))
        import devctx, numpy
        def misspell():
            try: devctx.to(numpy.ones(1), "numpi")
            except ValueError as error: print("'numpy'" in str(error), flush=True)
        class Pausing:
            def find_spec(self, name, *_):
                if name == "difflib" and threading.current_thread() is thread:
                    time.sleep(0.5)
        devctx.to(numpy.ones(1), "numpy"), devctx.devices()
        assert "difflib" not in sys.modules
        go = threading.Event()
        thread = threading.Thread(target=lambda: (go.wait(), misspell()))
        sys.meta_path.insert(0, Pausing())
        thread.start()
        if not (child := os.fork()):
            signal.alarm(20)
            misspell()
            os._exit(0)
        thread.join()
        sys.exit(os.waitpid(child, 0)[1])
    """
    assert python("-c", program).stdout.split() == ["True", "True"]


def status_of_a_fork(during, work, in_child):
    """Fork while another thread's ``work`` pauses in a call of the function with that name."""
    paused = threading.Event()

    def pause(frame, event, called):
        name = called.__name__ if event == "c_call" else frame.f_code.co_name
        if name == during and not paused.is_set():
            paused.set()
            time.sleep(0.3)

    thread = threading.Thread(target=lambda: (sys.setprofile(pause), work()))
    thread.start()
    assert paused.wait(60)
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            in_child()
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    return os.waitpid(child, 0)[1]


@pytest.mark.isolated
def test_a_fork_while_another_thread_adds_an_adapter():
    torch = need("torch")

    def hand_over():
        assert devctx.to(torch.ones(1), "numpy").tolist() == [1]

    assert status_of_a_fork("keep_eager", hand_over, hand_over) == 0


@pytest.mark.gpu
def test_a_child_drops_a_view_that_was_forked_during_another_hand_over():
    torch = need("torch")
    views = [devctx.to(torch.ones(1, device="cuda"), "cupy")]

    def hand_over():
        devctx.to(torch.ones(1, device="cuda"), "cupy")

    assert status_of_a_fork("resizable", hand_over, views.clear) == 0


def unguarded(node, in_a_function=False):
    """Yield the imports in functions, and the locks, that a fork does not know of."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "loading":
        return
    if isinstance(node, ast.FunctionDef):
        decorators = " ".join(map(ast.unparse, node.decorator_list))
        if "private_api" in decorators:  # Every trial is run in `with loading`.
            return
        if "cached_property" in decorators:  # It has a lock before Python 3.12.
            yield node
        in_a_function = True
    is_import = isinstance(node, ast.Import | ast.ImportFrom) or (
        isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module")
    )
    if in_a_function and is_import:
        yield node
    for child in ast.iter_child_nodes(node):
        yield from unguarded(child, in_a_function)


def test_each_function_that_imports_holds_off_forks():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "devctx").rglob("*.py")
        if path.name != "__main__.py"
        for node in unguarded(ast.parse(path.read_text(encoding="utf-8")))
    ]
    assert not found


AGAIN = [
    "with devctx.device('meta'): pass",
    "devctx.devices(), devctx.device('auto').resolve(), devctx.device_of(torch.nn.Linear(1, 1))",
    "devctx.to([types.SimpleNamespace(x=torch.ones(1, dtype=torch.bfloat16))], 'numpy')",
    "devctx.to(torch.eye(2).to_sparse(), like=devctx.to(torch.eye(2).to_sparse(), 'numpy'))",
    "devctx.to(devctx.to(torch.ones(2), 'numpy')[::-1], 'torch')",
    "devctx.to(torch.ones(2), like=array_api_strict.ones(2))",
]


@pytest.mark.isolated
def test_a_call_that_has_been_made_before_does_not_wait_for_a_fork():
    """Another library's handler for forks may be waiting for a lock that the caller holds."""
    need("array_api_strict")
    program = f"""if True:
        import os, signal, threading, types
        forking, done = threading.Event(), threading.Event()
        os.register_at_fork(before=lambda: (forking.set(), print(done.wait(20), flush=True)))
        import devctx, torch, scipy.sparse, ml_dtypes, array_api_strict
        code = compile({chr(10).join(AGAIN)!r}, "again", "exec")
        exec(code), exec(code)
        again = lambda: (forking.wait(), exec(code, globals()), done.set())
        threading.Thread(target=again).start()
        os.fork() or os._exit(0)
    """
    assert python("-c", program).stdout == "True\n"
