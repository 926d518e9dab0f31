"""One probe for each guess in the README. With ``--hardware``, it prints the driver's answer.

On the simulator, a probe fails unless it gives the answer that the README has.
"""

import ctypes
import os
import pickle
import re
from pathlib import Path

import pytest

from ..support import driver, need
from .calls import (
    Result,
    address,
    begin_capture,
    cu,
    current,
    new_byte,
    new_event,
    new_stream,
    ok,
    primary,
    read,
    runtime,
    status,
    use,
)

need("torch")  # It brings the runtime.
README = Path(__file__).with_name("README.md").read_text()
#: By probe, the question and the simulator's answer.
GUESSES = {
    name: (question, answer)
    for question, answer, name in re.findall(r"^\| (.*) \| (.*) \| `(\w+)` \|$", README, re.M)
}
PROBES = {}


def probe(function=None, *, gpus=1):
    def register(function):
        PROBES[function.__name__] = function, gpus
        return function

    return register(function) if function else register


def in_a_child(function, *arguments):
    """What a function returns in a fork, so that each call finds the driver as it is now."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, pickle.dumps(function(*arguments)))
        except BaseException as error:
            os.write(writing, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if os.waitpid(child, 0)[1]:
        return "The process ends"
    if isinstance(answer := pickle.loads(answer), BaseException):
        raise answer
    return answer


def yes_or_no(condition):
    return "Yes" if condition else "No"


def out():
    """Room for whatever a call of the runtime gives."""
    return ctypes.create_string_buffer(4096)


def holds_the_capture(call):
    stream = new_stream()
    begin_capture(stream)
    call(stream)
    return yes_or_no(status(cu.cuStreamEndCapture(stream)) == Result.CUDA_SUCCESS)


@probe(gpus=2)
def forgotten_device():
    device = ctypes.c_int()
    assert not runtime("cudaSetDevice", 1)
    ok(cu.cuCtxSetCurrent(0))
    assert not runtime("cudaGetDevice", ctypes.byref(device))
    return yes_or_no(device.value == 1)


RUNTIME_CALLS = {
    "cudaGetDeviceCount": lambda: [out()],
    "cudaGetDevice": lambda: [out()],
    "cudaGetLastError": list,
    "cudaDeviceGetAttribute": lambda: [out(), 1, 0],
    "cudaDeviceGetStreamPriorityRange": lambda: [out(), out()],
    "cudaPointerGetAttributes": lambda: [out(), out()],
    "cudaStreamQuery": lambda: [None],
    "cudaStreamIsCapturing": lambda: [None, out()],
    "cudaThreadExchangeStreamCaptureMode": lambda: [out()],
    "cudaMemGetInfo": lambda: [out(), out()],
    "cudaHostAlloc": lambda: [out(), ctypes.c_size_t(8), 0],
    "cudaEventCreate": lambda: [out()],
    "cudaFree": lambda: [None],
}


@probe
def calls_without_a_context():
    def creates_one(name):
        runtime(name, *RUNTIME_CALLS[name]())
        return driver.contexts()

    return ", ".join(f"`{name}`" for name in RUNTIME_CALLS if not in_a_child(creates_one, name))


@probe
def event_calls():
    def binds(name):
        use(0)
        event = new_event()
        ok(cu.cuEventRecord(event, 0))
        ok(cu.cuCtxSynchronize())
        ok(cu.cuCtxSetCurrent(0))
        twice = [out(), address(event)] if name == "cudaEventElapsedTime" else []
        assert not runtime(name, *twice, address(event))
        return current()

    names = "cudaEventQuery", "cudaEventSynchronize", "cudaEventElapsedTime", "cudaEventDestroy"
    return ", ".join(f"`{name}`" for name in names if in_a_child(binds, name))


@probe
def finaliser_without_a_context():
    use(0)
    stream = new_stream()
    ok(cu.cuCtxSetCurrent(0))
    asked = cu.cuStreamIsCapturing(stream), cu.cuStreamGetCtx(stream)
    return yes_or_no({*map(status, asked)} == {Result.CUDA_SUCCESS})


@probe
def asking_before_the_start():
    import pynvml

    pynvml.nvmlInit()
    pynvml.nvmlDeviceGetCount()
    pynvml.nvmlShutdown()
    cu.cuDriverGetVersion(), cu.cuDeviceGetCount(), cu.cuCtxGetDevice()
    cu.cuDevicePrimaryCtxGetState(0)
    return yes_or_no(not driver.started() and in_a_child(driver.count))


@probe
def fork_after_the_start():
    ok(cu.cuInit(0))
    return in_a_child(lambda: f"`{status(cu.cuInit(0)).name}`")


@probe
def visible_devices():
    def count(setting):
        os.environ["CUDA_VISIBLE_DEVICES"] = setting
        return driver.count()

    return ", ".join(str(in_a_child(count, each)) for each in ("0,0", "0,-1,0", "0x", "+0", " 0"))


@probe
def last_release():
    primary(0)
    ok(cu.cuDevicePrimaryCtxRelease(0))
    return yes_or_no(not driver.contexts())


@probe
def destroyed_stream():
    def query():
        use(0)
        ok(cu.cuStreamDestroy(stream := new_stream()))
        return f"`{status(cu.cuStreamQuery(stream)).name}`"

    return in_a_child(query)


@probe
def query_in_a_capture():
    use(0)
    ok(cu.cuEventRecord(event := new_event(), new_stream()))
    return holds_the_capture(lambda _: cu.cuEventQuery(event))


@probe
def peer_copy_in_a_capture():
    context, source, target = use(0), new_byte(), new_byte()
    return holds_the_capture(lambda s: cu.cuMemcpyPeerAsync(target, context, source, context, 1, s))


@probe
def order_of_a_peer_copy():
    use(0)
    stream, source, target = new_stream(), new_byte(0), new_byte(0)
    if not driver.SIMULATED:  # There, queued work waits by itself.
        sleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
        assert not ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(address(stream), sleep, 300_000)
    ok(cu.cuMemsetD8Async(source, 7, 1, stream))
    assert not runtime("cudaMemcpyPeer", address(target), 0, address(source), 0, ctypes.c_size_t(1))
    return yes_or_no(read(target) == 7)


@probe
def pointer_of_another_context():
    ok(cu.cuInit(0))
    ok(cu.cuCtxCreate(None, 0, 0))
    pointer, attributes = new_byte(), out()
    use(0)
    failed = runtime("cudaPointerGetAttributes", attributes, address(pointer))
    device_memory = 2
    return yes_or_no(not failed and ctypes.c_int.from_buffer(attributes).value == device_memory)


@probe(gpus=2)
def copy_from_a_pool():
    use(1)
    source = ok(cu.cuMemAllocAsync(1, 0))
    ok(cu.cuMemsetD8Async(source, 7, 1, 0))
    ok(cu.cuCtxSynchronize())
    use(0)
    target = new_byte()
    copied = status(cu.cuMemcpyAsync(target, source, 1, 0)) == Result.CUDA_SUCCESS
    return yes_or_no(copied and read(target) == 7)


def test_each_guess_has_a_probe():
    assert GUESSES.keys() == PROBES.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.gpu(gpus)) for name, (_, gpus) in PROBES.items()]
)
def test_a_guess(name):
    (question, simulated), found = GUESSES[name], PROBES[name][0]()
    if driver.SIMULATED:
        assert found == simulated
    if not os.environ.get("DEVCTX_TEST_HARDWARE"):
        return None
    verdict = "agrees" if found == simulated else "DIFFERS"
    asked = "the simulator, in a rehearsal" if driver.SIMULATED else "the driver"
    return f"{verdict}: {question}\n    {asked}: {found}\n    the simulator: {simulated}"
