"""Several frameworks on one device: python examples/mixed.py [DEVICE]"""

import sys

import torch

import devctx


def address(array):
    if isinstance(array, torch.Tensor):
        return array.data_ptr()
    return array.data.ptr if hasattr(array.data, "ptr") else array.ctypes.data


def contexts():
    live = [str(each) for each in devctx.devices() if each.kind != "cpu" and each.initialized]
    return ", ".join(live) or "none"


with devctx.device(sys.argv[1] if len(sys.argv) > 1 else "auto") as device:
    print(f"entered {device}, with contexts so far: {contexts()}")
    xp = device.xp  # NumPy on the CPU and CuPy on a GPU, or else torch
    tensor = torch.tensor([1.0, 2.0, 3.0])
    array = xp.asarray([4.0, 5.0, 6.0])

for source, target in [(tensor, xp), (array, torch)]:
    view = devctx.to(source, target)
    print(
        f"{type(source).__module__} on {devctx.device_of(source)} -> "
        f"{target.__name__} on {devctx.device_of(view)}: {devctx.to(view, 'numpy')}, "
        f"shared: {address(view) == address(source)}"
    )
print(f"contexts: {contexts()}")
