"""Plug-ins: the installed example, faulty ones, and the conformance suites."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import devctx
from devctx import DevctxError, device, testing, to

from ..support import installs, need, python

pytestmark = pytest.mark.isolated(env=installs.custom_cpu)


def test_entry_points_are_read_only_for_what_is_unknown():
    with device("cpu"):
        to({"x": numpy.ones(2), "label": "text"}, "numpy")
    assert "custom_cpu" not in sys.modules
    assert device("custom_cpu") is device("CUSTOM_CPU:0")
    assert "custom_cpu" in sys.modules


LIBRARY = "import threading; state = threading.local()"
ADAPTER = """
import devctx, mylib
from custom_cpu.plugin import CustomCpuFramework

class Adapter(CustomCpuFramework):
    name = module = "mylib"
    kinds = {"cpu": "cpu"}

    def guard(self, where):
        def step():
            mylib.state.index = where.index
            return lambda: delattr(mylib.state, "index")
        return step
"""


@pytest.mark.parametrize("when", ["before", "inside", "by its adapter"])
def test_an_installed_framework_follows_blocks_unasked(when, tmp_path):
    (tmp_path / "mylib.py").write_text(LIBRARY)
    (tmp_path / "adapter.py").write_text(ADAPTER)
    announce(tmp_path, "[devctx.frameworks]\nmylib = adapter:Adapter\n")
    if when == "before":
        __import__("mylib")
    with device("cpu:1"):
        assert ("adapter" in sys.modules) == (when == "before")
        __import__("adapter" if when == "by its adapter" else "mylib")
        assert sys.modules["mylib"].state.index == 1
    assert not hasattr(sys.modules["mylib"].state, "index")


def test_a_framework_follows_a_block_while_another_thread_is_loading_its_plug_in(tmp_path):
    (tmp_path / "mylib.py").write_text(LIBRARY)
    (tmp_path / "adapter.py").write_text(f"import mylib; mylib.pause(){ADAPTER}")
    announce(tmp_path, "[devctx.frameworks]\nmylib = adapter:Adapter\n")
    mylib, loading, used = __import__("mylib"), threading.Event(), threading.Event()
    mylib.pause = lambda: (loading.set(), used.wait(0.5))

    def use():
        with device("cpu:1"):
            found = vars(mylib.state).get("index")
            used.set()
            return found

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(use)
        assert loading.wait(60) and use() == first.result() == 1


def test_a_plug_in_keeps_a_name_that_devctx_took_up_later():
    from custom_cpu.plugin import CustomCpuFramework, CustomCpuRuntime

    devctx.register(type("Hip", (CustomCpuRuntime,), {"kind": "hip"}))
    devctx.register(type("Numba", (CustomCpuFramework,), {"name": "numba"}))
    assert device("hip:1").kind == "hip" and device("rocm:1").kind == "cuda"
    assert type(to(numpy.ones(1), "numba")).__module__ == "custom_cpu"


def test_a_rocm_build_stands_in_for_the_driver():
    calls = [0]

    @devctx.register
    class Amd(devctx.cuda.Library):
        api_version, name, module = 1, "amd", "json"

        def hip(self):
            return devctx.cuda.Hip(lambda: 2, lambda: calls[-1], calls.append, waited.append, bool)

    waited = []
    with device("rocm:1") as entered:
        assert calls == [0, 1] and devctx.current_device() is entered and entered.initialized
        with pytest.raises(devctx.DeviceUnavailableError, match="ROCm"), devctx.stream():
            pass
    devctx.synchronize()
    assert (calls, waited, devctx.devices("hip")) == ([0, 1, 0], [1], ["cuda:0", "cuda:1"])
    with pytest.raises(devctx.DeviceUnavailableError, match="found 2 GPUs"), device(2):
        pass


def test_an_unknown_array_type_finds_its_plug_in():
    import custom_cpu

    assert devctx.device_of(custom_cpu.full(2, 1)) is device("custom_cpu:0")


def test_the_example_end_to_end():
    torch = need("torch")
    t = torch.ones(3)
    with device("custom_cpu:1") as entered:
        import custom_cpu

        assert not entered.initialized
        x, y = to(t, "custom_cpu"), custom_cpu.full(3, 2)
    assert x.data.ctypes.data == t.data_ptr()
    result = custom_cpu.axpy(3, x, y)
    assert devctx.device_of(result) is entered
    assert to(result, "torch", copy=False).tolist() == [5, 5, 5]
    assert custom_cpu.driver.initialized == {1}
    assert to(result, device="custom_cpu:0").device == 0
    double = devctx.bridge(lambda x: custom_cpu.axpy(1, x, x), custom_cpu, backward=lambda g, x: g)
    assert double(t.requires_grad_()).tolist() == [2, 2, 2]


def test_the_example_conforms():
    import custom_cpu

    assert not testing.check_runtime("custom_cpu").skipped
    passed = testing.check_framework("custom_cpu", lambda: custom_cpu.full(2, 0))
    assert len(passed) == 7 and len(passed.skipped) == 2  # The first suite has started its devices.


def test_the_first_suite_in_a_process_can_make_every_check():
    import custom_cpu

    assert not testing.check_framework("custom_cpu", lambda: custom_cpu.full(2, 0)).skipped


@pytest.mark.parametrize("kind", ["cpu", "meta"])
def test_the_built_in_runtimes_conform(kind):
    assert testing.check_runtime(kind)


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "paddle"])
def test_the_built_in_frameworks_conform(name):
    module = need("jax.numpy" if name == "jax" else name)
    assert testing.check_framework(name, lambda: module.zeros([2]))


def eager_select(self, index, select):
    self.activate(index)
    return select(self, index)


def forgetful_select(self, index, select):
    select(self, index)


def activate_all(self, index, activate):
    activate(self, 0), activate(self, 1)


def has_any(self, index, has):
    return True


def ignore_strides(self, buffer, where, wrap):
    flat = devctx.Buffer(buffer.span.start, (buffer.size,), None, buffer.dtype, owner=buffer.owner)
    return wrap(self, flat if buffer.strides == (-4,) else buffer, where)


def always_copy(self, buffer, where, wrap):
    return wrap(self, buffer.copy_on_host(), where)


def leak(self, buffer, where, wrap, kept=[]):  # noqa: B006
    kept.append(buffer)
    return wrap(self, buffer, where)


def share_for_a_copy(self, array, where, copy):
    return type(array)(array.data, where.index)


#: The method that each stands in for, and what the suite must then say.
FAULTS = {
    eager_select: ("select", "check_blocks_nest.*new contexts on custom_cpu"),
    forgetful_select: ("select", "check_blocks_nest"),
    activate_all: ("activate", "check_activation"),
    has_any: ("has", "one device more"),
    ignore_strides: ("wrap", "reversed"),
    always_copy: ("wrap", "copies it.*can_share = False"),
    leak: ("wrap", "the source outlived its view"),
    share_for_a_copy: ("copy", "check_copies_are_separate"),
}


@pytest.mark.parametrize("faulty", FAULTS)
def test_the_suites_fail_a_faulty_plug_in(faulty):
    from custom_cpu.plugin import CustomCpuFramework, CustomCpuRuntime

    method, complaint = FAULTS[faulty]
    cls = CustomCpuRuntime if method in ("select", "activate", "has") else CustomCpuFramework
    sound = getattr(cls, method)
    setattr(cls, method, lambda *args: faulty(*args, sound))
    check = testing.check_runtime if cls is CustomCpuRuntime else testing.check_framework
    with pytest.raises(AssertionError, match=complaint):
        check("custom_cpu")


BAD_PLUG_INS = """
import devctx
from custom_cpu.plugin import CustomCpuRuntime as Good

class Incomplete(devctx.Runtime):
    api_version, kind = 1, "partial"

class Future(Good):
    api_version, kind = 2, "future"

class Duplicate(Good):
    kind = "cuda"

class Uncountable(Good):
    kind = "uncountable"

    def count(self):
        raise OSError("<b>on fire</b>")
"""


def announce(folder, entry_points):
    (folder / "some-1.dist-info").mkdir()
    (folder / "some-1.dist-info" / "METADATA").write_text("Name: some\nVersion: 1\n")
    (folder / "some-1.dist-info" / "entry_points.txt").write_text(entry_points)
    sys.path.insert(0, str(folder))


def install_bad_plug_ins(folder):
    (folder / "bad.py").write_text(BAD_PLUG_INS)
    (folder / "broken.py").write_text("raise OSError('<script>no driver</script>')")
    announce(
        folder,
        "[devctx.runtimes]\nbroken = broken:Runtime\nincomplete = bad:Incomplete\n"
        "future = bad:Future\nduplicate = bad:Duplicate\nuncountable = bad:Uncountable\n"
        "[devctx.frameworks]\nstranger = json:loads\n",
    )


def test_faulty_plug_ins_are_named_and_the_rest_work(tmp_path):
    install_bad_plug_ins(tmp_path)
    with pytest.warns(devctx.DevctxWarning) as caught:
        assert device("custom_cpu:1") in devctx.devices()
        report = devctx.info()
    said = "\n".join(str(warning.message) for warning in caught)
    for words in (
        "broken (broken:Runtime) is left out: OSError",
        "Incomplete is incomplete: it lacks activate, count, is_initialized, synchronize",
        "Future is written for version 2",
        "Duplicate is a duplicate: 'cuda' is taken",
        "stranger (json:loads) is left out",
        "'uncountable' failed to count",
    ):
        assert words in said
    with pytest.raises(devctx.InvalidDeviceError, match="Plug-ins left out: broken"):
        device("future")
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    assert json.loads(json.dumps(report)) == report


def test_register():
    from custom_cpu.plugin import CustomCpuRuntime

    torch = need("torch")

    @devctx.register
    class Phantom(CustomCpuRuntime):
        kind, aliases, names, priority = "phantom", ("ghost",), {"torch": "meta"}, 1000

    assert devctx.register(Phantom) is Phantom
    with device("auto") as best:
        assert best is device("ghost:0") and torch.ones(1).is_meta
    for attributes, message in [
        ({"kind": "phantom"}, "duplicate"),
        ({"kind": "auto"}, "duplicate"),
        ({"kind": "Two words"}, "not a lower-case word"),
        ({"kind": None}, "lacks kind"),
    ]:
        with pytest.raises(DevctxError, match=message):
            devctx.register(type("Other", (CustomCpuRuntime,), attributes))


def test_the_command_line_lists_plug_ins():
    listing = python("-m", "devctx").stdout
    assert "custom_cpu:1" in listing and "custom_cpu.plugin:CustomCpuRuntime)" in listing


@pytest.mark.parametrize("conduct", ["raises", "opens a block"])
def test_blocks_go_on_whatever_a_library_does_to_prepare(conduct, tmp_path):
    (tmp_path / "extension.py").write_text("")
    sys.path.append(str(tmp_path))
    calls = []

    @devctx.register
    class Extension(devctx.cuda.Library):
        api_version, name, module = 1, "extension", "extension"

        def prepare_start(self, others, gpu):
            calls.append(conduct)
            if conduct == "raises":
                raise RuntimeError("it cannot prepare")
            with device("cpu:2"):
                pass

    with device("cpu"):
        devctx.devices("cuda")
    with pytest.warns(match="cannot prepare") if conduct == "raises" else contextlib.nullcontext():
        __import__("extension")
    with device("cpu:1") as entered:
        assert entered == "cpu:1" and calls == [conduct]


SELF_REGISTERING = """
import threading, devctx

@devctx.register
class Own(devctx.cuda.Library):
    api_version, name, module = 1, "own", __name__

thread = threading.Thread(target=devctx.device("cpu:1")(dir), daemon=True)
thread.start()
thread.join(30)
"""


def test_a_library_that_registers_itself_may_wait_for_a_threads_block(tmp_path):
    (tmp_path / "own.py").write_text(SELF_REGISTERING)
    sys.path.append(str(tmp_path))
    with device("cpu"):
        assert not __import__("own").thread.is_alive()
