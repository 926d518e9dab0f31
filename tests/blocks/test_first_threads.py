"""A thread's first block, opened while another thread is halfway through the program's first."""

import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import devctx

from ..support import driver, need
from ..support.races import once_at

torch, cupy = need("torch"), need("cupy")
pytestmark = [pytest.mark.gpu(4), pytest.mark.isolated]

#: The modules through which a block learns of the libraries.
MODULES = "devctx._base.registry", "devctx._cuda.runtime", "devctx._cuda.libraries"
PASSED, FAILED, NEVER_HELD = range(3)


def allocate_on(gpu):
    with devctx.device(gpu):
        assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3)) == gpu


def overtake(place):
    """Hold a thread as it first calls one more function of `MODULES`, and let another go ahead."""
    called, held, overtaken = set(), threading.Event(), threading.Event()

    def hold(frame, *_):
        if frame.f_globals.get("__name__") in MODULES and frame.f_code.co_name.isidentifier():
            called.add(frame.f_code)
            if len(called) > place:
                sys.settrace(None)
                held.set()
                overtaken.wait(0.5)  # The other may need a lock that this one has.

    def first():
        sys.settrace(hold)
        try:
            allocate_on(1)
        finally:
            held.set()

    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(first)
        held.wait()
        allocate_on(2)
        overtaken.set()
        slow.result()
    with ThreadPoolExecutor(1) as pool:  # The slow one must not have undone the other's work.
        pool.submit(allocate_on, 3).result()
    assert driver.contexts() == [1, 2, 3]
    return PASSED if len(called) > place else NEVER_HELD


def test_a_thread_may_overtake_the_first_at_any_call():
    """Each place has a fork of its own, since a program has only one first block."""
    outcomes = []
    while NEVER_HELD not in outcomes and len(outcomes) < 100:
        if not (child := os.fork()):
            try:
                os._exit(overtake(len(outcomes)))
            except BaseException:
                traceback.print_exc()
                os._exit(FAILED)
        outcomes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    assert outcomes == [PASSED] * (len(outcomes) - 1) + [NEVER_HELD] and len(outcomes) > 20


def test_another_thread_starts_torch_just_after_this_one_has_deferred_its_gpu():
    from devctx._cuda.libraries import CudaLibraries

    with ThreadPoolExecutor(1) as pool:
        once_at(CudaLibraries.defer, "return", lambda: pool.submit(allocate_on, 2).result())
        with devctx.device_guard(1, lazy=True):
            assert driver.contexts() == [2]
            assert driver.gpu_of(cupy.zeros(3)) == driver.gpu_of(torch.zeros(3)) == 1
    assert driver.contexts() == [1, 2]
