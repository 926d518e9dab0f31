"""The simulator itself, against the sources that its README names."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support import driver
from .calls import (
    Result,
    address,
    begin_capture,
    cu,
    current,
    end_capture,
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

pytestmark = [pytest.mark.gpu, pytest.mark.simulator]


def assert_capture_is_lost(stream):
    assert status(cu.cuStreamEndCapture(stream)) == Result.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


# The context stack


def test_setting_no_context_pops_the_stack():
    below = use(0)
    ok(cu.cuCtxPushCurrent(primary(1)))
    ok(cu.cuCtxSetCurrent(0))
    assert current() == int(below)
    for _ in range(2):  # The second time, the stack is empty already.
        ok(cu.cuCtxSetCurrent(0))
        assert current() == 0
    assert status(cu.cuCtxPopCurrent()) == Result.CUDA_ERROR_INVALID_CONTEXT


def test_setting_a_context_replaces_the_top_of_the_stack():
    below = use(0)
    ok(cu.cuCtxPushCurrent(primary(1)))
    top = use(2)
    assert [int(ok(cu.cuCtxPopCurrent())) for _ in range(2)] == [int(top), int(below)]
    assert current() == 0


def test_the_stack_is_deep_and_belongs_to_one_thread():
    contexts = [int(primary(depth % 3)) for depth in range(200)]
    for context in contexts:
        ok(cu.cuCtxPushCurrent(context))
    assert in_another_thread(current) == 0
    assert [int(ok(cu.cuCtxPopCurrent())) for _ in contexts] == contexts[::-1]


# Contexts that are not primary


def new_context(gpu):
    ok(cu.cuInit(0))
    return ok(cu.cuCtxCreate(None, 0, gpu))


def test_a_created_context_is_pushed_and_is_not_primary():
    below = use(0)
    context = new_context(1)
    assert current() == int(context)
    assert int(ok(cu.cuCtxGetDevice())) == 1
    assert driver.contexts() == [0]
    ok(cu.cuCtxDestroy(context))
    assert current() == int(below)
    assert status(cu.cuCtxDestroy(below)) == Result.CUDA_ERROR_INVALID_CONTEXT


@pytest.mark.parametrize(
    ("version", "arguments"), [(3020, [0]), (11040, [None, 0, 0]), (12050, [None, 0])]
)
def test_each_version_of_creating_a_context_is_found(version, arguments):
    ok(cu.cuInit(0))
    _, function, _ = cu.cuGetProcAddress(b"cuCtxCreate", version, 0)
    create = ctypes.cast(function, ctypes.CFUNCTYPE(ctypes.c_int))
    assert create(ctypes.byref(ctypes.c_void_p()), *arguments, 3) == 0
    assert int(ok(cu.cuCtxGetDevice())) == 3


def test_streams_and_events_belong_to_a_context():
    first = use(0)
    stream, event, byte = new_stream(), new_event(), new_byte()
    second = new_context(0)
    other = new_stream()
    assert int(ok(cu.cuStreamGetCtx(stream))) == int(first)
    for handle in (other, 0, cu.CU_STREAM_PER_THREAD):
        assert int(ok(cu.cuStreamGetCtx(handle))) == int(second)
        assert status(cu.cuEventRecord(event, handle)) == Result.CUDA_ERROR_INVALID_HANDLE

    ok(cu.cuMemsetD8Async(byte, 7, 1, stream))
    ok(cu.cuEventRecord(event, stream))
    ok(cu.cuCtxSynchronize())
    assert read(byte) == 0
    ok(cu.cuStreamWaitEvent(other, event, 0))
    ok(cu.cuStreamSynchronize(other))
    assert read(byte) == 7


def test_the_runtime_uses_the_current_context_until_a_device_is_set():
    context = new_context(1)
    stream, device = ctypes.c_void_p(), ctypes.c_int()
    assert runtime("cudaStreamCreate", ctypes.byref(stream)) == 0
    assert runtime("cudaGetDevice", ctypes.byref(device)) == 0
    assert int(ok(cu.cuStreamGetCtx(stream.value))) == int(context)
    assert (device.value, driver.contexts()) == (1, [])

    assert runtime("cudaSetDevice", 1) == 0
    assert driver.contexts() == [1]
    assert int(ok(cu.cuCtxPopCurrent())) == int(primary(1))
    assert current() == 0


def test_destroying_a_context_frees_its_memory_but_not_a_pools():
    context = new_context(1)
    own, pooled = new_byte(), ok(cu.cuMemAllocAsync(1, 0))
    owner = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    assert int(ok(cu.cuPointerGetAttribute(owner, own))) == int(context)
    ok(cu.cuCtxDestroy(context))
    assert [driver.gpu_of(int(own)), driver.gpu_of(int(pooled))] == [None, 1]


def test_a_context_destroyed_by_another_thread_stays_current():
    context = new_context(0)
    ok(in_another_thread(lambda: cu.cuCtxDestroy(context)))
    assert current() == int(context)
    assert status(cu.cuMemAlloc(1)) == Result.CUDA_ERROR_CONTEXT_IS_DESTROYED
    assert runtime("cudaDeviceSynchronize") == Result.CUDA_ERROR_CONTEXT_IS_DESTROYED
    ok(cu.cuCtxPopCurrent())
    assert status(cu.cuCtxPushCurrent(context)) == Result.CUDA_ERROR_INVALID_CONTEXT


# Copies in a capture


@pytest.mark.parametrize("api", ["driver", "runtime"])
@pytest.mark.parametrize("gpu", [0, 1])
def test_a_peer_copy_cannot_be_captured(api, gpu):
    there, target = use(gpu), new_byte()
    here, source, stream = use(0), new_byte(7), new_stream()

    def copy():
        if api == "driver":
            return status(cu.cuMemcpyPeerAsync(target, there, source, here, 1, stream))
        ends = address(target), gpu, address(source), 0
        return runtime("cudaMemcpyPeerAsync", *ends, ctypes.c_size_t(1), address(stream))

    begin_capture(stream)
    assert copy() == Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    assert_capture_is_lost(stream)
    assert copy() == Result.CUDA_SUCCESS
    ok(cu.cuStreamSynchronize(stream))
    assert read(target) == 7


@pytest.mark.parametrize("function", ["cuMemcpyAsync", "cuMemcpyDtoDAsync"])
def test_a_plain_copy_is_captured_and_replayed(function):
    use(0)
    target, source, stream = new_byte(), new_byte(7), new_stream()
    begin_capture(stream)
    ok(getattr(cu, function)(target, source, 1, stream))
    graph = end_capture(stream)
    ok(cu.cuStreamSynchronize(stream))
    assert read(target) == 0
    ok(cu.cuGraphLaunch(graph, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert read(target) == 7


# Peer access

INCOMPATIBLE_DRIVER_CONTEXT = 49  # Only the runtime has this error.


def can_access_peer(gpu, peer):
    answer = ctypes.c_int()
    assert runtime("cudaDeviceCanAccessPeer", ctypes.byref(answer), gpu, peer) == 0
    assert answer.value == ok(cu.cuDeviceCanAccessPeer(gpu, peer))
    return answer.value


def test_gpus_are_not_peers_by_default():
    use(0)
    assert not can_access_peer(0, 1)
    refused = status(cu.cuCtxEnablePeerAccess(primary(1), 0))
    assert refused == Result.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED
    assert runtime("cudaDeviceEnablePeerAccess", 1, 0) == Result.CUDA_ERROR_INVALID_DEVICE


def test_peer_access_is_enabled_once_in_each_direction():
    os.environ["SIMCUDA_PEERS"] = "1"
    peer, own = primary(1), use(0)
    assert can_access_peer(0, 1)
    assert not can_access_peer(0, 0)
    assert status(cu.cuCtxEnablePeerAccess(own, 0)) == Result.CUDA_ERROR_INVALID_CONTEXT
    assert status(cu.cuCtxEnablePeerAccess(peer, 1)) == Result.CUDA_ERROR_INVALID_VALUE
    ok(cu.cuCtxEnablePeerAccess(peer, 0))

    already = Result.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
    assert status(cu.cuCtxEnablePeerAccess(peer, 0)) == already
    assert runtime("cudaDeviceEnablePeerAccess", 1, 0) == already
    assert runtime("cudaGetLastError") == already
    use(1)
    assert status(cu.cuCtxDisablePeerAccess(own)) == Result.CUDA_ERROR_PEER_ACCESS_NOT_ENABLED
    assert runtime("cudaDeviceEnablePeerAccess", 0, 0) == 0
    assert runtime("cudaDeviceDisablePeerAccess", 0) == 0


def test_the_runtime_enables_peer_access_only_from_a_primary_context():
    os.environ["SIMCUDA_PEERS"] = "1"
    new_context(0)
    assert runtime("cudaDeviceEnablePeerAccess", 1, 0) == INCOMPATIBLE_DRIVER_CONTEXT


def test_copies_between_gpus_are_staged_without_peer_access():
    os.environ["SIMCUDA_PEERS"] = "1"
    there, far = use(1), new_byte()
    here, near, beside = use(0), new_byte(7), new_byte()

    def staged_of_three_copies():
        before = driver.staged_copies()
        ok(cu.cuMemcpyPeerAsync(far, there, near, here, 1, 0))
        ok(cu.cuMemcpyAsync(beside, far, 1, 0))
        ok(cu.cuMemcpyAsync(near, beside, 1, 0))  # This one stays on its GPU.
        assert read(beside) == 7
        return driver.staged_copies() - before

    assert staged_of_three_copies() == 2
    ok(cu.cuCtxEnablePeerAccess(there, 0))
    assert staged_of_three_copies() == 0
    ok(cu.cuCtxDisablePeerAccess(there))
    assert staged_of_three_copies() == 2


def test_a_captured_copy_is_staged_at_each_replay():
    use(1)
    far = new_byte()
    use(0)
    near, stream = new_byte(), new_stream()
    begin_capture(stream)
    ok(cu.cuMemcpyAsync(far, near, 1, stream))
    graph = end_capture(stream)
    for replays in range(3):
        assert driver.staged_copies() == replays
        ok(cu.cuGraphLaunch(graph, stream))


# Failures


@pytest.mark.parametrize("code", [803, 999])
def test_the_driver_can_fail_to_start(code):
    os.environ["SIMCUDA_INIT_ERROR"] = str(code)
    assert status(cu.cuInit(0)) == code
    assert runtime("cudaGetDeviceCount", ctypes.byref(ctypes.c_int())) == code
    assert status(cu.cuDeviceGetCount()) == Result.CUDA_ERROR_NOT_INITIALIZED


@pytest.mark.parametrize("variable", ["SIMCUDA_BUSY", "SIMCUDA_FULL"])
def test_a_gpu_can_refuse_new_contexts(variable):
    error = {
        "SIMCUDA_BUSY": Result.CUDA_ERROR_DEVICE_UNAVAILABLE,
        "SIMCUDA_FULL": Result.CUDA_ERROR_OUT_OF_MEMORY,
    }[variable]
    earlier = use(0)
    os.environ[variable] = "1"
    assert status(cu.cuDevicePrimaryCtxRetain(1)) == error
    assert status(cu.cuCtxCreate(None, 0, 1)) == error
    assert runtime("cudaSetDevice", 1) == error
    assert (current(), driver.contexts()) == (int(earlier), [0])

    os.environ[variable] = "0"  # A context that exists already is not affected.
    assert [runtime("cudaSetDevice", gpu) for gpu in (1, 0)] == [0, 0]


# Events


@pytest.mark.parametrize(
    ("function", "contexts"),
    [
        ("cudaEventDestroy", [0, 1]),
        ("cudaEventElapsedTime", [0, 1]),
        ("cudaEventQuery", [1]),
        ("cudaEventSynchronize", [1]),
    ],
)
def test_some_event_calls_of_the_runtime_create_a_context(function, contexts):
    use(1)
    event = new_event()
    ok(cu.cuEventRecord(event, 0))
    ok(cu.cuEventSynchronize(event))
    arguments = [address(event)]
    if function == "cudaEventElapsedTime":
        arguments = [ctypes.byref(ctypes.c_float()), address(event), address(event)]
    assert in_another_thread(lambda: runtime(function, *arguments)) == 0
    assert driver.contexts() == contexts


def test_destroying_an_event_through_the_driver_creates_no_context():
    use(1)
    event = new_event()
    ok(in_another_thread(lambda: cu.cuEventDestroy(event)))
    assert driver.contexts() == [1]


# Events in a capture

RECORD_EXTERNAL = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
WAIT_EXTERNAL = cu.CUevent_wait_flags.CU_EVENT_WAIT_EXTERNAL


def recorded(stream):
    event = new_event()
    ok(cu.cuEventRecord(event, stream))
    return event


def capture_after_an_event():
    """A stream that is being captured, and a finished event from before the capture."""
    use(0)
    stream, event = new_stream(), recorded(new_stream())
    ok(cu.cuEventSynchronize(event))
    begin_capture(stream)
    return stream, event


def relax():
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    ok(cu.cuThreadExchangeStreamCaptureMode(relaxed))


@pytest.mark.parametrize("function", ["cuEventQuery", "cuEventSynchronize"])
def test_the_host_cannot_ask_about_a_captured_event_in_any_mode(function):
    stream, _ = capture_after_an_event()
    relax()
    assert status(getattr(cu, function)(recorded(stream))) == Result.CUDA_ERROR_CAPTURED_EVENT
    assert_capture_is_lost(stream)


def test_other_events_can_be_used_during_a_capture():
    stream, event = capture_after_an_event()
    ok(cu.cuEventQuery(event))
    ok(cu.cuEventSynchronize(event))
    ok(cu.cuEventDestroy(event))
    end_capture(stream)


def test_a_setting_makes_every_query_potentially_unsafe():
    os.environ["SIMCUDA_UNSAFE_QUERY"] = "1"
    stream, event = capture_after_an_event()

    def relaxed_query():
        relax()
        return cu.cuEventQuery(event)

    ok(in_another_thread(relaxed_query))
    refused = status(in_another_thread(lambda: cu.cuEventQuery(event)))
    assert refused == Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    assert_capture_is_lost(stream)


def test_a_capture_cannot_wait_for_an_event_outside_it():
    stream, event = capture_after_an_event()
    refused = status(cu.cuStreamWaitEvent(stream, event, 0))
    assert refused == Result.CUDA_ERROR_STREAM_CAPTURE_ISOLATION
    assert_capture_is_lost(stream)


def test_two_captures_cannot_be_merged():
    first, _ = capture_after_an_event()
    second = new_stream()
    begin_capture(second)
    refused = status(cu.cuStreamWaitEvent(second, recorded(first), 0))
    assert refused == Result.CUDA_ERROR_STREAM_CAPTURE_MERGE
    assert_capture_is_lost(first)
    assert_capture_is_lost(second)


def test_the_streams_and_events_of_a_spoiled_capture_cannot_be_used():
    stream, _ = capture_after_an_event()
    captured = recorded(stream)
    assert status(cu.cuStreamSynchronize(stream)) == Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    for results in (
        cu.cuEventRecord(new_event(), stream),
        cu.cuStreamWaitEvent(stream, new_event(), 0),
        cu.cuStreamWaitEvent(new_stream(), captured, 0),
    ):
        assert status(results) == Result.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    assert_capture_is_lost(stream)


def test_external_events_order_each_launch_of_a_graph():
    use(0)
    source, target = new_byte(), new_byte()
    stream, writer, written, copied = new_stream(), new_stream(), new_event(), new_event()
    begin_capture(stream)
    ok(cu.cuStreamWaitEvent(stream, written, WAIT_EXTERNAL))
    ok(cu.cuMemcpyAsync(target, source, 1, stream))
    ok(cu.cuEventRecordWithFlags(copied, stream, RECORD_EXTERNAL))
    graph = end_capture(stream)
    for value in (7, 8):
        ok(cu.cuMemsetD8Async(source, value, 1, writer))
        ok(cu.cuEventRecord(written, writer))
        ok(cu.cuGraphLaunch(graph, stream))
        ok(cu.cuEventSynchronize(copied))
        assert read(target) == value


def test_the_external_flags_are_invalid_outside_a_capture():
    use(0)
    stream, event = new_stream(), new_event()
    assert status(cu.cuEventRecordWithFlags(event, stream, RECORD_EXTERNAL)) != Result.CUDA_SUCCESS
    assert status(cu.cuStreamWaitEvent(stream, event, WAIT_EXTERNAL)) != Result.CUDA_SUCCESS
