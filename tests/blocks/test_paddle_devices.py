"""Paddle on two custom devices, whose trace shows when each is initialised."""

import contextlib
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import devctx
from devctx import device, device_guard, testing

from ..support import installs, need

paddle = need("paddle")
pytestmark = pytest.mark.isolated(env=installs.paddle_fakedev)


def place():
    return str(devctx.device_of(paddle.to_tensor([1.0])))


@contextlib.contextmanager
def traced():
    lines, stderr = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(stderr, 2)
        log.seek(0)
        lines += [line.removeprefix("[fakedev] ").strip() for line in log if "[fakedev]" in line]


def test_a_device_is_initialised_at_first_use_and_no_sooner():
    with traced() as calls:
        with device("fakedev:1") as entered:
            assert not entered.initialized
        assert list(map(str, devctx.devices()))[-2:] == ["fakedev:0", "fakedev:1"]
        devctx.info(), devctx.synchronize()
    assert calls == []
    with traced() as calls, device("fakedev:1"):
        assert place() == "fakedev:1"
    assert "init_device 1" in calls and "init_device 0" not in calls
    assert (device("fakedev:0").initialized, device("fakedev:1").initialized) == (False, True)


def test_lazy_false():
    with traced() as calls, device_guard("fakedev:1", lazy=False):
        pass
    assert "init_device 1" in calls and "init_device 0" not in calls


def test_every_spelling_of_paddles_own_guard_nests_as_it_does():
    specs = [
        "cpu",
        "CPU",
        "fakedev",
        "fakedev:1",
        paddle.CPUPlace(),
        paddle.CustomPlace("fakedev", 1),
    ]

    def walk(guard):
        for outer in specs:
            with guard(outer):
                for inner in specs:
                    with guard(inner):
                        yield paddle.get_device(), place()
                    yield paddle.get_device(), place()
            yield paddle.get_device(), place()

    assert list(walk(device_guard)) == list(walk(paddle.device.device_guard))


def test_where_paddles_own_guard_goes_wrong():
    tensor = paddle.to_tensor([1.0], place="fakedev:1")
    guard = device_guard(tensor.place)
    with guard, guard:
        assert place() == "fakedev:1"
    assert place() == "fakedev:0"
    for bad in ("nosuchdev", "nosuchdev:0", tensor):
        with pytest.raises(ValueError, match="does not name a device"):
            device_guard(bad)
    with pytest.raises(devctx.DeviceUnavailableError, match="2 fakedev"), device("fakedev:2"):
        pass


def test_what_was_set_natively_is_restored():
    paddle.set_device("fakedev:1")
    with device("cpu"):
        paddle.set_device("fakedev:0")
    assert place() == "fakedev:1"


def test_two_threads_may_share_a_device_but_not_differ():
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with device("fakedev:1"):
            entered.set()
            leave.wait()
            return place()

    with ThreadPoolExecutor(1) as pool:
        with device("fakedev:1"):
            held = pool.submit(hold)
            entered.wait()
        with pytest.raises(devctx.DeviceUnavailableError, match="whole process"), device("cpu"):
            pass
        with device_guard("cpu", frameworks=["numpy"]):
            leave.set()
        assert held.result() == "fakedev:1"
    assert place() == "fakedev:0"


def test_exchange_touches_only_the_devices_involved():
    values = numpy.arange(6, dtype="f").reshape(2, 3)
    with traced() as calls:
        on_host = devctx.to(values, "paddle")
        assert on_host.data_ptr() == values.ctypes.data
        assert devctx.to(on_host, copy=True).place.is_cpu_place()
    assert "init_device 0" not in calls
    with traced() as calls:
        there = devctx.to(values.T, "paddle", device="fakedev:1")
        assert devctx.device_of(there) is device("fakedev:1")
        assert devctx.to(there, "numpy").tolist() == values.T.tolist()
    assert "init_device 0" not in calls
    assert devctx.device_of(devctx.to(there, device="fakedev:0")) is device("fakedev:0")


def test_conformance():
    assert testing.check_runtime("fakedev")
    assert testing.check_framework("paddle", lambda: paddle.to_tensor([1.0]))


@pytest.mark.parametrize("main", ["has set the device", "is in a block"])
def test_a_copy_in_one_thread_leaves_the_others_place_alone(main):
    values, seen = numpy.arange(6, dtype="f").reshape(2, 3), set()

    def work():
        sys.setprofile(lambda *_: seen.add(paddle.base.framework._global_expected_place_))
        for source in (values, values.T, devctx.to(values, "paddle").T):
            there = devctx.to(source, "paddle", device="fakedev:0")
            assert devctx.to(there, "numpy").tolist() == source.tolist()
            assert devctx.device_of(devctx.to(there, device="fakedev:1")) == "fakedev:1"
            devctx.to(source, "paddle", copy=True), devctx.to(source, "paddle", dtype="float64")
        sys.setprofile(None)

    paddle.set_device("fakedev:0")
    block = device("fakedev:0") if main == "is in a block" else contextlib.nullcontext()
    with block, ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert set(map(str, seen)) == {"Place(fakedev:0)"}


def test_a_kernel_on_another_device_raises_and_does_not_move_other_threads():
    there = paddle.to_tensor([1.0], place="fakedev:1")
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(devctx.to, there, copy=True).exception()
    assert "would move the work of MainThread" in str(error) and place() == "fakedev:0"
    assert devctx.device_of(devctx.to(there, copy=True)) == "fakedev:1"
