"""The containers that torch knows: its pytrees and its modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._base.capabilities import Branch
from ..._base.private import confirm, private_api


@private_api(
    "torch's registry of pytrees",
    fallback="a class that only torch knows as a container needs devctx.register_container",
)
def _pytrees() -> Any:
    """The trial takes a dict apart by its entry, and puts it together again."""
    from torch.utils._pytree import SUPPORTED_NODES

    branch = _branch({"a": 1}, SUPPORTED_NODES[dict])
    found = branch.children, branch.keys, branch.rebuild([2])
    confirm(found == ([1], ["a"], {"a": 2}), "it does not take a dict apart and rebuild it")
    return SUPPORTED_NODES


def flatten_node(node: object) -> Branch | None:
    """Open one level of an object whose exact class is one of torch's pytrees."""
    entry = (_pytrees() or {}).get(type(node))
    if entry is None:
        return None
    return _branch(node, entry)


def _branch(node: object, entry: Any) -> Branch:
    """Open a node by its entry in the registry. An entry need not know its children's keys."""
    children, context = entry.flatten_fn(node)
    keys, attributes = None, False
    if entry.flatten_with_keys_fn:
        steps = [step for step, _ in entry.flatten_with_keys_fn(node)[0]]
        keys, attributes = Branch.keys_of(steps)
    return Branch([*children], lambda new: entry.unflatten_fn(new, context), keys, attributes)


def module_arrays(node: Any) -> dict[str, Any] | None:
    """Return a module's parameters and buffers, or a graph's tensors, by their names."""
    if isinstance(node, torch.nn.Module):
        return dict([*node.named_parameters(), *node.named_buffers()])
    if all(hasattr(type(node), name) for name in ("to", "stores", "to_dict")):
        return dict(node.to_dict())  # It is a graph of PyTorch Geometric's.
    return None


def watch_memory(tensors: list[Any]) -> Callable[[], bool]:
    """Return a function that undoes any move by ``tensor.data =``, and says if there was one.

    That is how a module moves its parameters and their gradients.
    """
    grads = [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    saved = [(each, each.data) for each in tensors + grads]

    def undo() -> bool:
        moved = [(x, old) for x, old in saved if (x.device, x.dtype) != (old.device, old.dtype)]
        for tensor, old in moved:
            tensor.data = old
        return bool(moved)

    return undo
