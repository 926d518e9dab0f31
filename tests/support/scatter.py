"""The scatter example's cases, and the same operations in torch alone."""

import torch

#: The operation, its keywords, the shape of x, and the index.
CASES = {
    "overwrite": (0, {"overwrite": True}, (30, 50), [7, 21]),
    "accumulate": (0, {"overwrite": False}, (30, 50), [7, 21]),
    "overwrite duplicates": (0, {"overwrite": True}, (5, 3), [1, 4, 1, 1]),
    "accumulate duplicates": (0, {"overwrite": False}, (5, 3), [1, 4, 1, 1]),
    "overwrite nothing": (0, {"overwrite": True}, (5, 3), []),
    "accumulate nothing": (0, {"overwrite": False}, (5, 3), []),
    "nd": (1, {}, (3, 5, 9, 10), [[1, 1], [0, 4], [2, 3]]),
    "nd duplicates": (1, {}, (3, 4, 2), [[1, 1], [0, 3], [1, 1]]),
    "nd nothing": (1, {}, (3, 4, 2), []),
}


def scatter(x, index, updates, overwrite):
    if not overwrite:
        return x.index_fill(0, index, 0).index_add(0, index, updates)
    last = list({row: position for position, row in enumerate(index.tolist())}.values())
    return x.index_copy(0, index[last], updates[last])


def scatter_nd_add(x, index, updates):
    return x.index_put(tuple(index.T), updates, accumulate=True)


REFERENCE = (scatter, scatter_nd_add)


def inputs(operation, shape, index, device="cpu"):
    random = torch.Generator().manual_seed(0)
    index = torch.tensor(index, dtype=torch.int64).reshape(-1, *[2] * operation)
    shapes = shape, (len(index), *shape[1 + operation :])
    x, updates = (torch.randn(each, dtype=torch.float64, generator=random) for each in shapes)
    return x.to(device).requires_grad_(), index.to(device), updates.to(device).requires_grad_()


def assert_matches_torch(function, operation, arguments, keywords):
    found, right = function(*arguments, **keywords), REFERENCE[operation](*arguments, **keywords)
    weights, leaves = torch.rand_like(right), arguments[::2]
    torch.testing.assert_close(found, right)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, leaves, weights, materialize_grads=True) for y in (found, right))
    )
