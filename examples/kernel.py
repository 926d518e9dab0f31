"""A CuPy kernel on torch's tensors, with its gradient. It needs a GPU.

It runs on its tensor's GPU and on the caller's stream, so it needs to be told neither.
"""

import cupy
import torch

import devctx

SOURCE = r"""
extern "C" __global__ void cube(const float* x, float* out, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] * x[i] * x[i];
}
extern "C" __global__ void cube_grad(const float* x, const float* grad, float* out, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = 3 * x[i] * x[i] * grad[i];
}
"""
cube, cube_grad = cupy.RawKernel(SOURCE, "cube"), cupy.RawKernel(SOURCE, "cube_grad")
THREADS = 256


def launch(kernel, x, *others):
    """The kernels read dense float32 memory, and write a tensor of the same shape."""
    inputs = [each.contiguous() for each in (x, *others)]
    out, n = torch.empty_like(inputs[0]), x.numel()
    with devctx.stream(x):
        kernel((n // THREADS + 1,), (THREADS,), devctx.to((*inputs, out, n), "cupy"))
    return out


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch(cube, x)

    @staticmethod
    def backward(ctx, grad):
        return launch(cube_grad, *ctx.saved_tensors, grad)


if __name__ == "__main__":
    x = torch.arange(4.0, device=devctx.devices("cuda")[-1], requires_grad=True)
    y = Cube.apply(x)
    y.sum().backward()
    print(y.tolist(), x.grad.tolist())
