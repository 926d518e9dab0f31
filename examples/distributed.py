"""One GPU for each rank, and no context on any other.

torchrun --standalone --nproc-per-node 4 examples/distributed.py
"""

import torch
import torch.distributed as dist

import devctx

dist.init_process_group("gloo")
rank = dist.get_rank()

with devctx.device("local") as device:
    mine = torch.tensor([float(rank)])
    view = devctx.to(mine, device.xp)  # the same memory, for CuPy's kernels

total = devctx.to(view, "torch", device="cpu")
dist.all_reduce(total)

contexts = [str(each) for each in devctx.devices() if each.kind == "cuda" and each.initialized]
print(f"rank {rank}: {device}, contexts {contexts}, sum of ranks {total.item():.0f}\n", end="")
dist.destroy_process_group()
