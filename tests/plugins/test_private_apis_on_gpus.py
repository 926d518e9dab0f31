"""The private APIs that GPU blocks use, and what devctx does when one of them does not fit."""

import functools
import os

import pytest

import devctx
from devctx import device
from devctx._base import private

from ..support import driver, need, streams
from ..support.breaking import GONE, GPU_APIS, broken, fallbacks, gives

torch, cupy = need("torch"), need("cupy")
#: What an older torch, such as 2.11, does not have.
ABSENT = [] if hasattr(torch._C, "_remove_obj_from_tls") else ["torch's state for its threads"]


@pytest.mark.isolated
def test_cupy_can_be_imported_and_hooked_without_a_gpu():
    from devctx._cuda.libraries import cuda_libraries

    with device("cpu"):
        assert device(cupy.cuda.Device(3)) is device("cuda:3")
    cuda_libraries.update(start=False)
    assert "cupy" in [each.name for each in cuda_libraries.libraries]
    assert (cuda_libraries.broken, cuda_libraries.unhooked) == ({}, [])


def gpu_blocks_and_hand_overs_are_right():
    for gpu in (driver.FAR, driver.FAR // 2):
        with device(gpu):
            assert driver.gpu_of(torch.empty(1)) == driver.gpu_of(cupy.empty(1)) == gpu
            with streams.side("torch"):
                out = streams.empty("cupy")
                for value in (7, 8):  # The second may take a fast path.
                    streams.copy(out, devctx.to(streams.late("torch", value), "cupy"))
                    assert (streams.finish(out) == value).all()
    assert driver.gpu_of(cupy.empty(1)) == driver.gpu_of(torch.empty(1, device="cuda")) == 0


@pytest.mark.gpu
def test_each_is_used_on_a_gpu():
    for name in ("numba.cuda", "cuda.core", "triton"):
        need(name)
    gpu_blocks_and_hand_overs_are_right()
    assert all(private.apis[name].value for name in GPU_APIS)
    problems = [said for said in devctx.info()["problems"] if "hook" in said or "not used" in said]
    assert [said.partition(" is not used")[0] for said in problems] == ABSENT


@pytest.mark.gpu(3)
@pytest.mark.parametrize("how", ["gone", "changed"])
@pytest.mark.parametrize("name", GPU_APIS)
def test_one_that_is_broken_on_a_gpu_is_named_and_costs_no_result(name, how):
    path, changed = GPU_APIS[name]
    with broken(path, GONE if how == "gone" else changed):
        gpu_blocks_and_hand_overs_are_right()
    (said,) = fallbacks()
    assert said.startswith(name)


@pytest.mark.gpu
def test_a_hand_over_to_numba_is_right_without_torchs_flag():
    name, path = "torch's flag for a resizable storage", "torch:Tensor.numpy"
    need("numba.cuda")
    with device(driver.FAR):
        x = streams.late("torch", 7)
        devctx.device_of(x), devctx.device(driver.FAR).native("numba")
        with broken(path, gives(None)):
            private.apis[name]()
        view = devctx.to(x, "numba")
    assert driver.pointer(view) == x.data_ptr() and (streams.download(view) == 7).all()
    assert [said.partition(" is not used")[0] for said in fallbacks()] == [name, *ABSENT]


#: For each library: a use that gives its GPU, a private name that its hooks need, and a public
#: function of its that would no longer go through them.
HOOKED = {
    "torch": ("driver.gpu_of(torch.empty(1, device='cuda'))", "cuda:_DeviceGuard", "cuda:init"),
    "cupy": ("driver.gpu_of(cupy.empty(1))", "_core:_reduction", ":add"),
    "numba": (
        "driver.gpu_of(numba.device_array(1))",
        "cuda.cudadrv.devices:_DeviceList",
        "cuda:current_context",
    ),
    "triton": ("triton.runtime.driver.active.get_current_device()", ":JITFunction.preload", None),
}


@pytest.mark.gpu(3)
@pytest.mark.parametrize(
    ("name", "how"),
    [
        (name, how)
        for name in HOOKED
        for how in ("gone", "bypassed")
        if HOOKED[name][2] or how == "gone"
    ],
)
def test_a_library_whose_hooks_do_not_fit_is_named_and_still_follows(name, how):
    use, needed, public = HOOKED[name]
    names = {"driver": driver, name: need("numba.cuda" if name == "numba" else name)}
    path = f"{name}.{needed if how == 'gone' else public}".replace(".:", ":")
    with broken(path, GONE if how == "gone" else gives(None)), device(1):
        pass
    with device(2):
        assert eval(use, names) == 2
    assert eval(use, names) == 0
    assert any(said.startswith(f"{name} cannot be hooked") for said in devctx.info()["problems"])


@pytest.mark.gpu
def test_with_all_of_them_turned_off_a_gpu_block_is_right_though_not_deferred():
    os.environ["DEVCTX_PUBLIC_ONLY"] = "1"
    with device(driver.FAR):
        assert driver.contexts() == [driver.FAR]
    gpu_blocks_and_hand_overs_are_right()


@pytest.mark.gpu(3)
@pytest.mark.parametrize("how", ["gone", "changed"])
def test_without_cupys_list_of_memos_a_memoised_function_is_still_right(how):
    memoised = cupy.memoize(for_each_device=True)(lambda: cupy.empty(1))
    with broken("cupy:memoize", GONE if how == "gone" else gives(functools.cache)), device(2):
        assert driver.gpu_of(memoised()) == 2
    with device(0):
        assert driver.gpu_of(memoised()) == 0
    assert any(said.startswith("cupy cannot be hooked") for said in devctx.info()["problems"])


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["gone", "changed"])
def test_without_torchs_state_for_its_threads_a_backward_pass_still_has_its_block(how):
    seen = []
    change = GONE if how == "gone" else gives(False)
    with broken("torch._C:_is_key_in_tls", change), device(driver.FAR) as gpu:
        x = torch.empty(1, requires_grad=True)
        x.register_hook(lambda _: seen.append(devctx.current_device()))
        x.clone().backward(torch.empty(1))
    assert seen == [gpu] and fallbacks()[0].startswith("torch's state for its threads")
