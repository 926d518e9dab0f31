"""scatter and scatter_nd_add, written in four frameworks and differentiated from torch.

``scatter`` replaces rows of x. With ``overwrite``, the last update to a row wins; without, the
row becomes the sum of its updates. ``scatter_nd_add`` adds updates at the given coordinates.
"""

import devctx


def like_x(x, *_, **__):
    return x


def survivors(xp, index, updates):
    """For each update, whether no later one goes to the same row."""
    order = xp.arange(index.shape[0])
    clash = (index[:, None] == index[None, :]) & (order[:, None] < order[None, :])
    return (clash.sum(1) == 0).reshape([-1] + [1] * (updates.ndim - 1))


def in_jax():
    import jax.numpy as jnp

    def scatter(x, index, updates, overwrite=True):
        if overwrite:
            updates = jnp.where(survivors(jnp, index, updates), updates, 0)
        return x.at[index].set(0).at[index].add(updates)

    def scatter_nd_add(x, index, updates):
        return x.at[tuple(jnp.moveaxis(index, -1, 0))].add(updates)

    return [devctx.bridge(fn, "jax", out_like=like_x) for fn in (scatter, scatter_nd_add)]


def in_paddle():
    import paddle

    def scatter(x, index, updates, overwrite=True):
        if not index.shape[0]:
            return x
        if overwrite:  # Paddle's own gradient would also flow to the updates that lost
            updates = updates * survivors(paddle, index, updates).astype(updates.dtype)
        return paddle.scatter(x, index, updates, overwrite=False)

    def scatter_nd_add(x, index, updates):
        return paddle.scatter_nd_add(x, index, updates) if index.shape[0] else x

    return [devctx.bridge(fn, "paddle", out_like=like_x) for fn in (scatter, scatter_nd_add)]


def by_hand(xp):
    """For NumPy or CuPy, which have no autodiff."""

    def scatter(x, index, updates, overwrite=True):
        out = x.copy()
        out[index] = 0
        xp.add.at(out, index, updates * survivors(xp, index, updates) if overwrite else updates)
        return out

    def scatter_backward(grad, x, index, updates, overwrite=True):
        for_x, for_updates = grad.copy(), grad[index]
        for_x[index] = 0
        return (
            for_x,
            None,
            for_updates * survivors(xp, index, updates) if overwrite else for_updates,
        )

    def scatter_nd_add(x, index, updates):
        out = x.copy()
        xp.add.at(out, tuple(xp.moveaxis(index, -1, 0)), updates)
        return out

    def scatter_nd_add_backward(grad, x, index, updates):
        return grad, None, grad[tuple(xp.moveaxis(index, -1, 0))]

    return [
        devctx.bridge(fn, xp, backward=backward, out_like=like_x, readonly=True)
        for fn, backward in [(scatter, scatter_backward), (scatter_nd_add, scatter_nd_add_backward)]
    ]


if __name__ == "__main__":
    import numpy
    import torch

    for name, make in {"jax": in_jax, "paddle": in_paddle, "numpy": lambda: by_hand(numpy)}.items():
        if not devctx.device("cpu").supports(name):
            continue
        scatter, _ = make()
        x, updates = torch.ones(4, requires_grad=True), torch.ones(3, requires_grad=True)
        scatter(x, torch.tensor([1, 3, 1]), updates, overwrite=True).sum().backward()
        print(f"{name:7} x.grad {x.grad.tolist()}  updates.grad {updates.grad.tolist()}")
