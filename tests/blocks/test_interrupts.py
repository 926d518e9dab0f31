"""An interrupt is an exception like any other, wherever it comes."""

import gc
import itertools
import os
import signal
import sys
import time
from contextlib import nullcontext

import pytest

import devctx

from ..support import driver, need, spare_the_collector
from ..support.driver import gpu_of
from ..support.interrupts import at_line

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu(4), pytest.mark.usefixtures("forgetful")]


def places():
    return gpu_of(torch.empty(1)), gpu_of(torch.empty(1, device="cuda")), gpu_of(cupy.empty(1))


def block():
    with devctx.device(2):
        pass


def block_that_is_used():
    with devctx.device(2):
        torch.empty(4)


@devctx.device(2)
def decorated():
    pass


@pytest.mark.parametrize("body", [block, block_that_is_used, decorated])
@pytest.mark.parametrize("state", ["cold", "gpu 0 unused", "in a block", "all live"])
def test_at_every_line_of_entering_and_leaving(state, body):
    """Each line is tried in a fork if the driver has not started, and otherwise in turn."""
    block()
    for gpu in {"cold": [], "all live": [0, 1, 2, 3]}.get(state, [1]):
        devctx.device(gpu)(torch.empty)(1)
    if state == "in a block":
        devctx.set_device(1)
    outer = devctx.current_device()
    spare_the_collector()

    def attempt(line):
        if not (interrupted := at_line(line, body)):
            return False
        if interrupted.before_exit_began:
            devctx.device(2).__exit__(None, None, None)
        assert devctx.current_device() is outer, interrupted
        assert torch._C._len_torch_function_stack() == (outer != "cpu"), interrupted
        with devctx.device(3):
            assert places() == (3, 3, 3), interrupted
        gpu = outer.index if outer != "cpu" else 0
        assert cupy.cuda.Device().id == torch.cuda.current_device() == gpu, interrupted
        assert state == "all live" or 0 not in driver.contexts(), interrupted
        return True

    for line in itertools.count(1):
        if not (in_a_fork(attempt, line) if state == "cold" else attempt(line)):
            break
    assert line > 30


def test_at_every_line_of_the_first_block_on_a_gpu_in_use():
    """That block is the first to look at torch's stream, for which it visits the GPU."""

    def attempt(line):
        with devctx.device(2), devctx.device(1):
            cupy.empty(1)
        interrupted = at_line(line, block)
        if interrupted and not interrupted.before_exit_began:
            assert cupy.cuda.Device().id == torch.cuda.current_device() == 0, interrupted
        return bool(interrupted)

    assert next(line for line in itertools.count(1, 3) if not in_a_fork(attempt, line)) > 30


def test_at_every_line_of_a_stream_block():
    def stream_block():
        with devctx.stream():
            pass

    for line in itertools.count(1):
        with devctx.device(2):
            interrupted = at_line(line, stream_block)
            assert places() == (2, 2, 2), interrupted
        assert devctx.current_device() == "cpu", interrupted
        if not interrupted:
            break
    assert line > 100 and driver.contexts() == [2]


def in_a_fork(function, argument):
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (10, 11)
        return status == 11
    try:
        os._exit(10 + function(argument))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def until_interrupted(body, timer, delay):
    """In Python 3.13.0, an interrupt at a loop's jump back can miss a ``with`` in its function."""
    deadline = time.monotonic() + 20
    signal.setitimer(timer, delay)
    while time.monotonic() < deadline:
        body()


def test_real_signals_at_random_moments():
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    gc.disable()  # A finaliser would swallow the interrupt.
    block_that_is_used()
    for round_ in range(200):
        with pytest.raises(KeyboardInterrupt):
            until_interrupted(block_that_is_used, signal.ITIMER_VIRTUAL, 1e-4 + round_ * 1e-5)
        with devctx.device(1):
            assert places() == (1, 1, 1)
    assert driver.contexts() == [1, 2]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")
@pytest.mark.parametrize("inner", ["nothing", "a block", "a stream"])
def test_a_signal_during_a_blocks_last_operation_leaves_no_block_open(inner):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()
    make = {"a block": lambda: devctx.device(1), "a stream": devctx.stream}.get(inner, nullcontext)
    with devctx.device(2), make():
        c = cupy.zeros(4)
        c + c

    def add():
        with devctx.device(2), make():
            c + c

    for round_ in range(300):
        with pytest.raises(KeyboardInterrupt):
            until_interrupted(add, signal.ITIMER_REAL, 1e-4 + round_ * 1e-6)
        assert devctx.current_device() == "cpu" and not torch._C._len_torch_function_stack()
        assert cupy.cuda.Device().id == torch.cuda.current_device() == 0
    assert 0 not in driver.contexts()
